"""Runs that batch, shard, fuse and name differently, with no mapping file."""

import pytest
import torch
import transformers
from precision_probe import PrecisionDebugger, compare, record
from toy_engine import LAYERS, llama, serve
from toys import Function, change_output

PROMPTS = [list(range(5, 22)), [5, 6, 7, 8, 90, 91, 92], list(range(150, 139, -1))]


def generate(path, model=None, prompts=PROMPTS, new=3, **options):
    """Transformers, on a batch that is padded on the left."""
    model, longest = model or llama(), max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    with record(model, path, **options):
        model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=new, do_sample=False, pad_token_id=0)
    return path


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("golden"))


def culprit(report):
    assert report.first_divergence, report
    return report.first_divergence["module"]


@pytest.mark.parametrize(
    "options", [{}, {"chunk": 9}, {"dtype": torch.bfloat16, "chunk": 9, "new": 1}, {"ranks": 2}, {"task": "statistics"}]
)
def test_an_engine_matches_transformers_both_ways(tmp_path, tmp_path_factory, options):
    golden = generate(tmp_path_factory.mktemp("golden"), new=options.get("new", 3))
    serve(tmp_path, PROMPTS, **options)
    for report in (compare(tmp_path, golden), compare(golden, tmp_path)):
        assert report, report
        assert report.to_dict()["coverage"]["compared"] > 20 * LAYERS
    mapping = compare(tmp_path, golden).to_dict()["mapping"]
    assert [mapping[f"blocks.{{i}}.{name}:output.0"].count(" + ") for name in ("mixer.fused", "ffn.both")] == [2, 1]


def double(module):
    change_output(module, lambda out: 2 * out)


