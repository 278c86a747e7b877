import os
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from precision_probe import compare, open_dump
from toys import IDS, Stack, change_output, python, run, saved


def test_the_demo_finds_its_fault_in_dumps_that_really_differ(tmp_path, probe):
    ran = probe("demo", "--dump-path", "demo")
    assert ran.status == 0 and re.match(r"diverged at step 0 \(.*?\): layers.2.mlp.up_proj", ran.out)
    target, golden = (
        open_dump(tmp_path / "demo" / side).tensor("layers.2.mlp.up_proj") for side in ("target", "golden")
    )
    assert (target.dtype, golden.dtype) == ("bfloat16", "float32")
    assert not target.numpy()[:, 320:].any() and golden.numpy()[:, 320:].all()


def test_show_lists_a_dump_and_details_an_op(tmp_path, probe):
    dump = run(Stack(), tmp_path / "dump")
    assert "holds tensors of 46 calls at level L0, in steps 0-1 of rank 0" in probe("show", dump).out
    detail = probe("show", dump, "embed", "--step", "1").out
    assert "int64 [2, 12]" in detail and "1 2 3 4 5 6 ..." in detail and "weight" in detail


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["layers.2.dwn"], "the nearest are layers.2.down"), (["--step", "9"], "the dump has steps 0-1")],
)
def test_show_says_what_there_is_instead(tmp_path, probe, arguments, message):
    ran = probe("show", run(Stack(), tmp_path / "dump"), *arguments)
    assert ran.status == 2 and message in ran.err


def test_export_as_npy_and_safetensors(tmp_path, probe):
    values = {"a": torch.randn(3, 4).bfloat16(), "../b": IDS.T, "c": torch.tensor(True), "d": torch.ones(0, 2).half()}
    dump = saved(tmp_path / "dump", values)
    assert [probe("export", dump, "-o", out).status for out in ("arrays", "all.safetensors")] == [0, 0]
    bundle = safetensors.torch.load_file(tmp_path / "all.safetensors")
    for name, value in values.items():
        key = f"step0.rank0.{name}.output.0"
        assert bundle[key].dtype == value.dtype and torch.equal(bundle[key], value)
        assert np.array_equal(np.load(tmp_path / "arrays" / f"{key.replace('/', '_')}.npy"), value.double().numpy())
    assert probe("export", dump, "a", "-o", "one.npy").status == 0 and np.load(tmp_path / "one.npy").shape == (3, 4)


@pytest.mark.parametrize(
    "arguments", [["-o", "mine.safetensors"], ["-o", "dump"], ["-o", "dump", "--format", "summaries"]]
)
def test_export_overwrites_nothing(tmp_path, probe, arguments):
    dump = run(Stack(), tmp_path / "dump")
    (tmp_path / "mine.safetensors").write_text("mine")
    ran = probe("export", dump, *arguments)
    assert ran.status == 2 and "exists already" in ran.err
    assert (tmp_path / "mine.safetensors").read_text() == "mine" and compare(dump, dump)


def test_a_report_is_never_written_over_a_dump(tmp_path, probe):
    dump = run(Stack(), tmp_path / "dump")
    assert probe("compare", dump, dump, "--csv", dump / "rank0" / "index.bin").status == 2
    assert compare(dump, dump)


def test_exported_summaries_are_small_and_find_the_same_fault(tmp_path, probe):
    wide = torch.nn.Sequential(torch.nn.Linear(32, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 2048))
    x = torch.randn(50, 32)
    golden = run(wide, tmp_path / "golden", x)
    change_output(wide[1], torch.neg)
    assert probe("export", golden, "--format", "summaries", "-o", "small").status == 0
    size = lambda dump: (dump / "rank0" / "data-00000.bin").stat().st_size  # noqa: E731
    assert size(tmp_path / "small") < size(golden) / 10
    assert compare(tmp_path / "small", golden)
    assert compare(run(wide, tmp_path / "target", x), tmp_path / "small").first_divergence["module"] == "1"
    assert "only summaries" in probe("export", "small", "-o", "x").err


def test_the_command_does_not_import_torch(tmp_path):
    script = "import precision_probe.__main__; assert not {'torch', 'numpy'} & set(sys.modules)"
    assert python(script, tmp_path).returncode == 0


def test_first_stops_soon_after_the_same_divergence(tmp_path, probe):
    inputs, model, steps = [IDS + step for step in range(40)], Stack(), iter(range(40))
    golden = run(model, tmp_path / "golden", *inputs)
    change_output(model.layers[1].up, lambda out: out * (2 if next(steps) >= 6 else 1))
    target = run(model, tmp_path / "target", *inputs)
    whole, short = probe("compare", target, golden), probe("compare", target, golden, "--first")
    assert short.json["first_divergence"] == whole.json["first_divergence"] and short.status == 1
    assert short.json["coverage"]["steps"] == 16 and "steps after 15 were not compared" in short.out
    assert probe("compare", golden, golden, "--first").json == probe("compare", golden, golden).json


def test_each_command_has_an_example_and_completes(probe):
    listed = probe("--help").out.split("Commands:")[1].split("\n\n")[0]
    commands = [line.split()[0] for line in listed.strip().splitlines() if line.split()[0] != "help"]
    assert "compare" in commands
    for command in commands:
        assert f"  probe {command} " in probe(command, "--help").out.split("Example")[1]
    script = (
        probe("completions", "bash").out
        + 'COMP_WORDS=(probe compare --fi) COMP_CWORD=2; _probe probe --fi; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "--first\n"


@pytest.mark.parametrize(
    "words", ["--help", "show dump --all", "compare dump dump", "check dump", "trace dump 23", "completions zsh"]
)
def test_a_closed_pipe_is_no_error(tmp_path, words):
    run(Stack(), tmp_path / "dump")
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "precision_probe", *words.split()]
    done = subprocess.run(command, cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
