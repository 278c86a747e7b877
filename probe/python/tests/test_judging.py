import copy
import csv

import pytest
import torch
from precision_probe import compare, record
from torch import nn
from toys import IDS, Function, Stack, change_output, run, saved, tiny_llama


@pytest.fixture(params=["tensor", "statistics"])
def against_golden(request, tmp_path):
    """Compares a model with the healthy float32 stack."""
    golden = run(Stack(), tmp_path / "golden", task=request.param)

    def judge(model, *inputs, **options):
        return compare(run(model, tmp_path / "target", *inputs, task=request.param), golden, **options)

    return judge


def blamed(report):
    found = report.first_divergence
    assert found, report
    return found["module"], found["kind"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_alone_is_a_match(against_golden, dtype):
    assert against_golden(Stack(dtype))


def test_a_differing_weight_is_named_as_the_cause_however_small(against_golden):
    model = Stack()
    model.layers[3].down.weight.view(torch.int32)[3, 5] ^= 1
    report = against_golden(model)
    assert blamed(report) == ("layers.3.down", "weight")
    assert "layers.3.down.weight" in report.to_dict()["summary"]


def test_a_weight_kept_transposed_is_no_divergence(against_golden):
    model = Stack()
    up = model.layers[0].up
    up.weight.data = up.weight.T.contiguous()
    up.forward = lambda x: x @ up.weight + up.bias
    report = against_golden(model)
    assert report and "layers.0.up.weight" in str(report)


def test_scalars_shapes_and_inputs_are_named_as_causes(against_golden):
    model = Stack()
    model.scale = 1.001
    report = against_golden(model)
    assert blamed(report) == ("", "scalar") and "is 1.001, where the golden run has 1.0" in str(report)

    model = Stack()
    change_output(model.head, lambda y: y[..., :-1])
    assert blamed(against_golden(model)) == ("head", "shape")

    report = against_golden(Stack(), IDS, IDS + 2)
    assert (report.first_divergence["step"], report.first_divergence["kind"]) == (1, "input")
    assert "first at [0, 0]: 2 against 1" in str(report)


@pytest.mark.parametrize("faulty", [False, True])
def test_alignment_holds_past_ops_that_only_one_side_has(against_golden, faulty):
    model = Stack(torch.bfloat16)
    block = model.layers[0]
    block.extra = nn.Identity()
    # One module is new, and another is called once more, on something else.
    block.forward = lambda x, scale: (
        block.norm(x * x),
        x + block.down(block.extra(block.act(block.up(block.norm(x))))),
    )[1]
    if faulty:
        change_output(model.layers[2].act, torch.abs)
    report = against_golden(model)
    assert (blamed(report) == ("layers.2.act", "value")) if faulty else report, report
    assert "Only the target has layers.0.extra" in str(report)


def test_a_threshold_takes_the_place_of_the_rule(against_golden):
    assert blamed(against_golden(Stack(torch.bfloat16), thresholds={"layers.1.act": 1e-5})) == ("layers.1.act", "value")
    model = Stack()
    change_output(model.head, lambda y: y * 1.1)
    assert against_golden(model, thresholds={"he*": 0.2})
    assert "covers no op" in str(against_golden(model, thresholds={"haed": 0.2}))


def hidden_bf16(seed):
    """Float32 tensors of a model whose products are as coarse as bfloat16."""
    model, random = Stack(), torch.Generator().manual_seed(seed)
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        change_output(linear, lambda y: y * (1 + 2e-3 * torch.randn(y.shape, generator=random)))
    return model


def test_precision_and_noise_explain_what_the_dump_cannot_tell(against_golden, tmp_path):
    noise = run(hidden_bf16(1), tmp_path / "noise")
    faulty = hidden_bf16(2)
    change_output(faulty.layers[2].up, lambda y: y * 1.2)
    assert not against_golden(hidden_bf16(2))
    for options in ({"precision": "bf16"}, {"noise": noise}):
        assert against_golden(hidden_bf16(2), **options)
        assert blamed(against_golden(faulty, **options)) == ("layers.2.up", "value")


def test_autocast_is_rounding(against_golden):
    with torch.autocast("cpu", torch.bfloat16):
        assert against_golden(Stack())


def test_an_op_that_raises_on_one_side_is_a_divergence(tmp_path):
    model = Stack()
    golden = run(model, tmp_path / "golden", IDS)
    model.layers[1].up.forward = lambda x: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(model, tmp_path / "target", IDS)
    assert blamed(compare(tmp_path / "target", golden)) == ("layers.1.up", "raised")


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_padding_rows_and_mask_encodings_do_not_count(tmp_path, task):
    mask = torch.ones_like(IDS)
    mask[0, :5] = 0
    for attention in ("eager", "sdpa"):
        model = tiny_llama(attention=attention)
        with record(model, tmp_path / attention, task=task):
            model(input_ids=IDS, attention_mask=mask)
    report = compare(tmp_path / "sdpa", tmp_path / "eager")
    assert report and "padding" in str(report)


def test_masks_compare_by_the_places_that_they_block(tmp_path):
    allowed = torch.ones(6, 6, dtype=torch.bool).tril()
    golden = saved(tmp_path / "golden", {"mask": torch.zeros(6, 6).masked_fill(~allowed, -torch.inf)})
    same = [allowed, ~allowed, torch.zeros(6, 6).half().masked_fill(~allowed, -65504), (~allowed) * -1e4]
    assert all(compare(saved(tmp_path / "target", {"mask": mask}), golden) for mask in same)
    assert compare(saved(tmp_path / "target", {"mask": allowed.T}), golden).verdict == "diverged"


def test_a_module_filter_does_not_make_gathered_rounding_look_new(tmp_path):
    golden, model = run(Stack(layers=12), tmp_path / "golden"), Stack(torch.bfloat16, layers=12)
    assert compare(run(model, tmp_path / "target", modules="layers.11"), golden)
    change_output(model.layers[3].down, lambda y: y + 2)
    report = compare(run(model, tmp_path / "target", modules="layers.11"), golden)
    assert "before what was recorded" in report.to_dict()["summary"]


def test_too_little_in_common_is_inconclusive_with_examples(tmp_path, probe):
    other = nn.Sequential(nn.Embedding(100, 64), nn.Tanh(), nn.Linear(64, 100))
    ran = probe("compare", run(other, tmp_path / "other"), run(Stack(), tmp_path / "golden"))
    assert (ran.status, ran.json["verdict"], ran.json["first_divergence"]) == (3, "inconclusive", None)
    assert "target has 0, 1, 2" in ran.out and "golden run has embed, layers.0" in ran.out


def test_steps_that_were_not_checked_rule_out_a_match_unless_filtered(tmp_path):
    target = run(Stack(), tmp_path / "target")
    assert compare(target, run(Stack(), tmp_path / "short", IDS)).verdict == "inconclusive"
    assert compare(target, run(Stack(), tmp_path / "filtered", step=0))


def test_all_ranks_are_compared_and_a_missing_one_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name, faults in {"golden": [None, None], "target": [3, 1], "half": [None]}.items():
        monkeypatch.setenv("PROBE_RUN_ID", name)
        for rank, layer in enumerate(faults):
            monkeypatch.setenv("RANK", str(rank))
            model = Stack()
            if layer is not None:
                change_output(model.layers[layer].up, torch.neg)
            run(model, tmp_path / name)
    found = compare(tmp_path / "target", tmp_path / "golden").first_divergence
    assert (found["rank"], found["module"]) == (1, "layers.1.up")
    assert "lacks rank 1" in compare(tmp_path / "half", tmp_path / "golden").to_dict()["summary"]


def test_the_command_opens_with_the_verdict_and_writes_json_and_csv(tmp_path, probe):
    model = Stack(torch.bfloat16)
    change_output(model.layers[2].up, lambda y: y * 1.5)
    ran = probe("compare", run(model, tmp_path / "target"), run(Stack(), tmp_path / "golden"), "--csv", "rows.csv")
    assert ran.status == 1 and "\x1b" not in ran.out
    when, what = ran.out.split(": ", 1)
    assert when == "diverged at step 0 (request {request}, position {position})".format(**ran.json["first_divergence"])
    assert what.startswith("layers.2.up (Linear) makes the error: its output.0 is off by 50%")
    place = {"step": 0, "rank": 0, "module": "layers.2.up", "op": "layers.2.up", "slot": "output.0", "kind": "value"}
    assert place.items() <= ran.json["first_divergence"].items() and ran.json["gaps"] == 0
    with open(tmp_path / "rows.csv") as file:
        outputs = {
            row["op"]: row["status"] for row in csv.DictReader(file) if (row["step"], row["slot"]) == ("0", "output.0")
        }
    assert [outputs[f"layers.2.{name}"] for name in ("norm", "up", "act")] == ["rounding", "made", "inherited"]


def test_names_stay_text(tmp_path, probe):
    name = '=HYPERLINK("x")\x1b[2J\n中文'
    dumps = [saved(tmp_path / side, {name: torch.full((4,), value)}) for side, value in (("a", 1.0), ("b", 2.0))]
    ran = probe("compare", *dumps, "--csv", "rows.csv")
    assert ran.json["first_divergence"]["op"] == name
    for text in (ran.out, probe("show", dumps[0]).out):
        assert "\x1b" not in text and "\\n中文" in text
    with open(tmp_path / "rows.csv") as file:
        assert next(csv.DictReader(file))["op"].startswith("'=")


@pytest.mark.parametrize(
    ("target", "golden"),
    [([1, 2, 3], [1, 2, 3, 4]), ((1, 2), (1, 2, 3)), ("Paris", "!!!"), (None, IDS), (0.5, 0.25), (5j * IDS, 1j * IDS)],
)
def test_saved_values_that_differ_in_any_way_diverge(tmp_path, target, golden):
    assert compare(saved(tmp_path / "t", {"x": target}), saved(tmp_path / "g", {"x": golden})).verdict == "diverged"


def test_a_result_that_cannot_be_compared_is_no_match(against_golden):
    model = Stack()
    change_output(model, lambda y: None)
    assert "no tensor that Stack gives" in against_golden(model).to_dict()["summary"]


@pytest.mark.parametrize(("task", "verdict"), [("tensor", "diverged"), ("statistics", "inconclusive")])
def test_a_large_fill_value_does_not_hide_the_rest(tmp_path, task, verdict):
    y = torch.randn(8, 100)
    target, golden = ({"x": values.masked_fill(y > 1, -1e9)} for values in (-3 * y, y))
    assert (
        compare(saved(tmp_path / "t", target, task=task), saved(tmp_path / "g", golden, task=task)).verdict == verdict
    )


def test_summaries_of_masks_compare_by_place_too(tmp_path):
    allowed = torch.ones(9, 9, dtype=torch.bool).tril()
    golden = saved(tmp_path / "golden", {"mask": ~allowed * -1e4}, task="statistics")
    for mask, verdict in [(allowed, "match"), (~allowed * -1e9, "match"), (~allowed.T * -1e4, "diverged")]:
        assert compare(saved(tmp_path / "target", {"mask": mask}, task="statistics"), golden).verdict == verdict


def test_an_encoders_padding_does_not_hide_the_decoders_rows(tmp_path):
    mask = torch.ones_like(IDS)
    mask[0, 7:] = 0
    for name, keep in [("golden", 1), ("target", mask[..., None])]:
        model = Function(lambda decoder_input_ids, keep=keep, **_: torch.ones(*decoder_input_ids.shape, 64) * keep)
        with record(model, tmp_path / name):
            model(input_ids=IDS, attention_mask=mask, decoder_input_ids=IDS)
    assert compare(tmp_path / "target", tmp_path / "golden").verdict == "diverged"


def test_harmless_flags_and_a_mask_passed_by_position_raise_no_alarm(tmp_path):
    mask = torch.ones_like(IDS)
    mask[0, :5] = 0
    for attention in ("eager", "sdpa"):
        model = tiny_llama(attention=attention)
        with record(model, tmp_path / attention):
            model(IDS, mask, use_cache=attention == "sdpa")
    report = compare(tmp_path / "sdpa", tmp_path / "eager")
    assert report and "Flags or text differ" in str(report), report


def test_a_cast_on_one_side_is_a_finding(against_golden):
    model = Stack()
    change_output(model.layers[1].down, torch.Tensor.bfloat16)
    assert blamed(against_golden(model)) == ("layers.1.down", "downcast")


@pytest.mark.parametrize(("giant", "columns"), [(-5e4, slice(40, None)), (-1e9, slice(0, 1)), (1e4, slice(0, 1))])
def test_a_few_huge_values_do_not_hide_the_rest_of_their_row(tmp_path, giant, columns):
    def dump(name, gain, dtype, task):
        values = gain * torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
        values[:, columns] = giant
        return run(Function(lambda _: values.to(dtype)), tmp_path / name, IDS, task=task)

    for task, verdicts in (("tensor", ["match", "diverged"]), ("statistics", ["inconclusive"] * 2)):
        golden = dump("golden", 1, torch.float32, task)
        assert [compare(dump("target", gain, torch.bfloat16, task), golden).verdict for gain in (1, -1)] == verdicts


def test_a_result_that_cannot_be_read_is_no_match(tmp_path):
    sides = [run(Function(lambda x, k=k: (k * x).to_sparse()), tmp_path / "dump", torch.ones(3)) for k in (1, -1)]
    report = compare(*sides)
    assert report.verdict == "inconclusive" and "the recorder cannot read it" in repr(report)


@pytest.mark.parametrize(
    ("size", "dtype", "gain", "verdict"),
    [(1e-6, torch.half, 1, "match"), (1e-5, torch.half, 0, "diverged"), (1e-200, torch.double, -1, "diverged")],
)
def test_values_that_underflow(tmp_path, size, dtype, gain, verdict):
    values = size * torch.randn(8, 64).double()
    golden = run(Function(lambda _: values), tmp_path / "golden", IDS)
    assert (
        compare(run(Function(lambda _: (gain * values).to(dtype)), tmp_path / "target", IDS), golden).verdict == verdict
    )


class Result:
    def __init__(self, logits):
        self.logits, self.label = logits, "result"


class SlottedResult:
    __slots__ = ("logits", "unset")

    def __init__(self, logits):
        self.logits = logits


@pytest.mark.parametrize("wrap", [Result, SlottedResult, lambda logits: Result(Result(logits))])
def test_a_result_inside_a_plain_object_is_compared(tmp_path, wrap):
    golden, healthy, faulty = (
        run(Function(lambda x, k=k: wrap(k * x)), tmp_path / "dump", torch.ones(8, 64)) for k in (1, 1, -1)
    )
    assert compare(healthy, golden)
    assert compare(faulty, golden).first_divergence["slot"].endswith(".logits")


def test_a_result_that_stays_hidden_is_a_doubt_with_a_next_step(tmp_path):
    sides = [run(Function(lambda x: iter([x])), tmp_path / "dump", torch.ones(8, 64)) for _ in range(2)]
    (doubt,) = compare(*sides).to_dict()["doubts"]
    assert doubt["kind"] == "result_not_compared" and "save()" in doubt["next"]


def test_a_match_says_what_it_would_have_caught_and_is_right(against_golden):
    power = against_golden(Stack(torch.bfloat16)).to_dict()["power"]
    model = Stack(torch.bfloat16)
    noise = lambda y: y + 1.1 * power["weakest"] * y.square().mean().sqrt() * torch.randn_like(y).sign()  # noqa: E731
    change_output(model.get_submodule(power["weakest_at"]["op"]), noise)
    assert power["typical"] <= power["weakest"] < 0.1 and against_golden(model).verdict == "diverged"


def test_a_fault_in_every_layer_is_told_as_such(against_golden):
    model = Stack(torch.bfloat16)
    for layer in model.layers:
        change_output(layer.norm, lambda y: y * 1.02)
    assert "at fault in all 4 layers" in str(against_golden(model))


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_rows_whose_means_cancel_have_no_gain_from_an_error_in_those_means(tmp_path, task):
    """One direction of the input shifts a whole row of logits, up for one token and down for another."""
    head = torch.nn.Linear(64, 4096, bias=False).requires_grad_(False)
    head.weight.normal_(std=1 / 8)[:, 0] = 4.0
    x = torch.randn(2, 1, 64)
    x[:, 0, 0] = torch.tensor([0.7, -0.7])
    error = 0.01 * torch.randn_like(x)
    error[:, 0, 0] = 0.05 * x[:, 0, 0]
    head.weight.copy_(head.weight.bfloat16())

    def recorded(name, dtype, given, gain=1):
        product = copy.deepcopy(head).to(dtype)
        change_output(product, lambda out: gain * out)
        model = torch.nn.Sequential(Function(lambda _: given.to(dtype)), product)
        return run(model, tmp_path / name, x, task=task)

    golden = recorded("golden", torch.float32, x)
    report = compare(recorded("healthy", torch.bfloat16, x + error), golden)
    assert report, report
    assert compare(recorded("faulty", torch.bfloat16, x + error, gain=1.3), golden).first_divergence["module"] == "1"


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_a_number_that_equals_an_earlier_one_by_chance_is_no_copy_of_it(tmp_path, task):
    """Each layer of some mixtures has a gate of one column, and bfloat16 has few numbers."""

    class Gates(nn.Module):
        def __init__(self, noise):
            super().__init__()
            self.noisy = Function(lambda x: x + noise)
            self.gates = nn.ModuleList(nn.Linear(64, 1, bias=False, dtype=torch.bfloat16) for _ in range(2))
            for column, gate in enumerate(self.gates):
                gate.weight.data = torch.eye(64, dtype=torch.bfloat16)[column : column + 1]

        def forward(self, x):
            x = self.noisy(x)
            return [gate(x) for gate in self.gates]

    x, noise = torch.ones(1, 1, 64, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.bfloat16)
    golden = run(Gates(noise.clone()), tmp_path / "golden", x, task=task)
    noise[1::2] = 2**-6
    noise[2::4] = -(2**-6)
    noise[1] = 2**-4
    report = compare(run(Gates(noise), tmp_path / "target", x, task=task), golden)
    assert report, report
