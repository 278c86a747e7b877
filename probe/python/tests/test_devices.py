import math

import pytest
import standin
import torch
from precision_probe import PrecisionDebugger, compare, open_dump, record
from precision_probe._torch import device, pinned, reduce
from spec_reader import read_tensors
from torch import nn
from toys import IDS, Function, Stack, change_output, run, saved, tiny_llama


@pytest.fixture
def npu(monkeypatch):
    backend = standin.Backend()
    monkeypatch.setattr(torch, "npu", backend, raising=False)
    for module in (pinned, device):
        monkeypatch.setattr(module, "pinned_bytes", lambda size: torch.zeros(size, dtype=torch.uint8))
    return backend


def on_device(tensor):
    return tensor.clone().as_subclass(standin.OnDevice)


def test_copies_keep_their_place_in_the_stream(tmp_path, npu):
    model = nn.Sequential(Function(lambda x: x.add_(1)), Function(lambda x: x.add_(10)))
    with record(model, tmp_path):
        model(on_device(torch.zeros(3, 5)).T)
        assert len(npu.stream.waiting) == 2 + 6 * 2, "two ops, and a copy and an event for each slot, none run yet"
        npu.stream.run()
    dump = open_dump(tmp_path)
    seen = [dump.tensor(op, slot).numpy() for op in "01" for slot in ("input.0", "output.0")]
    assert [(array.shape, set(array.flat)) for array in seen] == [((5, 3), {value}) for value in (0, 1, 1, 11)]


@pytest.mark.parametrize("scratch", [1 << 22, 192])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_summary_made_on_the_device_is_the_hosts(tmp_path, npu, monkeypatch, scratch, dtype):
    monkeypatch.setattr(reduce, "SCRATCH_ELEMENTS", scratch)
    npu.stream.run()
    for name, place in [("host", torch.clone), ("device", on_device)]:
        torch.manual_seed(0)
        model = Function(lambda *inputs: None)
        for index, shape in enumerate([(3, 7, 200), (75, 20), (500,), (40, 70)]):
            values = torch.randn(shape).to(dtype)
            values.view(-1)[:4] = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo(dtype).min])
            model.register_buffer(f"buffer{index}", place(values))
        with record(model, tmp_path / name, task="statistics"):
            model(*model.buffers())
    host, made = (read_tensors(tmp_path / name / "rank0") for name in ("host", "device"))
    assert len(host) == 8
    for ours, theirs in zip(host, made, strict=True):
        assert (theirs["device"], theirs["hash"], theirs["gap"]) == ("npu:0", None, False)
        assert theirs["stats"] == pytest.approx(ours["stats"], rel=1e-5, abs=1e-6)
        assert theirs["sketch"] == pytest.approx(ours["sketch"], abs=1e-4)
    assert compare(tmp_path / "device", tmp_path / "host")


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096


def test_nothing_waits_for_a_stalled_writer_and_the_gaps_are_reported(tmp_path, npu, probe):
    """The writer waits for a device copy that the test holds back, so a call that waited for it would hang."""
    model, ids, steps = Stack(), IDS.repeat(20, 1), 100
    expected = model(ids)
    debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path / "stalled", queue_bytes=1 << 20)
    debugger.start(model)
    debugger.save(on_device(torch.ones(4)), "held back")
    before = resident_bytes()
    for _ in range(steps):
        debugger.start(model)
        assert torch.equal(model(ids), expected)
        debugger.stop()
        debugger.step()
    grown = resident_bytes() - before
    assert not open_dump(tmp_path / "stalled").steps, "the writer was not stalled"
    npu.stream.run()
    debugger.close()

    assert grown < 64 << 20, "the steps hold 700 MB of tensors"
    ran = probe("compare", "stalled", run(model, tmp_path / "golden", *[ids] * 3))
    assert (ran.status, ran.json["verdict"]) == (3, "inconclusive")
    assert ran.json["gaps"] > 46 * (steps - 1)
    assert "dropped" in ran.out and "dropped" in probe("show", "stalled").out


