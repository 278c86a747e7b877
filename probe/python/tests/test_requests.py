"""Each request is judged by itself, and the output is the last witness."""

import pytest
import torch
import transformers
from precision_probe import PrecisionDebugger, compare, record
from test_alignment import culprit
from test_attention import BF16, GROUPED, build, decode
from torch import nn
from toys import Stack, change_output, run

MANY = torch.randint(3, 200, (30, 22), generator=torch.Generator().manual_seed(0))


def in_requests(rows, change):
    def changed(out):
        out = out.clone()
        out[rows] = change(out[rows]) if out.shape[1] == 1 else out[rows]
        return out

    return changed


@pytest.mark.parametrize(("rows", "alone_among"), [([17], 30), ([4, 17], None)])
def test_a_small_gain_in_one_request_of_thirty(tmp_path, rows, alone_among):
    golden, model = decode(tmp_path / "golden", build(), MANY, 16), build(dtype=BF16)
    assert compare(decode(tmp_path / "healthy", model, MANY, 16), golden)
    change_output(model.model.layers[1].mlp.up_proj, in_requests(rows, lambda out: 1.03 * out))
    report = compare(decode(tmp_path / "faulty", model, MANY, 16), golden)
    found = report.first_divergence
    assert (culprit(report), found["step"], found["alone_among"]) == ("model.layers.1.mlp.up_proj", 1, alone_among)
    assert int(found["request"]) in rows and f"(request {found['request']}, position 16)" in report.summary


def test_a_fault_in_every_request_is_not_put_on_the_first_alone(tmp_path):
    def serve(name, model):
        with record(model, tmp_path / name):
            for ids in MANY[:3].split(1):
                model(ids)
        return tmp_path / name

    golden, gain, weight, nan = serve("golden", build()), build(), build(), build()
    change_output(gain.model.layers[1].mlp.up_proj, lambda out: 1.1 * out)
    weight.model.layers[1].mlp.up_proj.weight[0, 0] += 1e-3
    change_output(nan.model.layers[1].mlp.up_proj, lambda out: out * torch.nan)
    for name, model in (("gain", gain), ("weight", weight), ("nan", nan)):
        found = compare(serve(name, model), golden).first_divergence
        assert (found["module"], found["alone_among"]) == ("model.layers.1.mlp.up_proj", None)


def test_errors_that_each_pass_and_together_move_the_logits(tmp_path):
    """Each layer doubles the error of one token, which is within its limit."""

    class Chain(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            torch.manual_seed(0)
            self.embed, self.lm_head = nn.Embedding(100, 64), nn.Linear(64, 100)
            self.layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(9)))
            for layer in self.layers:
                nn.init.orthogonal_(layer.weight)
            self.bfloat16().to(dtype).requires_grad_(False)

        def forward(self, ids):
            return self.lm_head(self.layers(self.embed(ids)))

    ids = torch.arange(24)[None]
    golden, model = run(Chain(torch.float32), tmp_path / "golden", ids), Chain(BF16)
    assert compare(run(model, tmp_path / "healthy", ids), golden)
    for number, layer in enumerate(model.layers):
        size = 0.003 * 2**number * (torch.arange(24) == 7)[:, None]
        change_output(layer, lambda out, size=size: (out + size * torch.randn(out.shape)).to(BF16))
    report = compare(run(model, tmp_path / "faulty", ids), golden)
    assert [doubt["kind"] for doubt in report.to_dict()["doubts"]] == ["output_moved"], report
    assert "(request 0, position 7)" in report.summary


def test_a_fork_by_a_wide_margin_is_no_near_tie(tmp_path):
    """Logits this large are turned by an error that every op is allowed."""
    ids = torch.randint(3, 200, (64, 8))
    for name, dtype in (("golden", torch.float32), ("target", BF16)):
        model = build(dtype=dtype)
        model.lm_head.weight *= 512
        with record(model, tmp_path / name):
            model.generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=None)
    report = compare(tmp_path / "target", tmp_path / "golden")
    wide = [fork for fork in report.to_dict()["forks"] if sum(fork["margins"]) > 3]
    assert wide and {fork["cause"] for fork in wide} == {"wide_margin"}
    assert report.verdict == "inconclusive" and "which is no near-tie" in report.summary


