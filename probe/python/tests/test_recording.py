import copy
import dataclasses
import io
import threading

import numpy as np
import pytest
import torch
from precision_probe import PrecisionDebugger, compare, open_dump, record
from torch import nn
from toys import IDS, Function, Stack, python, run, saved, tiny_llama

DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool complex64 float8_e4m3fnuz"  # noqa: E501


def as_bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_logits_are_bit_identical_with_the_recorder_on(tmp_path, task, context):
    model = tiny_llama(torch.bfloat16, "sdpa").requires_grad_(True)
    with context():
        plain = model(IDS).logits
        with record(model, tmp_path, task=task):
            recorded = model(IDS).logits
    assert torch.equal(plain, recorded)
    assert open_dump(tmp_path).tensor("lm_head").shape == plain.shape


def test_generate_gives_one_step_for_each_token(tmp_path):
    model = tiny_llama()
    with torch.inference_mode(), record(model, tmp_path):
        tokens = model.generate(IDS[:1], max_new_tokens=5, min_new_tokens=5, do_sample=False)
    dump = open_dump(tmp_path)
    assert dump.steps == [0, 1, 2, 3, 4]
    fed = [dump.tensor("embed_tokens", "input.0", step=step).torch() for step in dump.steps]
    assert torch.equal(torch.cat(fed, dim=1), tokens[:, :-1])


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_and_layout_comes_back_bit_for_bit(tmp_path, name):
    base = (torch.rand(4, 6, 8) * 100).to(getattr(torch, name))
    views = {
        "plain": base,
        "transposed": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3:7],
        "expanded": base[:, :1].expand(4, 5, 8),
        "empty": base[:, :0],
        "scalar": base[1, 2, 3],
    }
    dump = open_dump(saved(tmp_path, views))
    for key, view in views.items():
        loaded = dump.tensor(key).torch()
        assert (loaded.dtype, loaded.shape, as_bytes(loaded)) == (view.dtype, view.shape, as_bytes(view))


def test_lazy_views_are_recorded_as_they_read(tmp_path):
    z = torch.randn(5, dtype=torch.complex64)
    dump = open_dump(saved(tmp_path, {"conjugate": z.conj(), "negated": z.conj().imag}))
    assert np.array_equal(dump.tensor("conjugate").numpy(), z.numpy().conj())
    assert np.array_equal(dump.tensor("negated").numpy(), -z.numpy().imag)


def test_tensors_without_readable_memory_are_named_and_recording_goes_on(tmp_path):
    freed = torch.ones(64)[8:]
    freed.untyped_storage().resize_(0)
    odd = {"meta": torch.ones(3, device="meta"), "sparse": torch.eye(3).to_sparse(), "freed": freed}
    entries = open_dump(saved(tmp_path, {**odd, "after": 1})).entries()
    assert [entry.value for entry in entries] == ["<meta tensor>", "<sparse_coo tensor>", "<tensor without storage>", 1]


def test_scalars_keywords_and_containers_become_named_slots(tmp_path):
    @dataclasses.dataclass
    class Meta:
        length: int
        table: np.ndarray

    loop = []
    loop.append(loop)
    model = Function(lambda *args, **kwargs: {"pair": (1.5, None)})
    with record(model, tmp_path):
        model(
            True, ["a", {"b": np.float32(2)}], meta=Meta(3, np.arange(4)[::-1]), cache=object(), ids=[7] * 20, loop=loop
        )
    dump = open_dump(tmp_path)
    slots = {entry.slot: entry.value for entry in dump.entries()}
    assert slots.pop("kwargs.meta.table").numpy().tolist() == [3, 2, 1, 0]
    assert slots.pop("kwargs.ids").numpy().tolist() == [7] * 20
    assert slots == {
        "input.0": True,
        "input.1.0": "<hidden>",
        "input.1.1.b": 2.0,
        "kwargs.meta.length": 3,
        "kwargs.cache": "<object>",
        "kwargs.loop" + ".0" * 12: "<nested too deeply>",
        "output.pair.0": 1.5,
        "output.pair.1": None,
    }


