import pytest
import torch
from precision_probe import PrecisionDebugger, check, compare, open_dump, record
from torch import nn
from toys import IDS, Function, Stack, change_output, run, saved, tiny_llama


def root_cause(probe, dump):
    ran = probe("check", dump)
    assert ran.status == 1 and len(ran.json["findings"]) == 1, ran.out
    assert ran.out.startswith(ran.json["summary"])
    return ran.json["findings"][0]


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize(("level", "op"), [("L0", "layers.1.act"), ("L1", "Tensor.log"), ("mix", "Tensor.log")])
def test_a_nan_is_put_down_to_its_birth_and_later_steps_fold_under_it(tmp_path, probe, task, level, op):
    model = Stack()
    change_output(model.layers[1].act, torch.Tensor.log)
    found = root_cause(probe, run(model, tmp_path / "dump", task=task, level=level))
    assert (found["kind"], found["step"], found["module"], found["op"]) == ("non_finite", 0, "layers.1.act", op)
    assert [consequence["step"] for consequence in found["consequences"]] == [1]
    assert probe("trace", "dump", "nan").json["origin"]["op"] == op


@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflow_is_a_finding_and_coming_close_is_a_note(tmp_path, probe, sign):
    model = nn.Sequential(Function(lambda x: x * 200), Function(lambda x: x * 2))
    dump = run(model, tmp_path / "dump", torch.tensor([sign * 300.0, 50.0]).half())
    assert root_cause(probe, dump)["module"] == "1"
    assert probe("trace", dump, "inf").json["origin"]["module"] == "1"
    ran = probe("check", run(model[:1], tmp_path / "close", torch.tensor([sign * 300.0]).half()))
    assert ran.status == 0 and "Close to overflowing" in ran.out


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_an_overflow_is_harmless_in_tanh_and_a_fault_in_a_norm(tmp_path, probe, task):
    x = torch.linspace(-300, 300, 512).reshape(8, 64)
    for name, function in {"tanh": lambda x: (x**3 / 2).tanh(), "norm": lambda x: x * (x**2).mean().rsqrt()}.items():
        target, golden = (
            run(Function(function), tmp_path / f"{name}{index}", each, level="mix", task=task)
            for index, each in enumerate([x.half(), x])
        )
        assert probe("check", target).status == probe("compare", target, golden).status == (name == "norm")


def test_masks_scratch_memory_and_handled_errors_are_no_findings(tmp_path, probe):
    def healthy(x):
        scratch = torch.full((2, 8), torch.nan)
        scratch[0] = x
        with pytest.raises(RuntimeError):
            x.view(3, 3)
        nearest = x.masked_fill(x > 0, torch.inf).min()
        return scratch[0].masked_fill(x < 0, -torch.inf).softmax(0) + torch.empty(8).copy_(x) + nearest

    ran = probe("check", run(Function(healthy), tmp_path / "dump", torch.randn(8), level="mix"))
    assert (ran.status, ran.json["findings"]) == (0, []) and "Raised, and was handled" in ran.out


@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, ids: nn.functional.embedding(ids, table),
        lambda table, ids: table[ids],
        lambda table, ids: table.T[:, ids],
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: torch.gather(table[:, 0], dim=-1, index=ids),
    ],
)
def test_an_index_outside_its_table_comes_before_the_error_that_it_raises(tmp_path, probe, lookup):
    model = Function(lookup)
    with record(model, tmp_path / "dump", level="mix"), pytest.raises((IndexError, RuntimeError)):
        model(torch.ones(10, 20), torch.tensor([3, 12]))
    found = root_cause(probe, "dump")
    assert (found["kind"], found["consequences"][0]["kind"]) == ("index_out_of_range", "raised")
    assert "index 12 at [1], outside the 10 " in found["message"]


def test_the_request_of_a_bad_token_is_named(tmp_path, probe):
    model, debugger = Stack(), PrecisionDebugger(level="L0", dump_path=tmp_path / "dump")
    debugger.start(model, scheduled_tokens={"first": 2, "second": 3})
    with pytest.raises(IndexError):
        model(torch.tensor([1, 2, 3, 100, 4]))
    debugger.close()
    found = root_cause(probe, "dump")
    assert (found["module"], found["request"]) == ("embed", "second")


