"""A training step in MindSpore against the same one in PyTorch."""

import sys
import tarfile
from pathlib import Path

import pytest
from toys import WITH_MINDSPORE

FIXTURES = Path(__file__).parents[3] / "fixtures"
TRAINING = FIXTURES / "examples" / "ports" / "training.py"


@pytest.fixture
def train(probe):
    def train(framework, dump, *fault, options=()):
        python = WITH_MINDSPORE if framework == "mindspore" else [sys.executable]
        ran = probe(
            "run", "--as-msprobe", "--dump-path", dump, *options, "--", *python, TRAINING, framework, dump, *fault
        )
        assert ran.status == 0, ran.err
        return ran.out

    return train


def test_gradients_compare_with_torchs_and_are_not_changed(probe, train):
    train("torch", "golden")
    assert train("mindspore", "right") == train("mindspore", "unrecorded", options=["--off"])
    ran = probe("compare", "right", "golden")
    assert ran.status == 0 and "forward pass" not in ran.out and ran.json["coverage"]["compared"] > 45, ran.out
    train("mindspore", "wrong", "fault")
    ran = probe("compare", "wrong", "golden")
    assert ran.status == 1 and ran.json["first_divergence"]["module"] == "layers.1" and "grad" in ran.out, ran.out


def test_a_dump_that_msprobe_wrote_of_mindspore(probe, train, tmp_path):
    with tarfile.open(FIXTURES / "dumps" / "msprobe-mindspore.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    ran = probe("compare", "wrong", "right")
    assert ran.status == 1 and "the saved value layers.1.up.parameters_grad is off" in ran.out, ran.out
    train("torch", "golden")
    ran = probe("compare", "right", "golden")
    assert ran.status == 0 and ran.json["coverage"]["compared"] > 30, ran.out