def swap_halves(module):
    module.weight.data = module.weight.roll(len(module.weight) // 2, 0)


FAULTS = {
    "projection": ("mixer.fused", lambda block: double(block.mixer.fused)),
    "attention scale": ("mixer.kernel", lambda block: setattr(block.mixer.kernel, "scale", 1.0)),
    "no rotation": ("mixer.rope", lambda block: setattr(block.mixer.rope, "forward", lambda _, q, k: (q, k))),
    "rope scaled": (
        "mixer.rope",
        lambda block: setattr(block.mixer.rope, "forward", lambda at, *x, f=block.mixer.rope.forward: f(at / 2, *x)),
    ),
    "gate and up swapped": ("ffn.both", lambda block: swap_halves(block.ffn.both)),
    "activation": ("ffn.act_fn", lambda block: setattr(block.ffn.act_fn, "forward", lambda x: x.chunk(2, -1)[1])),
    "residual dropped": ("n2", lambda block: setattr(block.n2, "forward", lambda x, _, f=block.n2.forward: f(x))),
    "feed-forward does nothing": ("ffn", lambda block: setattr(block.ffn, "forward", lambda x: x)),
    "nan": ("ffn.back", lambda block: change_output(block.ffn.back, lambda out: out / 0 * 0)),
}


@pytest.mark.parametrize("layers", [[0], [2], range(LAYERS)], ids=["first", "third", "all"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_in_the_targets_terms_and_not_mapped_away(tmp_path, golden, fault, layers):
    module, plant = FAULTS[fault]
    serve(tmp_path, PROMPTS, chunk=20, plant=lambda engine, _: [plant(engine.blocks[layer]) for layer in layers])
    report = compare(tmp_path, golden)
    assert culprit(report) == f"blocks.{layers[0]}.{module}", report


def test_the_verdict_names_the_request_and_the_position(tmp_path, golden):
    def plant(engine, _):
        is_hit = lambda: torch.tensor([[prefix == tuple(PROMPTS[2][:5])] for prefix in engine.batch])  # noqa: E731
        change_output(engine.blocks[1].mixer.out, lambda out: out * ~is_hit())

    serve(tmp_path, PROMPTS, chunk=9, plant=plant)
    assert "(request r2, position 4): blocks.1.mixer.out" in str(compare(tmp_path, golden))


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_other_batch_orders_and_padding_sides(tmp_path, task):
    def encode(name, prompts, side, model):
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, padding_side=side)
        with record(model, tmp_path / name, task=task):
            model(input_ids=ids, attention_mask=(ids > 0).long(), position_ids=((ids > 0).cumsum(1) - 1).clamp(min=0))
        return tmp_path / name

    golden, faulty = encode("golden", PROMPTS, "right", llama()), llama()
    double(faulty.model.layers[2].mlp.up_proj)
    assert compare(encode("healthy", PROMPTS[::-1], "left", llama(torch.bfloat16)), golden)
    assert culprit(compare(encode("faulty", PROMPTS[1:], "left", faulty), golden)) == "model.layers.2.mlp.up_proj"
    assert "was not given the prompt" in str(compare(encode("other", [PROMPTS[1], [5, 6, 3]], "left", llama()), golden))


def test_one_ranks_wrong_shard_and_a_skipped_all_reduce(tmp_path, probe):
    serve(tmp_path / "whole", PROMPTS)
    serve(tmp_path / "healthy", PROMPTS, ranks=2)
    serve(
        tmp_path / "shard",
        PROMPTS,
        ranks=2,
        plant=lambda engine, rank: rank and swap_halves(engine.blocks[1].mixer.fused),
    )

    def skip_on_rank_1(engine, rank):
        engine.blocks[2].mixer.out.reduce = lambda part: (engine.all_reduce(part), part)[rank]

    serve(tmp_path / "skipped", PROMPTS, ranks=2, plant=skip_on_rank_1)
    assert compare(tmp_path / "healthy", tmp_path / "whole") and compare(tmp_path / "whole", tmp_path / "healthy")
    for name, module in (("shard", "blocks.1.mixer.fused"), ("skipped", "blocks.2.mixer.out")):
        found = compare(tmp_path / name, tmp_path / "whole").first_divergence
        assert (found["module"], found["rank"]) == (module, 1)
    assert probe("check", "healthy").status == 0
    first = probe("check", "skipped").json["findings"][0]
    assert (first["kind"], first["module"]) == ("replicas_disagree", "blocks.2.mixer.out")


@pytest.mark.parametrize("faulty", [False, True])
def test_pipeline_stages_compare_against_the_whole(tmp_path, faulty):
    from toys import IDS, Stack, run

    values = [IDS]
    for rank in (0, 1):
        stage = Stack(torch.bfloat16)
        if rank:
            stage.embed = None
        if faulty:
            double(stage.layers[3].up)
        parts = (
            [stage.layers[2], stage.layers[3], stage.head] if rank else [stage.embed, stage.layers[0], stage.layers[1]]
        )
        stage.forward = Function(lambda x, parts=parts: parts[2](parts[1](parts[0](x)))).forward
        debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path / "stages")
        debugger.start(stage, rank_id=rank)
        values += [stage(values[rank]), debugger]
    [debugger.close() for debugger in values[2::2]]
    report = compare(tmp_path / "stages", run(Stack(), tmp_path / "whole", IDS))
    assert (culprit(report), report.first_divergence["rank"]) == ("layers.3.up", 1) if faulty else report, report


def test_a_fork_at_a_near_tie_is_no_fault(tmp_path):
    paths = [generate(tmp_path / str(dtype), llama(dtype), new=40) for dtype in (torch.bfloat16, torch.float32)]
    report = compare(*paths)
    assert report and "on a near-tie, which is no fault" in str(report), report
    assert {fork["cause"] for fork in report.to_dict()["forks"]} == {"near_tie"}


def test_a_fork_in_the_sampler_and_one_after_a_fault(tmp_path, golden):
    serve(
        tmp_path / "sampler", PROMPTS, choose=lambda logits, sequence: logits.topk(2).indices[int(len(sequence) == 8)]
    )
    found = compare(tmp_path / "sampler", golden).first_divergence
    assert (found["kind"], found["request"], found["position"]) == ("sampler", "r1", 8)
    assert "did not take its best token" in str(compare(golden, tmp_path / "sampler"))
    serve(tmp_path / "fault", PROMPTS, plant=lambda engine, _: swap_halves(engine.blocks[0].ffn.both))
    assert {fork["cause"] for fork in compare(tmp_path / "fault", golden).to_dict()["forks"]} == {"divergence"}


def test_the_mapping_is_written_and_a_users_line_wins(tmp_path, golden, probe):
    serve(tmp_path / "engine", PROMPTS)
    assert probe("compare", "engine", golden, "--write-mapping", "map.yaml").status == 0
    text = (tmp_path / "map.yaml").read_text()
    gate, up = (f"model.layers.{{i}}.mlp.{name}_proj:output.0" for name in ("gate", "up"))
    assert f'"blocks.{{i}}.ffn.both:output.0": "{gate} + {up}"' in text
    assert probe("compare", "engine", golden, "--mapping", "map.yaml", "--html", "report.html").status == 0
    (tmp_path / "map.yaml").write_text(text.replace(f"{gate} + {up}", f"{up} + {gate}"))
    assert (
        probe("compare", "engine", golden, "--mapping", "map.yaml").json["first_divergence"]["op"]
        == "blocks.0.ffn.both"
    )
    (tmp_path / "map.yaml").write_text(text.replace("gate_proj", "gate_prj"))
    assert "has no value named" in probe("compare", "engine", golden, "--mapping", "map.yaml").err


def mixture(path, dtype, plant=None, task="tensor"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=200, num_hidden_layers=4, num_local_experts=8, initializer_range=0.1, **sizes
    )
    model, cache = (
        transformers.MixtralForCausalLM(config).to(dtype).eval().requires_grad_(False),
        transformers.DynamicCache(),
    )
    if plant:
        change_output(model.model.layers[2].mlp.gate, lambda out: plant(*out))
    ids = torch.randint(200, (2, 64))
    with record(model, path, task=task):
        for chunk in (ids[:, :60], *ids[:, 60:].split(1, 1)):
            model(input_ids=chunk, past_key_values=cache)
    return path


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_routing_flips_at_near_ties_and_faults_in_routing(tmp_path, task):
    golden = mixture(tmp_path / "golden", torch.float32, task=task)
    report = compare(mixture(tmp_path / "healthy", torch.bfloat16, task=task), golden)
    assert report and "Routing flips at a near-tie" in str(report), report
    faults = {
        "scale": lambda logits, weights, experts: (logits, logits.softmax(-1).gather(1, experts), experts),
        "expert": lambda logits, weights, experts: (logits, weights, (experts + 1) % 8),
    }
    for name, plant in faults.items():
        assert (
            culprit(compare(mixture(tmp_path / name, torch.bfloat16, plant, task), golden)) == "model.layers.2.mlp.gate"
        )


def test_positions_that_differ_only_in_padding_are_no_choice_of_experts(tmp_path):
    class Dense(torch.nn.Module):
        def __init__(self, gain, padded_position):
            super().__init__()
            self.positions = torch.tensor([padded_position, 0, 1, 2]).reshape(1, 4, 1)
            # By chance, each real token's largest channel is its position.
            self.embed = Function(lambda _: torch.eye(32)[None, [9, 0, 1, 2]] + 0.5)
            self.attend = Function(lambda x, _: x[..., :16])
            self.layers = torch.nn.ModuleList([torch.nn.Sequential(Function(lambda x: gain * x))])
            self.head = Function(torch.zeros_like)

        def forward(self, input_ids, attention_mask):
            return self.head(self.layers[0](self.attend(self.embed(input_ids), self.positions)))

    for name, model in [("target", Dense(2, 1)), ("golden", Dense(1, 0))]:
        with record(model, tmp_path / name):
            model(input_ids=torch.tensor([[0, 5, 6, 7]]), attention_mask=torch.tensor([[0, 1, 1, 1]]))
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert culprit(report) == "layers.0.0" and "expert" not in repr(report)