def test_float_bits_are_told_from_hashes_and_sentinels(tmp_path, probe):
    hashes = torch.randint(-(2**31), 2**31, (1000,))
    assert (
        probe("check", saved(tmp_path / "fine", {"hashes": hashes, "limits": [3, 2**30, 10**9, 2**31 - 1]})).status == 0
    )
    for name, value in {
        "f32": torch.ones(1).view(torch.int32),
        "f64": torch.ones(1).double().view(torch.int64),
    }.items():
        assert root_cause(probe, saved(tmp_path / name, {"x": value}))["kind"] == "reinterpreted_bits"
    report = compare(saved(tmp_path / "t", {"ids": [5, -1082130432]}), saved(tmp_path / "g", {"ids": [5, 6]}))
    assert "is the bits of float32 -1.0" in str(report)


def test_a_buffer_changed_behind_torchs_back_is_a_finding_only_with_operators(tmp_path, probe):
    class Meddler(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Tanh(), nn.Tanh()

        def forward(self, x):
            y = self.first(x)
            y.numpy()[0] = 9
            return self.second(y)

    assert root_cause(probe, run(Meddler(), tmp_path / "ops", torch.ones(4), level="mix"))["kind"] == "changed_buffer"
    ran = probe("check", run(Meddler(), tmp_path / "modules", torch.ones(4)))
    assert ran.status == 0 and "Changed in place" in ran.out


def test_a_torn_dump_is_inconclusive(tmp_path, probe):
    index = run(Stack(), tmp_path / "dump") / "rank0" / "index.bin"
    index.write_bytes(index.read_bytes()[:-9])
    assert probe("check", "dump").status == 3


def test_the_flight_recorder_writes_only_around_a_failure_or_on_request(tmp_path, probe):
    model = Stack()
    quiet = run(model, tmp_path / "quiet", *[IDS] * 20, keep_last=2)
    assert (open_dump(quiet).steps, probe("check", quiet).status) == ([], 0)

    with record(model, tmp_path / "dump", keep_last=2) as recording:
        for step in range(200):
            model.scale = torch.nan if step >= 20 else 1.0
            model(IDS)
            if step == 5:
                recording.flush()
    assert open_dump(tmp_path / "dump").steps == [4, 5, 19, 20, 21, 22]
    assert root_cause(probe, "dump")["step"] == 20


@pytest.mark.parametrize("value", [-2.0, 2.0, 3.14159])
@pytest.mark.parametrize("requests", [1, 4])
def test_any_float_counts_where_the_dump_shows_its_memory_viewed_as_integers(tmp_path, probe, value, requests):
    def sample(logits):
        ids = torch.full((requests,), value).view(torch.int32)
        ids[1:] = logits.argmax(-1)[1:]
        return ids.long()

    found = root_cause(probe, run(Function(sample), tmp_path / "dump", torch.randn(requests, 50), level="mix"))
    assert found["kind"] == "reinterpreted_bits" and f"float32 {str(value)[:4]}" in found["message"]


def test_a_sentinel_and_arithmetic_on_a_floats_bits_are_no_findings(tmp_path, probe):
    def forward(x):
        rounded = ((x.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
        return rounded, torch.tensor([3, 5, -(2**30)], dtype=torch.int32)

    assert probe("check", run(Function(forward), tmp_path / "dump", torch.randn(8, 64), level="mix")).status == 0


def generated(path, new=60, **options):
    model = tiny_llama()
    with record(model, path, **options):
        model.generate(IDS[:1], max_new_tokens=new, do_sample=False, eos_token_id=None)
    return check(path).findings


@pytest.mark.parametrize("options", [{}, {"task": "statistics"}, {"watch": True}], ids=str)
def test_garbage_is_flagged_in_any_dump(tmp_path, options):
    """A model with random weights is unsure of every token."""
    assert not generated(tmp_path / "short", new=12, **options)
    (finding,) = generated(tmp_path / "long", **options)
    assert finding["kind"] == "garbage" and finding["story"]["prompt"] == IDS[0].tolist()


@pytest.mark.parametrize("is_greedy", [True, False])
def test_tokens_that_a_program_feeds_by_itself_are_not_the_models_garbage(tmp_path, is_greedy):
    model = tiny_llama()
    with record(model, tmp_path / "dump", task="statistics"):
        result = model(IDS[:1], use_cache=True)
        for _ in range(55):
            token = result.logits[:, -1:].argmax(-1) if is_greedy else IDS[:1, :1]
            result = model(token, past_key_values=result.past_key_values)
    assert [finding["kind"] for finding in check(tmp_path / "dump").findings] == ["garbage"] * is_greedy
