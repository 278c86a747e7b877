"""The quick part of the fault lab, on pretrained models. docs/figures.md has the whole."""

import pytest
import score
from faults import FAULTS
from workload import WORKLOADS


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("workload", ["bert", "gpt2"])
def test_the_lab_passes(monkeypatch, task, workload):
    monkeypatch.setattr("sys.argv", ["score.py", "--workload", workload, "--task", task])
    assert score.main(WORKLOADS, FAULTS) == 0
