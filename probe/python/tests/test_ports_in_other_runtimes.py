"""SmolLM2 in MindSpore and in Flax, as unmodified scripts, against Transformers."""

import fnmatch
import shlex
import sys
from pathlib import Path

import precision_probe
import pytest
import smol
import torch
import transformers
from huggingface_hub import snapshot_download
from toys import WITH_MINDSPORE

MODEL, PORTS = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(smol.__file__).parent


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    model, path = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        tmp_path_factory.mktemp("g"),
    )
    with precision_probe.record(model, path / "golden"), torch.no_grad():
        model(torch.tensor(smol.TOKENS).long())
    return path / "golden"


def command(port, *flags):
    python = WITH_MINDSPORE if port == "mindspore" else [sys.executable]
    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    return [*python, str(PORTS / f"in_{port}.py"), checkpoint, *flags]


@pytest.mark.parametrize(
    "port", ["mindspore", "flax", "flax --jit --scan", "flax --nnx --scan", "flax --nnx --jit"], ids=str
)
def test_a_right_port_matches(probe, golden, port):
    assert probe("run", "--dump-path", "port", "--", *command(*port.split())).out == "260\n"
    ran = probe("compare", "port", golden)
    assert ran.status == 0 and ran.json["coverage"]["compared"] > 650, ran.out


@pytest.mark.parametrize("mistake", smol.MISTAKES)
@pytest.mark.parametrize("port", ["mindspore", "flax --jit --scan"])
def test_a_mistake_is_named_by_one_command(probe, golden, port, mistake):
    ran = probe("diagnose", "--target", shlex.join(command(*port.split(), "--mistake", mistake)), "--golden", golden)
    assert ran.status == 1, ran.out + ran.err
    assert fnmatch.fnmatchcase(ran.json["first_divergence"]["golden_module"], smol.MISTAKES[mistake]), ran.out
