"""Models that torchao has quantised, against their original and with no flag."""

import pytest
import torch
import transformers
from precision_probe import compare
from torchao import quantization
from torchao.float8.inference import Float8MMConfig
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs
from toys import run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper counted the ships each evening, and wrote their names in a book that nobody else read."
FAULTY = "model.layers.2.mlp.up_proj"


def first_layers():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, num_hidden_layers=4)
    return model.requires_grad_(False)


def with_config(config):
    return lambda layers: quantization.quantize_(layers, config())


def fp8_weights_and_activations(layers):
    """torchao's config for this asks for a GPU, so the tensors that it would make are made directly."""
    rows = quantization.PerRow()
    activations = QuantizeTensorToFloat8Kwargs(granularity=rows)
    for linear in (module for module in layers.modules() if isinstance(module, torch.nn.Linear)):
        weight = quantization.Float8Tensor.from_hp(
            linear.weight, granularity=rows, mm_config=Float8MMConfig(), act_quant_kwargs=activations
        )
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)


@pytest.mark.parametrize(
    ("quantise", "precision"),
    [
        (with_config(quantization.Int8WeightOnlyConfig), "int8"),
        (with_config(quantization.Int8DynamicActivationInt8WeightConfig), "int8"),
        (with_config(quantization.Float8WeightOnlyConfig), "fp8"),
        (fp8_weights_and_activations, "fp8"),
    ],
)
def test_a_healthy_run_matches_at_its_own_precision_and_a_wrong_scale_is_named(tmp_path, quantise, precision):
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    model = first_layers()
    golden = run(model, tmp_path / "golden", ids)
    quantise(model.model)
    report = compare(run(model, tmp_path / "healthy", ids), golden)
    assert report and f"within {precision} rounding" in str(report), report
    model.get_submodule(FAULTY).weight.scale.mul_(1.5)
    assert compare(run(model, tmp_path / "faulty", ids), golden).first_divergence["module"] == FAULTY
