"""The quick part of the fault lab, on pretrained models. docs/figures.md has the whole."""

import describe
import pytest
import score
import torch
from faults import FAULTS
from precision_probe import compare, record
from workload import WORKLOADS, load, steps


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("workload", ["bert", "gpt2"])
def test_the_lab_passes(monkeypatch, task, workload):
    monkeypatch.setattr("sys.argv", ["score.py", "--workload", workload, "--task", task])
    assert score.main(WORKLOADS, FAULTS) == 0


def test_the_lab_passes_on_replays_and_no_description_is_wrong(monkeypatch):
    monkeypatch.setattr("sys.argv", ["score.py", "--workload", "bert", "--replay"])
    assert (score.main(WORKLOADS, FAULTS), describe.main(["bert"])) == (0, 0)


@pytest.mark.parametrize(("level", "task"), [("L0", "tensor"), ("L1", "statistics"), ("mix", "tensor")])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_healthy_runs_pass_check_and_match_at_every_level(tmp_path, probe, name, level, task):
    for dtype, is_target in [("fp32", False), ("fp16", True)]:
        model = load(WORKLOADS[name], dtype, target=is_target)
        with torch.no_grad(), record(model, tmp_path / dtype, level=level, task=task):
            for inputs in steps(WORKLOADS[name]):
                model(**inputs)
        ran = probe("check", dtype)
        assert (ran.status, ran.json["findings"]) == (0, []), ran.out
    report = compare(tmp_path / "fp16", tmp_path / "fp32")
    assert report, report
