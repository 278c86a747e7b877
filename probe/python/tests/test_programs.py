"""Ordinary programs whose work could pass the hooks, and which must not notice the recorder."""

import copy
import gc
import io
import sys
import weakref

import pytest
import torch
import transformers
from precision_probe import PrecisionDebugger, compare, open_dump, record
from test_run import launch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from toys import IDS, Function, Stack, change_output, python, run, saved, tiny_llama

NET = """
    import gc, weakref, torch
    from torch import nn

    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self, gain=1.0):
            super().__init__()
            self.first, self.second, self.gain = nn.Linear(32, 32), nn.Linear(32, 32), gain

        def forward(self, x):
            return self.second(self.first(x)) * self.gain

        def decode(self, z):
            return self.second(z) * self.gain

    class Unhashable(Net):
        __eq__ = lambda self, other: self is other

    x = torch.randn(8, 32)
"""


@pytest.mark.parametrize(
    ("lines", "culprit"),
    [
        ("Net(GAIN)(Net()(x))", "Net#1"),
        ("model = Net(GAIN); model.forward(x); model.forward(x)", "Net.forward"),
        ("model = Net(GAIN); model.decode(x)", "Net.decode"),
        ("Unhashable(GAIN)(x)", "Unhashable"),
        ("torch.jit._trace.trace(Net(GAIN), x, check_trace=False)(x)", "Net"),
        ("model = Net(); model(x); model.gain = GAIN; torch.compile(lambda x: model(x), backend='eager')(x)", "Net"),
    ],
)
def test_a_fault_in_the_models_own_code_is_seen_however_it_is_called(tmp_path, lines, culprit):
    for name, gain in (("golden", 1.0), ("target", -5.0)):
        (tmp_path / name).mkdir()
        done = launch(tmp_path / name, f"{NET}    {lines.replace('GAIN', str(gain))}\n")
        assert done.returncode == 0 and "stopped" not in done.stderr, done.stderr
    report = compare(tmp_path / "target/dump", tmp_path / "golden/dump")
    assert report.first_divergence["op"] == culprit, report


def test_a_scripted_model_is_recorded_by_its_result(tmp_path):
    def scripted(slope):
        torch.manual_seed(0)
        return torch.jit._script.script(nn.Sequential(nn.Linear(32, 32), nn.LeakyReLU(slope)))

    x = torch.randn(8, 32)
    golden = run(scripted(0.1), tmp_path / "golden", x)
    assert compare(run(scripted(0.1), tmp_path / "healthy", x), golden)
    assert compare(run(scripted(0.5), tmp_path / "faulty", x), golden).verdict == "diverged"


def test_a_method_in_16_bits_matches_and_leaves_no_profiler_behind(tmp_path):
    for name, dtype in (("golden", torch.float32), ("target", torch.bfloat16)):
        with record(model := Stack(dtype), tmp_path / name):
            model.forward(IDS)
            assert sys.getprofile() is None
    assert "Stack.forward" in {entry.op for entry in open_dump(tmp_path / "target").entries()}
    assert compare(tmp_path / "target", tmp_path / "golden")


def test_a_method_under_the_users_own_profiler_is_no_match(tmp_path):
    for name in ("golden", "target"):
        with record(model := Stack(), tmp_path / name):
            sys.setprofile(lambda *_: None)
            try:
                model.forward(IDS)
            finally:
                sys.setprofile(None)
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report.verdict == "inconclusive" and "under a profiler" in report.summary


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_deleted_models_are_freed_and_share_one_step(tmp_path, level):
    lines = """
    seen = []
    for _ in range(6):
        model = Net()
        model(x)
        seen += [weakref.ref(model), weakref.ref(model.first), weakref.ref(model.first.weight)]
        del model
        gc.collect()
    print(sum(reference() is not None for reference in seen))
    """
    assert launch(tmp_path, NET + lines, "--level", level).stdout == "0\n"
    entries = list(open_dump(tmp_path / "dump").entries())
    assert {entry.step for entry in entries} == {0} and "Net#5.second" in {entry.op for entry in entries}


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_closed_session_is_freed(tmp_path, level):
    debugger, model = PrecisionDebugger(dump_path=tmp_path / "first", level=level), Stack()
    debugger.start(model)
    model(IDS)
    debugger.close()
    session = weakref.ref(debugger._session)
    debugger = PrecisionDebugger(dump_path=tmp_path / "second")
    gc.collect()
    assert session() is None


