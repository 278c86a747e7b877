"""The C interface, and with it the options that an engine without Python takes."""

import subprocess
import sys
import time
from pathlib import Path

import precision_probe
import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    subprocess.run(
        ["cargo", "build", "--quiet", "--locked", "--profile", "quick", "-p", "probe-c"], cwd=ROOT, check=True
    )
    program = tmp_path_factory.mktemp("c") / "engine"
    sources = ["fixtures/examples/c/engine.c", "target/quick/libprobe_recorder.a"]
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-Iprobe/c/include", *sources, "-lm", "-o", program], cwd=ROOT, check=True
    )
    subprocess.run(
        ["c++", "-Wall", "-Werror", "-fsyntax-only", "-xc++", "probe/c/include/probe.h"], cwd=ROOT, check=True
    )
    return program


def steps_of(dump):
    return sorted({entry.step for entry in precision_probe.open_dump(dump).entries()})


def test_a_fault_is_named(engine, probe):
    for name, gain in [("golden", 1), ("same", 1), ("faulty", 1.1)]:
        probe("run", "--dump-path", name, "--", engine, 4, gain)
    assert probe("compare", "same", "golden").status == 0
    assert probe("compare", "faulty", "golden").json["first_divergence"]["module"] == "layers.1"


def test_the_options_of_probe_run_hold(engine, probe, tmp_path):
    for name, options, steps in [("step", ("--step", "1-2"), [1, 2]), ("request", ("--request", "odd"), [1, 3])]:
        probe("run", "--dump-path", name, *options, "--", engine, 4)
        assert steps_of(tmp_path / name) == steps
    ran = probe("run", "--dump-path", "bounded", "--max-bytes", "1M", "--", engine, 20_000)
    assert ran.out.count("ready") == 20_000
    assert sum(file.stat().st_size for file in (tmp_path / "bounded").rglob("*")) < 1_500_000


def test_an_engine_that_starts_off_is_switched_on(engine, probe, tmp_path):
    command = [sys.executable, "-m", "precision_probe", "run", "--off", "--dump-path", tmp_path / "dump", "--"]
    with subprocess.Popen([*command, engine, "60"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        assert probe("control", "dump", "on", "--steps", 2).status == 0
        for _ in range(59):
            time.sleep(0.03)
            process.stdin.write(b"\n")
            process.stdin.flush()
        process.communicate()
    first, second = steps_of(tmp_path / "dump")
    assert 0 < first == second - 1