class Sampling(nn.Module):
    def __init__(self, model, rank=0):
        super().__init__()
        self.model, self.rank = model, rank

    def forward(self, input_ids):
        logits = self.model(input_ids).logits[:, -1]
        return logits.argmax(-1)[:, None] if self.rank == 0 else logits.topk(2).indices[:, 1:]


def test_a_root_that_returns_its_token(tmp_path):
    ids, runs = torch.randint(3, 200, (400, 6)), {"golden": build(), "healthy": build(dtype=BF16)}
    chosen = [Sampling(model)(ids) for model in runs.values()]
    assert not torch.equal(*chosen)
    golden, healthy = (run(Sampling(model), tmp_path / name, ids) for name, model in runs.items())
    assert compare(healthy, golden), compare(healthy, golden)
    assert culprit(compare(run(Sampling(runs["healthy"], rank=1), tmp_path / "second", ids), golden)) == ""


class Filling(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.returns = returns

    def forward(self, x, buffer):
        torch.tanh(x, out=buffer)
        return buffer if self.returns else None


class Adding(nn.Module):
    def forward(self, x, buffer):
        return buffer.add_(x)


class WithBuffer(Stack):
    def __init__(self, kernel):
        super().__init__(layers=0)
        self.kernel = kernel

    def forward(self, input_ids):
        x = self.embed(input_ids)
        buffer = torch.randn_like(x)
        self.kernel(x, buffer)
        return self.head(buffer)


@pytest.mark.parametrize("golden_batch", [1, 2])
@pytest.mark.parametrize(
    ("kernel", "verdict"), [(Filling(True), "match"), (Filling(False), "match"), (Adding(), "diverged")]
)
def test_a_buffer_that_is_passed_by_position_counts_only_if_it_is_read(tmp_path, kernel, verdict, golden_batch):
    model, ids = WithBuffer(kernel), torch.arange(24).reshape(2, 12)
    target, golden = run(model, tmp_path / "target", ids), run(model, tmp_path / "golden", *ids.split(golden_batch))
    assert compare(target, golden).verdict == verdict, compare(target, golden)


def test_heads_and_shared_tables_are_compared_in_other_batches(tmp_path):
    def qwen():
        torch.manual_seed(0)
        config = transformers.Qwen3Config(**GROUPED, initializer_range=0.1)
        return transformers.Qwen3ForCausalLM(config).eval().requires_grad_(False)

    golden = run(qwen(), tmp_path / "golden", *MANY[:3].split(1))
    norm, table = qwen(), qwen()
    change_output(norm.model.layers[1].self_attn.q_norm, lambda out: 1.001 * out)
    table.model.rotary_emb.attention_scaling = 1.001
    assert compare(run(qwen(), tmp_path / "healthy", MANY[:3]), golden)
    assert culprit(compare(run(norm, tmp_path / "norm", MANY[:3]), golden)) == "model.layers.1.self_attn.q_norm"
    assert culprit(compare(run(table, tmp_path / "table", MANY[:3]), golden)) == "model.rotary_emb"


@pytest.mark.parametrize(("name", "verdict"), [("server-warm-up", "match"), ("another", "inconclusive")])
def test_only_a_servers_warm_up_may_be_missing_from_the_other_run(tmp_path, name, verdict):
    def serve(path, prompts):
        model, debugger = build(), PrecisionDebugger(dump_path=path, task="tensor", level="L0")
        for request, ids in prompts.items():
            debugger.start(model, scheduled_tokens={request: len(ids)})
            model(ids[None])
            debugger.stop()
            debugger.step()
        debugger.close()
        return path

    server = serve(tmp_path / "server", {name: MANY[0, :5], "user": MANY[1]})
    offline = serve(tmp_path / "offline", {"user": MANY[1]})
    assert [compare(server, offline).verdict, compare(offline, server).verdict] == [verdict] * 2