def test_inputs_are_copied_before_an_op_overwrites_them(tmp_path):
    model = nn.Sequential(nn.ReLU(inplace=True))
    dump = open_dump(run(model, tmp_path, torch.tensor([-1.0, 2.0])))
    assert dump.tensor("0", "input.0").numpy().tolist() == [-1, 2]
    assert dump.tensor("0").numpy().tolist() == [0, 2]


def test_a_shared_module_is_recorded_at_each_call(tmp_path):
    double = Function(lambda x: 2 * x)
    dump = open_dump(run(nn.Sequential(double, nn.Identity(), double), tmp_path, torch.ones(1)))
    assert [dump.tensor("0", call=call).numpy().item() for call in (0, 1)] == [2, 4]


def test_statistics_keep_small_integers_and_no_floats(tmp_path):
    dump = open_dump(run(Stack(), tmp_path, task="statistics"))
    assert torch.equal(dump.tensor("embed", "input.0").torch(), IDS)
    with pytest.raises(LookupError, match='task="tensor"'):
        dump.tensor("embed").numpy()
    assert dump.gaps == 0


def test_filters_for_steps_and_modules(tmp_path):
    dump = open_dump(run(Stack(layers=12), tmp_path, *[IDS] * 6, step=[1, "3-4"], modules=["layers.1", "h?ad"]))
    assert dump.steps == [1, 3, 4]
    inside = {f"layers.1.{name}" for name in ("norm", "up", "act", "down")}
    assert {entry.op for entry in dump.entries()} == {"layers.1", "head", *inside}


@pytest.mark.parametrize(("rank", "recorded"), [("1", True), ("2", False)])
def test_the_rank_filter(tmp_path, monkeypatch, rank, recorded):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "4")
    run(Stack(), tmp_path, rank="0-1")
    assert (tmp_path / f"rank{rank}").exists() == recorded


def test_only_what_runs_between_start_and_stop_is_recorded_and_debuggers_coexist(tmp_path):
    model, stock_call = Stack(), nn.Module.__call__
    first, second = (PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path / name) for name in "ab")
    second.start(model)
    for started in (True, False, True):
        if started:
            first.start(model)
        model(IDS)
        first.stop()
        first.step()
        second.step()
    first.save(IDS, "ids")
    first.close()
    second.close()
    assert (open_dump(tmp_path / "a").steps, open_dump(tmp_path / "b").steps) == ([0, 2, 3], [0, 1, 2])
    assert nn.Module.__call__ is stock_call


def test_a_module_swapped_in_is_recorded_from_the_step_after(tmp_path):
    model = Stack()
    with record(model, tmp_path):
        model.layers[0].act = Function(torch.zeros_like)
        model(IDS)
        model(IDS)
    assert not open_dump(tmp_path).tensor("layers.0.act", step=1).numpy().any()


def test_a_recorded_model_still_copies_pickles_and_compiles(tmp_path):
    model = Stack()
    with record(model, tmp_path):
        expected = model(IDS)
        torch.save(model, io.BytesIO())
        assert torch.equal(copy.deepcopy(model)(IDS), expected)
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(IDS), expected)


def test_an_exception_passes_through_and_is_recorded(tmp_path, probe):
    model = Stack()
    with record(model, tmp_path / "dump"), pytest.raises(IndexError):
        model(IDS + 100)
    assert "raised IndexError: index out of range" in probe("show", "dump", "embed").out