def test_a_compiled_model_is_saved_and_copied_without_our_hooks(tmp_path):
    torch.compiler.reset()
    model, file = Stack(layers=1), io.BytesIO()
    with record(compiled := torch.compile(model, backend="eager"), tmp_path):
        compiled(IDS)
        torch.save(model, file)
        assert model.head._forward_hooks and not copy.deepcopy(model).head._forward_hooks
    assert b"precision_probe" not in file.getvalue()


def test_an_engine_that_never_compiles_again_runs_on_after_close(tmp_path):
    torch.compiler.reset()
    model = Stack(layers=1)
    # As vLLM's decorator does.
    model.do_not_compile = False
    model.forward = torch.compile(
        model.forward, backend="eager", options={"guard_filter_fn": lambda guards: [False] * len(guards)}
    )
    with record(model, tmp_path):
        expected = model(IDS)
    assert torch.equal(model(IDS), expected)


def test_text_that_a_module_is_handed_stays_out_of_the_dump(tmp_path):
    model = Function(lambda x, prompt, **_: x + 1)
    with record(model, tmp_path):
        model(torch.ones(4), "my diagnosis", api_key="sk-12345", headers={"cookie": "chocolate"}, mode="nearest")
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert [word for word in (b"diagnosis", b"sk-12345", b"chocolate", b"nearest") if word in written] == [b"nearest"]


def test_a_flags_value_is_kept_only_if_it_is_known_to_be_harmless(tmp_path):
    arguments = ["--backend-jwt", "eyJhbGci", "--otp", "4711", "31337", "--max-model-len", "8192", "--dtype=bfloat16"]
    lines = f"    sys.argv += {arguments}; Net()(x)\n"
    launch(tmp_path, NET + lines)
    manifest = (tmp_path / "dump/rank0/manifest.json").read_text()
    assert [word for word in ('"eyJhbGci"', '"4711"', '"31337"', '"8192"', '=bfloat16"') if word in manifest] == [
        '"8192"',
        '=bfloat16"',
    ]


def test_saved_texts_that_differ_only_beyond_their_cut(tmp_path):
    target, golden = (saved(tmp_path / end, {"answer": "word " * 400 + end}) for end in ("yes", "no"))
    assert compare(target, golden).verdict == "diverged"


def test_the_result_of_a_collective_that_was_not_waited_for(tmp_path):
    target, golden = (
        run(Function(lambda x, gain=gain: AsyncCollectiveTensor(gain * x)), tmp_path / str(gain), torch.ones(4, 32))
        for gain in (2, 1)
    )
    assert compare(target, golden).verdict == "diverged"


class Wrapper(torch.Tensor):
    """A subclass that holds its values inside, as quantised tensors do."""

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape)
        tensor.values_inside = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def sealed(values):
    """It holds its values where nobody can find them."""
    tensor = Wrapper(values)
    tensor.values_inside = lambda: values
    return tensor


@pytest.mark.parametrize(
    ("wrap", "healthy", "faulty"),
    [
        (lambda y: torch.distributions.Normal(y, 1.0), "match", "diverged"),
        (lambda y: torch.distributions.Independent(torch.distributions.Normal(y, 1.0), 1), "match", "diverged"),
        (Wrapper, "match", "diverged"),
        (sealed, "inconclusive", "inconclusive"),
        (torch.Tensor.to_sparse, "inconclusive", "inconclusive"),
    ],
    ids=["distribution", "nested distribution", "subclass", "sealed subclass", "sparse"],
)
def test_a_part_of_a_result_is_read_or_rules_out_a_match(tmp_path, wrap, healthy, faulty):
    def recorded(name, gain):
        return run(Function(lambda x: (x + 1, wrap(gain * x))), tmp_path / name, torch.ones(4, 32))

    golden = recorded("golden", 1)
    assert [compare(recorded(str(gain), gain), golden).verdict for gain in (1, -5)] == [healthy, faulty]


def test_a_function_that_was_compiled_before_recording_is_no_match(tmp_path):
    torch.compiler.reset()
    model = Stack(layers=1)
    decode = torch.compile(model.forward, backend="eager")
    expected = decode(IDS)
    for name in ("golden", "target"):
        with record(model, tmp_path / name):
            model(IDS)
            assert torch.equal(decode(IDS), expected)
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report.verdict == "inconclusive" and "a compiled function" in report.summary


