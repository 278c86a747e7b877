"""What happens to a recording, and to its reader, when the world around them goes wrong."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from precision_probe import PrecisionDebugger, compare, open_dump, record
from sandbox import sandbox
from toys import IDS, Stack, python, run, saved

TESTS = str(Path(__file__).parent)


def test_sigkill_at_any_moment_leaves_a_dump_that_is_right_as_far_as_it_goes(tmp_path):
    script = """
        import os, random, time, torch
        from toys import IDS, Stack
        from precision_probe import record
        torch.set_num_threads(1)
        model, moments = Stack(), random.Random(0)
        with record(model, "golden", on_full="block"):
            [model(IDS + step) for step in range(40)]
        for trial in range(100):
            started, tell = os.pipe()
            if (child := os.fork()) == 0:
                with record(model, f"killed{trial}") as recording:
                    while not (recording.dump_path / "rank0" / "manifest.json").exists():
                        time.sleep(0.01)
                    os.write(tell, b".")
                    [model(IDS + step) for step in range(40)]
                    time.sleep(300)
            os.read(started, 1)
            time.sleep(moments.uniform(0, 0.06))
            os.kill(child, 9)
            os.wait()
    """
    assert python(script, tmp_path).returncode == 0
    reports = [compare(tmp_path / f"killed{trial}", tmp_path / "golden").to_dict() for trial in range(100)]
    for report in reports:
        assert report["verdict"] == "inconclusive" and "breaks off" in json.dumps(report)
        assert report["coverage"]["identical"] == report["coverage"]["compared"]
    assert len({report["coverage"]["compared"] for report in reports}) > 3


@pytest.mark.parametrize(("options", "cause"), [("size=600k", "is nearly full"), ("ro", "Read-only file system")])
def test_a_full_or_unwritable_disk_stops_only_the_recording(tmp_path, options, cause):
    script = f"""if True:
        import sys; sys.path.insert(0, {TESTS!r})
        import torch
        from toys import IDS, Stack
        from precision_probe import record
        model = Stack()
        with record(model, "disk/dump"):
            results = [model(IDS + step) for step in range(20)]
        assert torch.equal(results[-1], model(IDS + 19))
    """
    golden = run(Stack(), tmp_path / "golden", *[IDS + step for step in range(20)])
    (tmp_path / "disk").mkdir()
    with sandbox() as inside:
        subprocess.run([*inside(tmp_path), "mount", "-t", "tmpfs", "-o", options, "small", "disk"], check=True)
        done = subprocess.run([*inside(tmp_path), sys.executable, "-c", script], capture_output=True, text=True)
        subprocess.run([*inside(tmp_path), "cp", "-r", "disk", "kept"], check=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 0 and "disk/dump" in line and cause in line
    if options != "ro":
        assert compare(tmp_path / "kept" / "dump", golden).verdict == "inconclusive"


def test_a_folder_that_is_removed_midway_is_said_to_be(tmp_path, capfd):
    model = Stack()
    with record(model, tmp_path / "dump"):
        expected = model(IDS)
        shutil.rmtree(tmp_path / "dump")
        assert torch.equal(model(IDS), expected)
    (line,) = capfd.readouterr().err.splitlines()
    assert "recording stopped" in line and "index.bin: it was removed" in line
    assert not (tmp_path / "dump").exists()


def test_ctrl_c_reaches_the_program_and_the_dump_is_closed(tmp_path, probe):
    script = """
        import itertools, os, threading
        from toys import IDS, Stack
        from precision_probe import PrecisionDebugger
        model, debugger = Stack(), PrecisionDebugger(task="tensor", level="L0", dump_path="dump")
        debugger.start(model)
        for step in itertools.count():
            model(IDS)
            debugger.step()
            if step == 3:
                threading.Timer(0.01, os.kill, (os.getpid(), 2)).start()
    """
    done = python(script, tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert done.stderr.rstrip().endswith("KeyboardInterrupt") and "probe:" not in done.stderr
    assert "breaks off" not in probe("show", "dump").out
    assert probe("compare", "dump", run(Stack(), tmp_path / "golden", *[IDS] * 4), "--step", "0-3").status == 0


@pytest.fixture(scope="module")
def eight_ranks(tmp_path_factory):
    script = """
        import multiprocessing, os, torch
        from toys import Stack, run
        torch.set_num_threads(1)
        forking = multiprocessing.get_context("fork")
        def work(rank, gate):
            os.environ.update(RANK=str(rank), WORLD_SIZE="8")
            model = Stack()
            gate.wait()
            run(model, "dump")
        gate = forking.Barrier(8)
        workers = [forking.Process(target=work, args=(rank, gate)) for rank in range(8)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
    """
    folder = tmp_path_factory.mktemp("ranks")
    assert python(script, folder).stderr == ""
    return folder / "dump"


def test_eight_ranks_that_start_at_once_share_one_folder(eight_ranks):
    assert list(eight_ranks.parent.iterdir()) == [eight_ranks]
    assert open_dump(eight_ranks).ranks == list(range(8)) and compare(eight_ranks, eight_ranks)


def test_a_rank_that_one_side_lacks_rules_out_a_match(tmp_path, eight_ranks):
    partial = shutil.copytree(eight_ranks, tmp_path / "partial", ignore=shutil.ignore_patterns("rank5"))
    for report in (compare(partial, eight_ranks), compare(eight_ranks, partial)):
        assert report.verdict == "inconclusive" and "lacks rank 5" in repr(report)


@pytest.mark.parametrize(("machine", "status"), [({"machine": "other"}, 0), ({}, 2)])
def test_ranks_of_other_machines_may_be_gathered_and_those_of_other_runs_not(
    tmp_path, probe, eight_ranks, machine, status
):
    manifest = shutil.copytree(eight_ranks, tmp_path / "gathered") / "rank7" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"run": "other", **machine}))
    assert probe("compare", "gathered", eight_ranks).status == status


def test_a_dump_can_be_compared_while_it_is_written(tmp_path):
    model, compared = Stack(), 0
    golden = run(model, tmp_path / "golden", *[IDS + step for step in range(30)])
    debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path / "live")
    debugger.start(model)
    while not (tmp_path / "live" / "rank0" / "manifest.json").exists():
        time.sleep(0.01)
    for step in range(30):
        model(IDS + step)
        debugger.step()
        report = compare(tmp_path / "live", golden).to_dict()
        assert report["verdict"] == "inconclusive"
        assert report["coverage"]["identical"] == report["coverage"]["compared"] >= compared
        compared = report["coverage"]["compared"]
    debugger.close()
    assert compared > 0 and compare(tmp_path / "live", golden)


def test_a_long_recording_holds_no_more_memory_or_files_than_a_short_one(tmp_path):
    script = """
        import json, psutil, torch
        from precision_probe import record
        model, own, seen = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(20)]), psutil.Process(), []
        with record(model, "dump", level="mix", on_full="block", queue_bytes=1 << 20):
            for step in range(1, 15001):
                model(torch.randn(8))
                if step % 5000 == 0:
                    seen.append((own.memory_info().rss - own.memory_info().shared, own.num_fds()))
        print(json.dumps(seen))
    """
    (early_bytes, early_files), _, (late_bytes, late_files) = json.loads(python(script, tmp_path).stdout)
    # 400,000 calls lie between the two, so a leak of the least that can be allocated would show.
    assert late_files == early_files and late_bytes - early_bytes < 4 << 20


def test_a_tensor_may_be_given_other_memory_while_the_recorder_waits(tmp_path):
    script = """
    import os, threading, time, torch, precision_probe
    model, x = torch.nn.Identity(), torch.ones(10 << 20)

    def replace():
        while True:
            x.data = torch.ones(10 << 20)

    threading.Thread(target=replace, daemon=True).start()
    with precision_probe.record(model, "dump", task="statistics", on_full="block", queue_bytes=96 << 20):
        for _ in range(20):
            model(x)
    os._exit(0)
    """
    assert python(script, tmp_path).returncode == 0
    assert open_dump(tmp_path / "dump").gaps == 0


def test_a_value_that_cannot_be_read_is_a_gap_and_the_recording_goes_on(tmp_path):
    class Unreadable(torch.Tensor):
        def untyped_storage(self):
            raise OSError("no access")

    values = {"before": torch.ones(2), "unreadable": torch.ones(2).as_subclass(Unreadable), "after": torch.ones(2)}
    dump = open_dump(saved(tmp_path, values))
    assert (dump.gaps, dump.tensor("after").numpy().tolist()) == (1, [1, 1])


def test_large_weights_are_read_before_the_program_can_write_to_them(tmp_path):
    model, x = torch.nn.Linear(4096, 4096).requires_grad_(False), torch.ones(4096)
    golden = run(model, tmp_path / "golden", x)
    with record(model, tmp_path / "target"):
        model(x)
        model.weight.data[-1] *= 2
    assert compare(tmp_path / "target", golden)
    assert compare(run(model, tmp_path / "changed", x), golden).first_divergence["kind"] == "weight"
