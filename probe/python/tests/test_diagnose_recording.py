"""`probe diagnose` on programs, dumps and servers that can be recorded."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import toy_server
from test_diagnose import free_port
from toys import tiny_llama

SITE = "model.layers.1.mlp.down_proj"
PROGRAM = f"""
import sys, torch, transformers
options = dict(word.split("=") for word in sys.argv[1:])
model = transformers.AutoModelForCausalLM.from_pretrained("checkpoint", dtype=options.get("dtype", "float32"))
site, mlp = model.get_submodule({SITE!r}), model.model.layers[0].mlp
site.forward = lambda x: float(options.get("gain", 1)) * torch.nn.functional.linear(x, site.weight)
scale = float(options.get("own_code", 1))
mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x) * scale)
ids = torch.arange(int(options.get("first", 3)), 60).repeat(1, int(options.get("repeats", 1)))
model.generate(ids, max_new_tokens=4, min_new_tokens=4, do_sample=True)
sys.exit(int(options.get("status", 0)))
"""


@pytest.fixture
def diagnose(probe, tmp_path):
    tiny_llama(layers=4).save_pretrained(tmp_path / "checkpoint")
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(target, golden="", *flags):
        sides = [
            (flag, options) for flag, options in (("--target", target), ("--golden", golden)) if options is not None
        ]
        return probe(
            "diagnose", *(word for flag, it in sides for word in (flag, f"{sys.executable} program.py {it}")), *flags
        )

    return run


def commands(ran):
    return [entry["text"] for entry in ran.json["diagnosis"]["stages"] if entry["is_command"]]


def test_a_match_takes_the_same_tokens_and_is_confirmed_by_a_replay(diagnose):
    ran = diagnose("dtype=bfloat16")
    assert ran.status == 0 and "A replay confirms it" in ran.out and ran.json["coverage"]["steps"] == 4
    assert [line.split()[1] for line in commands(ran)] == ["run", "run", "compare", "replay"]


def test_a_fault_in_a_modules_own_code_is_followed_to_its_operator(diagnose, tmp_path):
    ran = diagnose("own_code=1.2")
    assert ran.status == 1 and ran.json["first_divergence"]["module"] == "model.layers.0.mlp"
    assert ran.json["diagnosis"]["operator"]["op"].startswith("Tensor.") and "program.py:" in ran.out
    again = next(line for line in commands(ran) if line.startswith("probe compare"))
    done = subprocess.run(f"{sys.executable} -m precision_{again}", shell=True, cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().startswith(ran.json["summary"])
    assert ran.json["summary"] in (tmp_path / "probe-diagnosis" / "bug-report.txt").read_text()


def test_with_no_golden_side_a_replay_stands_in(diagnose, probe, tmp_path):
    ran = diagnose("gain=1.05", None)
    assert (ran.status, ran.json["first_divergence"]["module"]) == (1, SITE)
    assert (tmp_path / "probe-diagnosis" / "reproducer" / "reproduce.py").exists()
    (tmp_path / "checkpoint").rename(tmp_path / "moved")
    without = probe("diagnose", "--target", "probe-diagnosis/target")
    assert without.status == 3 and "no model at hand" in without.out
    assert probe("diagnose", "--target", "probe-diagnosis/target", "--model", "moved").status == 1


def test_what_both_programs_change_in_the_model_is_no_divergence(diagnose):
    ran = diagnose("gain=1.5", "gain=1.5")
    assert ran.status == 0 and "Both runs differ from the checkpoint" in ran.out


def test_a_small_budget_goes_by_layers_first(diagnose, tmp_path):
    ran = diagnose("gain=3 repeats=8", "repeats=8", "--max-bytes", "14MB", "--until", "place")
    assert (ran.status, ran.json["first_divergence"]["module"]) == (1, SITE), ran.err
    assert "--layers-only" in ran.err and "--modules model.layers.1 " in ran.err
    assert sum(file.stat().st_size for file in (tmp_path / "probe-diagnosis").glob("*/rank0/*")) < 14e6


def test_other_prompts_and_a_failure_are_no_match(diagnose):
    other = diagnose("first=4")
    assert other.status == 1 and "different inputs" in other.out and "takes its own" in other.err
    failed = diagnose("status=5", "", "--until", "place")
    assert failed.status == 3 and "failed with exit status: 5" in failed.json["summary"]


@contextlib.contextmanager
def under_probe_run(folder, gain):
    port = free_port()
    server = [sys.executable, toy_server.__file__, "--port", str(port), "--model", str(gain)]
    words = [sys.executable, "-m", "precision_probe", "run", "--dump-path", folder, "--off", "--", *server]
    with subprocess.Popen(words) as process:
        while socket.socket().connect_ex(("127.0.0.1", port)):
            assert process.poll() is None
            time.sleep(0.2)
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_a_server_under_probe_run_is_switched_on_and_off(probe, tmp_path):
    (tmp_path / "prompts.txt").write_text("The ferry left at six\n")
    golden = f"{sys.executable} {toy_server.__file__} --port {free_port()} --model 1"
    with under_probe_run(tmp_path / "live", 30) as target:
        ran = probe("diagnose", "--target", target, "--golden", golden, "--prompts", "prompts.txt")
        assert (ran.status, (ran.json["first_divergence"] or {}).get("module")) == (1, SITE), ran.out + ran.err
        assert '"on":false' in Path(tmp_path, "live", "control.json").read_text()