def test_a_faulted_device_does_not_hang_close(tmp_path, npu, monkeypatch, capfd):
    monkeypatch.setattr(device, "EVENT_LIMIT_SECONDS", 0.05)
    dump = open_dump(saved(tmp_path, {"before": torch.ones(2), "lost": on_device(torch.ones(2))}))
    assert (dump.tensor("before").numpy().tolist(), dump.gaps) == ([1, 1], 1)
    assert "did not arrive" in capfd.readouterr().err


def test_synchronous_mode_pins_a_late_device_error_on_its_op(tmp_path, npu, probe):
    def fault():
        raise RuntimeError("error code:507018")

    npu.may_synchronize = True
    model = nn.Sequential(nn.Identity(), Function(lambda x: npu.stream.submit(fault) or x), nn.Identity())
    with record(model, tmp_path / "dump", synchronous=True), pytest.raises(RuntimeError, match="507018"):
        model(on_device(torch.ones(4)))
    (finding,) = probe("check", "dump").json["findings"]
    assert (finding["kind"], finding["module"]) == ("raised", "1")
    assert open_dump(tmp_path / "dump").tensor("1", "input.0").numpy().tolist() == [1] * 4


def test_nothing_is_queued_during_a_graph_capture(tmp_path, npu):
    npu.capturing = True
    assert open_dump(saved(tmp_path, {"captured": on_device(torch.ones(2))})).gaps == 1
    assert not npu.stream.waiting


def test_the_pinned_pool_is_reused_and_blocking_loses_nothing(tmp_path, npu):
    npu.stream.run()
    values = {str(index): torch.full((size,), float(index)) for index, size in enumerate([5000, 3, 7001, 40000] * 10)}
    on_npu = {name: on_device(value) for name, value in values.items()}
    dump = open_dump(saved(tmp_path, on_npu, queue_bytes=1 << 16, on_full="block"))
    assert all(torch.equal(dump.tensor(name).torch(), value) for name, value in values.items())


def test_parts_of_the_pinned_pool_never_overlap(npu):
    ring, held = pinned.PinnedRing(1000), []
    for index, size in enumerate(torch.randint(1, 400, (500,)).tolist()):
        while (part := ring.take(size)) is None:
            oldest, mark = held.pop(0)
            assert (oldest == mark).all()
            ring.give_back_oldest()
        held.append((part.fill_(index % 256), index % 256))


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@needs_gpu
@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_gpu_recording_never_synchronizes_and_matches_the_cpu(tmp_path, task):
    model, ids = Stack().cuda(), IDS.cuda()
    plain = model(ids)
    with record(model, tmp_path / "gpu", task=task):
        torch.cuda.set_sync_debug_mode("error")
        try:
            recorded = [model(ids), model(ids + 1)][0]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(plain, recorded)
    assert compare(tmp_path / "gpu", run(Stack(), tmp_path / "cpu"))


@needs_gpu
@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_gpu_fault_is_named(tmp_path, task):
    model = tiny_llama(torch.bfloat16, "sdpa").cuda()
    change_output(model.model.layers[1].mlp.up_proj, lambda y: y * 1.5)
    target, golden = run(model, tmp_path / "gpu", IDS.cuda(), task=task), run(tiny_llama(), tmp_path / "cpu", IDS)
    assert compare(target, golden).first_divergence["module"] == "model.layers.1.mlp.up_proj"


@needs_gpu
def test_gpu_copies_follow_a_side_stream_and_stay_out_of_graphs(tmp_path):
    model = Function(lambda x: x.add_(1))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with record(model, tmp_path / "side"), torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        model(x)
    assert [entry.value.numpy().mean() for entry in open_dump(tmp_path / "side").entries()] == [0, 1]
    with record(model, tmp_path / "graph"), torch.cuda.graph(graph):
        model(x)
    graph.replay()
    assert (x.mean().item(), open_dump(tmp_path / "graph").gaps) == (2, 2)