def test_a_compiled_function_of_another_model_is_no_doubt(tmp_path):
    torch.compiler.reset()
    model, other = Stack(layers=1), torch.compile(Stack(layers=1).forward, backend="eager")
    for name in ("golden", "target"):
        with record(model, tmp_path / name):
            model(IDS)
            other(IDS)
    assert compare(tmp_path / "target", tmp_path / "golden")


@pytest.mark.parametrize("calls", ["Net()(x); compiled(x)", "compiled(x); Net()(x)"])
def test_a_script_with_a_model_that_runs_only_in_a_compiled_function_is_no_match(tmp_path, calls):
    lines = f"    hidden = Net(); compiled = torch.compile(lambda x: hidden(x), backend='eager'); {calls}\n"
    assert "NOT RECORDED" in launch(tmp_path, NET + lines).stderr
    assert compare(tmp_path / "dump", tmp_path / "dump").verdict == "inconclusive"


def test_saved_values_alone_make_no_match_of_a_step_in_which_the_model_was_not_seen(tmp_path):
    for name in ("golden", "target"):
        model, debugger = Stack(), PrecisionDebugger(dump_path=tmp_path / name, task="tensor", level="L0")
        for forward in (model, model.embed.forward):
            debugger.start(model)
            debugger.save(forward(IDS), "result")
            debugger.stop()
            debugger.step()
        debugger.close()
    report = compare(tmp_path / "target", tmp_path / "golden")
    assert report.verdict == "inconclusive" and "step 1" in report.summary and "no hook could see" in report.summary


def test_the_decode_steps_that_generate_compiles_are_recorded_inside(tmp_path):
    def generate(name, compiles, gain=1.0):
        torch.compiler.reset()
        model, config = tiny_llama(layers=1), transformers.CompileConfig(backend="eager", mode=None)
        config._compile_all_devices = compiles
        change_output(model.model.layers[0].mlp.up_proj, lambda y: gain * y if y.shape[1] == 1 else y)
        with record(model, tmp_path / name):
            model.generate(IDS[:1], max_new_tokens=3, cache_implementation="static", compile_config=config)
        assert hasattr(model, "_compiled_call") == compiles
        return tmp_path / name

    golden = generate("golden", compiles=False)
    report = compare(generate("healthy", compiles=True), golden)
    assert report, report
    first = compare(generate("faulty", compiles=True, gain=1.1), golden).first_divergence
    assert (first["step"], first["module"]) == (1, "model.layers.0.mlp.up_proj")


WORKERS = """
    import multiprocessing, time

    transform, model = Net(), Net()

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            time.sleep(0.5 * (index != first))
            return transform(x + index).detach()

    def task(index):
        both_have_a_task.wait()
        return Data()[index].sum().item()

    both_have_a_task = multiprocessing.Barrier(2)
"""


@pytest.mark.parametrize(
    ("lines", "verdict"),
    [
        ("for batch in torch.utils.data.DataLoader(Data(), num_workers=2): model(batch)", "match"),
        ("pool = multiprocessing.Pool(2); pool.map(task, range(2), 1); pool.close(); pool.join()", "inconclusive"),
    ],
    ids=["DataLoader", "Pool"],
)
def test_workers_that_start_in_another_order_are_no_divergence(tmp_path, lines, verdict):
    for first in "01":
        (tmp_path / first).mkdir()
        done = launch(tmp_path / first, f"{NET}    first = {first}{WORKERS}    {lines}\n")
        assert done.returncode == 0, done.stderr
    report = compare(tmp_path / "0/dump", tmp_path / "1/dump")
    assert report.verdict == verdict, report
    assert report or "in another order" in report.summary


def test_a_device_without_streams_is_copied_to_the_host(tmp_path):
    script = """
        import torch._lazy.ts_backend
        from toys import *
        torch._lazy.ts_backend.init()
        for device in ("cpu", "lazy"):
            torch.manual_seed(0)
            run(nn.Sequential(nn.Linear(32, 32), nn.ReLU()).to(device), device, torch.randn(8, 32).to(device))
    """
    done = python(script, tmp_path)
    assert done.returncode == 0 and "stopped" not in done.stderr, done.stderr
    assert compare(tmp_path / "lazy", tmp_path / "cpu")
