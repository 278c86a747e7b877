"""What a CI job uses: the pytest fixture, `if_exists`, and the commands from Python."""

import subprocess
import sys

import pytest
import torch
from precision_probe import ConfigError, DumpError, check, compare, open_dump, replay, trace
from test_run import PRELUDE, TWO_PASSES, launch
from toys import IDS, Stack, change_output, run

TEST = """
import os
from toys import IDS, Stack, change_output

def test_stack(probe_golden):
    model = Stack()
    change_output(model.layers[1].up, lambda out: out * float(os.environ["GAIN"]))
    with probe_golden(model):
        model(IDS)
"""


def test_the_fixture_from_a_first_golden_run_to_a_new_one(tmp_path, monkeypatch):
    def pytest_with(gain, *flags):
        monkeypatch.setenv("GAIN", gain)
        return subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "test_model.py").write_text(PRELUDE + TEST)
    assert "`pytest --probe-update` records it" in pytest_with("1").stdout
    assert pytest_with("1", "--probe-update").returncode == 0
    assert "is not updated" in pytest_with("nan", "--probe-update").stdout
    failed = pytest_with("2")
    assert failed.returncode == 1 and "layers.1.up (Linear) makes the error" in failed.stdout
    assert (tmp_path / "probe-reports" / "test_model.test_stack.html").exists()
    assert pytest_with("2", "--probe-update").returncode == pytest_with("2").returncode == 0


def test_if_exists(tmp_path):
    path = run(Stack(), tmp_path / "dump")
    (path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="holds another run"):
        run(Stack(), path, if_exists="error")
    assert run(Stack(), path, IDS, if_exists="replace") == path
    assert open_dump(path).steps == [0] and (path / "notes.txt").exists()
    with pytest.raises(ConfigError, match="cannot replace it"):
        run(Stack(), path, if_exists="replace", follow=path)
    assert launch(tmp_path, TWO_PASSES, "--if-exists", "error").returncode == 2
    assert launch(tmp_path, TWO_PASSES, "--if-exists", "replace").returncode == 0 and open_dump(path).steps == [0, 1]
    (tmp_path / "theirs" / "step0").mkdir(parents=True)
    with pytest.raises(ConfigError, match="not ours to replace"):
        run(Stack(), tmp_path / "theirs", if_exists="replace")


def test_the_commands_from_python(tmp_path, probe):
    change_output((model := Stack()).layers[1].up, lambda out: out.index_fill(-1, torch.tensor([3]), torch.nan))
    faulty, golden = run(model, tmp_path / "faulty"), run(Stack(), tmp_path / "golden", level="mix", keep_weights=True)
    assert check(golden) and not check(faulty) and check(faulty).to_dict() == probe("check", faulty).json
    assert trace(faulty, "nan", step=[1]).origin["step"] == 1 and not trace(golden, -1082130432)
    assert replay(golden, step=0)
    report = compare(faulty, golden, step="1", first=True, html=tmp_path / "page.html", csv=tmp_path / "all.csv")
    assert report.first_divergence["step"] == 1 and (tmp_path / "page.html").exists()
    with pytest.raises(ValueError, match="--nonsense"):
        compare(faulty, golden, nonsense=True)
    with pytest.raises(DumpError):
        check(tmp_path / "nowhere")
