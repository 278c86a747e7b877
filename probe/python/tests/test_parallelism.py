"""What vLLM does on several cards or with drafts, by stand-ins that follow its source."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from precision_probe import PrecisionDebugger, compare, record
from precision_probe._engines import vllm, vllm_cache
from precision_probe._recording.config import load
from precision_probe._recording.session import Session
from test_alignment import PROMPTS, culprit, double, generate
from torch import nn
from toy_engine import Engine, Group, Product, llama, serve
from toys import change_output


def replicas(path, prompts_of_each, monkeypatch, ranks=1, **options):
    monkeypatch.setenv("PROBE_RUN_ID", path.name)
    for index, prompts in enumerate(prompts_of_each):
        serve(path, prompts, ranks=ranks, first_rank=ranks * index, **(options if index else {}))
    return path


@pytest.mark.parametrize("ranks", [1, 2])
def test_replicas_that_served_other_requests(tmp_path, monkeypatch, ranks):
    whole = generate(tmp_path / "whole")
    one_way = replicas(tmp_path / "a", [PROMPTS[:1], PROMPTS[1:]], monkeypatch, ranks, chunk=9)
    swapped = replicas(tmp_path / "b", [PROMPTS[1:], PROMPTS[:1]], monkeypatch, ranks)
    for report in (compare(one_way, whole), compare(whole, one_way), compare(one_way, swapped)):
        assert report, report
    plant = lambda engine, _: double(engine.blocks[2].ffn.both)  # noqa: E731
    faulty = replicas(tmp_path / "c", [PROMPTS[:1], PROMPTS[1:]], monkeypatch, ranks, plant=plant)
    found = compare(faulty, whole).first_divergence
    assert (found["module"], found["rank"]) == ("blocks.2.ffn.both", ranks)
    shutil.rmtree(one_way / f"rank{ranks}")
    assert compare(one_way, whole).verdict != "match"


@pytest.mark.parametrize("faulty", [False, True])
def test_more_ranks_than_kv_heads(tmp_path, faulty):
    def plant(engine, rank):
        if faulty and rank == 3:
            engine.blocks[1].mixer.fused.weight[-16:] *= 2

    serve(tmp_path / "target", PROMPTS, ranks=4, plant=plant)
    report = compare(tmp_path / "target", generate(tmp_path / "golden"))
    assert "copies 2" in report.to_dict()["mapping"]["blocks.{i}.mixer.fused:output.0"]
    assert (culprit(report), report.first_divergence["rank"]) == ("blocks.1.mixer.fused", 3) if faulty else report


@pytest.mark.parametrize("faulty", [False, True])
def test_norms_that_each_rank_runs_on_a_stretch_of_the_tokens(tmp_path, faulty):
    group = Group(2)

    def plant(engine, rank):
        for block in engine.blocks:
            block.forward = lambda positions, x, residual, block=block: in_stretches(block, positions, x, residual)
        if faulty and rank == 1:
            change_output(engine.blocks[2].n2, lambda out: (2 * out[0], out[1]))

        def normed(norm, *tensors):
            results = norm(*(None if x is None else x.chunk(2)[rank] for x in tensors))
            return [group.sum(rank, torch.cat([x * (rank == 0), x * (rank == 1)])) for x in results]

        def in_stretches(block, positions, x, residual):
            x, residual = normed(block.n1, x, residual)
            x, residual = normed(block.n2, block.mixer(positions, x), residual)
            return block.ffn(x), residual

    prompts = [list(range(5, 15)), list(range(60, 66))]
    serve(tmp_path / "target", prompts, ranks=2, plant=plant)
    report = compare(tmp_path / "target", generate(tmp_path / "golden", prompts=prompts))
    assert (culprit(report), report.first_divergence["rank"]) == ("blocks.2.n2", 1) if faulty else report, report


@pytest.mark.parametrize("faulty", [False, True])
def test_q_k_and_v_that_the_golden_run_holds_head_by_head(tmp_path, faulty):
    def pythia():
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
        config = transformers.GPTNeoXConfig(vocab_size=200, attention_bias=False, eos_token_id=None, **sizes)
        return transformers.GPTNeoXForCausalLM(config).eval().requires_grad_(False)

    model = pythia()
    for layer in model.gpt_neox.layers:
        attention = layer.attention
        by_part = attention.query_key_value.weight.view(4, 3, 16, 64).transpose(0, 1).reshape(192, 64)
        attention.query_key_value = Product(by_part)
        attention.query_key_value.register_buffer("order", torch.arange(192).view(3, 4, 16).transpose(0, 1).flatten())
        attention.forward = lambda *given, own=attention, **named: by_heads(own, *given, **named)

    def by_heads(attention, *given, **named):
        product = attention.query_key_value
        stand_in = SimpleNamespace(**vars(attention), dense=attention.dense)
        stand_in.query_key_value = lambda x: product(x)[..., product.order]
        return type(attention).forward(stand_in, *given, **named)

    if faulty:
        double(model.gpt_neox.layers[1].attention.query_key_value)
    report = compare(generate(tmp_path / "target", model), generate(tmp_path / "golden", pythia()))
    assert culprit(report) == "gpt_neox.layers.1.attention.query_key_value" if faulty else report, report


class Worker:
    """Verifies two drafts a step, of which the first is right in every other step. Its scheduler runs ahead."""

    def __init__(self, text, fault_step=None):
        self.engine, self.text, self.fault_step = Engine(torch.float32, Group(1), 0), text, fault_step
        parallel = SimpleNamespace(data_parallel_index=0)
        self.vllm_config = SimpleNamespace(parallel_config=parallel)
        self.model_runner = SimpleNamespace(input_batch=SimpleNamespace(req_ids=["r"]))

    def get_model(self):
        return self.engine

    def load_model(self):
        pass

    def execute_model(self, scheduled):
        first, ids = scheduled.first, scheduled.ids
        if scheduled.step == self.fault_step:
            double(self.engine.blocks[1].ffn.both)
        self.engine.batch[:] = [tuple(self.text[:first] + ids[: end + 1]) for end in range(len(ids))]
        hidden = self.engine(input_ids=torch.tensor(ids), positions=torch.arange(first, first + len(ids)))
        self.engine.vocab(hidden)
        # The drafter shares the model's embedding.
        self.engine.table(torch.tensor(ids[-1:]))
        return SimpleNamespace(req_ids=["r"], sampled_token_ids=[scheduled.sampled])

    def serve(self, path, prompt_length):
        session = Session(load(None, {"dump_path": path, "task": "tensor", "level": "L0"}))
        vllm._Worker(self, session)
        self.load_model()
        text, first, optimistic, step = self.text, 0, 0, 0
        while first + 2 < len(text):
            accepted = step % 2
            ids = [*text[first : first + 1 + accepted], *[199] * (2 - accepted)] if step else text[:prompt_length]
            end = first + 1 + accepted if step else prompt_length
            new = [SimpleNamespace(req_id="r", prompt_token_ids=ids, num_computed_tokens=0)] if step == 0 else []
            cached = SimpleNamespace(req_ids=["r"], num_computed_tokens=[optimistic])
            requests = {"finished_req_ids": [], "scheduled_new_reqs": new, "scheduled_cached_reqs": cached}
            counts = {"num_scheduled_tokens": {"r": len(ids)}, "total_num_scheduled_tokens": len(ids)}
            sampled = text[first + 1 if step else end : end + 1]
            self.execute_model(SimpleNamespace(**requests, **counts, first=first, ids=ids, sampled=sampled, step=step))
            first, optimistic, step = end, first + len(ids), step + 1
        session.close()
        return path


def test_drafts_with_optimistic_positions_and_a_drafter_that_shares_modules(tmp_path):
    prompt = PROMPTS[1]
    text = llama().generate(torch.tensor([prompt]), max_new_tokens=11, do_sample=False)[0].tolist()
    golden = generate(tmp_path / "golden", prompts=[prompt], new=10)
    report = compare(Worker(text).serve(tmp_path / "healthy", len(prompt)), golden)
    assert report, report
    found = compare(Worker(text, fault_step=3).serve(tmp_path / "faulty", len(prompt)), golden).first_divergence
    assert (found["module"], found["step"]) == ("blocks.1.ffn.both", 3)


class Router:
    shift = 0

    def _compute_routing(self, logits):
        weights, ids = logits.float().softmax(-1).topk(2)
        # A kernel lists a token's experts in any order.
        return (weights / weights.sum(-1, keepdim=True)).flip(-1), (ids.flip(-1).int() + self.shift) % 8


class FusedMoE(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.kernel = Router(), experts.forward

    def forward(self, hidden_states, router_logits):
        weights, ids = self.router._compute_routing(router_logits)
        return self.kernel(hidden_states, ids.long(), weights.to(hidden_states.dtype))


class FusedMoeBlock(nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.gate, self.experts = Product(theirs.gate.weight), FusedMoE(theirs.experts)

    def forward(self, x):
        rows = x.flatten(0, 1)
        return self.experts(hidden_states=rows, router_logits=self.gate(rows)).view_as(x)


def mixtral(dtype):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=200, num_hidden_layers=3, initializer_range=0.1, **sizes)
    return transformers.MixtralForCausalLM(config).to(dtype).eval().requires_grad_(False)


@pytest.mark.parametrize("shift", [0, 1])
def test_the_choices_inside_a_fused_mixture(tmp_path, shift):
    golden, target = mixtral(torch.float32), mixtral(torch.bfloat16)
    ids = torch.randint(200, (1, 64))
    with record(golden, tmp_path / "golden"):
        golden(input_ids=nn.functional.pad(ids, (0, 3)), attention_mask=(torch.arange(67) < 64)[None].long())
    for layer in target.model.layers:
        layer.mlp = FusedMoeBlock(layer.mlp)
    target.model.layers[1].mlp.experts.router.shift = shift
    session = Session(load(None, {"dump_path": tmp_path / "target", "task": "tensor", "level": "L0"}))
    vllm._record_routing(target, session)
    session.start({"": target})
    target(input_ids=ids)
    session.close()
    report = compare(tmp_path / "target", tmp_path / "golden")
    if shift:
        assert report.first_divergence["op"] == "model.layers.1.mlp.experts.topk_ids", report
    else:
        assert report and "Routing flips at a near-tie" in str(report), report


class ShareOfExperts(FusedMoeBlock):
    """A rank runs the experts that its map gives it, on all tokens, and the block sums over the ranks."""

    def __init__(self, theirs, group, rank, is_local):
        super().__init__(theirs)
        self.group, self.rank = group, rank
        self.experts.kernel = lambda x, ids, weights: theirs.experts.forward(x, ids, weights * is_local[ids])

    def forward(self, x):
        return self.group.sum(self.rank, super().forward(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("faulty", [False, True])
def test_experts_that_are_spread_over_ranks(tmp_path, monkeypatch, dtype, faulty):
    golden, targets, group = mixtral(torch.float32), [mixtral(dtype), mixtral(dtype)], Group(2)
    ids = torch.randint(200, (1, 64))
    with record(golden, tmp_path / "golden"):
        golden(input_ids=ids)

    def run_rank(rank):
        for index, layer in enumerate(targets[rank].model.layers):
            owner = 0 if faulty and index == 1 else rank
            layer.mlp = ShareOfExperts(layer.mlp, group, rank, torch.arange(8) // 4 == owner)
        debugger = PrecisionDebugger(dump_path=tmp_path / "target", task="tensor", level="L0")
        debugger.start(targets[rank], rank_id=rank)
        targets[rank](input_ids=ids)
        debugger.stop()
        debugger.close()

    monkeypatch.setenv("PROBE_RUN_ID", "experts")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_rank, range(2)))
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert culprit(report) == "model.layers.1.mlp.experts" if faulty else report, report


def test_a_model_that_is_named_after_its_experts_is_judged_as_sharply_as_any(tmp_path):
    def power(name):
        for dtype in (torch.float32, torch.bfloat16):
            model = mixtral(dtype)
            model.__class__ = type(name, (type(model),), {})
            with record(model, tmp_path / f"{name}-{dtype}"):
                model(input_ids=torch.arange(3)[None] + 5, logits_to_keep=1)
        return compare(tmp_path / f"{name}-torch.bfloat16", tmp_path / f"{name}-torch.float32").to_dict()["power"]

    assert power("MixtralMoeForCausalLM")["weakest"] == power("MixtralForCausalLM")["weakest"]


def test_the_cache_of_vllm_ascend_is_a_tuple():
    keys, values = torch.randn(2, 6, 16, 2, 8)
    kept = vllm_cache._blocks_of((keys, values), torch.tensor([1, 4]))
    assert torch.equal(torch.stack(kept), vllm_cache._blocks_of(torch.stack([keys, values]), torch.tensor([1, 4])))
    assert vllm_cache._blocks_of({"keys": keys}, torch.tensor([1])) is None


def test_the_advice_to_zoom_in_leads_to_the_operator_across_engines(tmp_path):
    def plant(engine, _):
        back = engine.blocks[2].ffn.back
        doubled = 2 * back.weight
        back.forward = lambda x: nn.functional.linear(x, doubled)

    serve(tmp_path / "target", PROMPTS, chunk=20, plant=plant)
    report = compare(tmp_path / "target", generate(tmp_path / "golden"))
    commands = re.findall(r"probe run --level mix --modules (\S+) --step (\S+) --", str(report))
    target, golden = ({"level": "mix", "modules": [modules], "step": [steps]} for modules, steps in commands)
    serve(tmp_path / "t2", PROMPTS, chunk=20, plant=plant, **target)
    serve(tmp_path / "healthy", PROMPTS, chunk=20, **target)
    golden = generate(tmp_path / "g2", **golden)
    found = compare(tmp_path / "t2", golden).first_divergence
    assert (found["module"], found["op"]) == ("blocks.2.ffn.back", "Functional.linear")
    assert compare(tmp_path / "healthy", golden).verdict != "diverged"