def test_threads_keep_their_own_call_trees(tmp_path):
    model = Stack()
    for name in "ab":
        debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path / name)
        debugger.start(model)
        threads = [threading.Thread(target=lambda: [model(IDS) for _ in range(5)]) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        debugger.close()
    report = compare(tmp_path / "a", tmp_path / "b")
    assert (report.verdict, report.to_dict()["coverage"]["identical"]) == ("match", 20 * 46)


def test_a_second_run_takes_a_sibling_folder(tmp_path, capfd):
    first = run(Stack(), tmp_path / "dump")
    before = {file: file.read_bytes() for file in first.rglob("*.*")}
    assert run(Stack(), tmp_path / "dump") == tmp_path / "dump-2"
    assert {file: file.read_bytes() for file in first.rglob("*.*")} == before
    assert f"goes to {tmp_path / 'dump-2'}" in capfd.readouterr().err


def test_a_folder_that_cannot_be_made_gives_one_message_and_the_model_runs(tmp_path, capfd):
    (tmp_path / "file").write_text("mine")
    run(Stack(), tmp_path / "file" / "dump")
    (line,) = capfd.readouterr().err.splitlines()
    assert "recording stopped" in line and "file/dump" in line


def test_a_failure_inside_the_hook_stops_the_recording_only(tmp_path, capfd):
    class Unprintable:
        def __str__(self):
            raise RuntimeError("no name")

    model = Function(len)
    with record(model, tmp_path):
        assert [model([1]), model({Unprintable(): 1}), model([1])] == [1, 1, 1]
    assert capfd.readouterr().err.count("no name") == 1
    assert compare(tmp_path, tmp_path).verdict == "inconclusive"


def test_exit_without_close_and_a_fork_leave_a_whole_dump(tmp_path):
    script = """
        import os, torch
        from toys import IDS, Stack
        from precision_probe import PrecisionDebugger
        torch.set_num_threads(1)
        model, debugger = Stack(), PrecisionDebugger(task="tensor", level="L0", dump_path="dump")
        debugger.start(model)
        model(IDS)
        if os.fork() == 0:
            model(IDS + 5)
            sys.exit()
        assert os.wait()[1] == 0
        debugger.step()
        model(IDS + 1)
    """
    done = python(script, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert compare(tmp_path / "dump", run(Stack(), tmp_path / "golden"))


def test_dumps_are_private_and_hold_no_secret(tmp_path, monkeypatch, probe):
    arguments = ["serve.py", "--dtype", "bf16", "--api-key=hunter2", "--model", "https://u:hunter2@x", "hunter2"]
    monkeypatch.setattr("sys.argv", arguments)
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    dump = run(Stack(), tmp_path / "dump")
    assert all(path.stat().st_mode & 0o077 == 0 for path in [dump, *dump.rglob("*")])
    assert not any(b"hunter2" in file.read_bytes() for file in dump.rglob("*.*"))
    assert "serve.py --dtype bf16 --api-key=<hidden>" in probe("show", dump).out
    assert probe("compare", dump, dump, "--html", "a.html", "--csv", "a.csv").status == 0
    assert probe("export", dump, "-o", "a.safetensors").status == probe("export", dump, "-o", "arrays").status == 0
    for file in map(tmp_path.joinpath, ["a.html", "a.csv", "a.safetensors", "arrays"]):
        assert file.stat().st_mode & 0o077 == 0, file


def test_a_huge_broadcast_view_and_a_shrunk_storage_do_no_harm(tmp_path):
    shrunk = torch.ones(1 << 22)
    shrunk.untyped_storage().resize_(16)
    dump = open_dump(saved(tmp_path, {"broadcast": torch.zeros(1).expand(1 << 18, 1 << 18), "shrunk": shrunk}))
    assert (dump.gaps, dump.entries("shrunk")[0].value) == (1, "<tensor without storage>")


def test_calling_forward_directly_is_still_one_step_a_pass(tmp_path):
    model = Stack()
    with record(model, tmp_path):
        model.forward(IDS)
        model.forward(IDS)
    assert open_dump(tmp_path).steps == [0, 1]


def test_dumps_of_other_layers_are_no_match_for_their_saved_values(tmp_path):
    model = Stack()
    for layer in (0, 2):
        with record(model, tmp_path / f"layer{layer}", modules=[f"layers.{layer}"]) as recording:
            model(IDS)
            for name in ("ids", "positions", "tokens"):
                recording.save(IDS, name)
    report = compare(tmp_path / "layer2", tmp_path / "layer0")
    assert report.verdict == "inconclusive" and "only saved values in common" in report.summary
