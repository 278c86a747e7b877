"""Real models, exported and run in real ONNX Runtime by a program that knows nothing of probe."""

import numpy
import onnx
import pytest
import torch
import transformers
from precision_probe import compare, open_dump, record
from test_run import launch

IDS = [[101, 1996, 10171, 10684, 8897, 1996, 3719, 2169, 3944, 1010, 1998, 4999, 2339, 102]]
PROGRAM = """
    import numpy, onnxruntime
    session = onnxruntime.InferenceSession("{}", providers=["CPUExecutionProvider"])
    ids = numpy.array({})
    numpy.save("result", session.run(None, {{"input_ids": ids, "attention_mask": numpy.ones_like(ids)}})[0])
"""
MODELS = {
    "minilm": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", "encoder.layer.2."),
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2", "transformer.h.2."),
}


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    kind, name, layer = MODELS[request.param]
    folder, model = tmp_path_factory.mktemp("onnx"), kind.from_pretrained(name, use_cache=False).eval()
    inputs = {"input_ids": torch.tensor(IDS), "attention_mask": torch.ones(1, len(IDS[0]), dtype=torch.int64)}
    with torch.no_grad():
        with record(model, folder / "golden"):
            model(**inputs)
        torch.onnx.export(model, (), folder / "model.onnx", kwargs=inputs, dynamo=True, verbose=False)
    return folder, layer


def run_in_onnx_runtime(folder, path, *flags):
    done = launch(folder, PROGRAM.format(path, IDS), *flags)
    assert done.returncode == 0, done.stderr
    return done.stderr


def module_of(node):
    return eval(next(it.value for it in node.metadata_props if it.key == "pkg.torch.onnx.name_scopes"))[-2]


def wrong_weight(graph, nodes):
    weights = {weight.name: weight for weight in graph.initializer if len(weight.dims) == 2}
    node = [node for node in nodes if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights][-1]
    weight = weights[node.input[1]]
    weight.CopyFrom(onnx.numpy_helper.from_array(numpy.roll(onnx.numpy_helper.to_array(weight), 1, 0), weight.name))
    return node


def wrong_attribute(_graph, nodes):
    node = next(node for node in nodes if node.op_type == "LayerNormalization")
    next(it for it in node.attribute if it.name == "epsilon").f = 1e-2
    return node


def test_a_healthy_export_matches_and_its_results_are_its_own(exported, tmp_path):
    folder, _ = exported
    assert "can undo ONNX Runtime's fusions" in run_in_onnx_runtime(tmp_path, folder / "model.onnx", "--level", "mix")
    report = compare(tmp_path / "dump", folder / "golden")
    assert report and report.to_dict()["coverage"]["compared"] > 100 and report.impact["tokens"] == 14, report
    assert open_dump(tmp_path / "dump").entries("Onnx.LayerNormalization")
    inside = numpy.load(tmp_path / "result.npy")

    run_in_onnx_runtime(tmp_path, folder / "model.onnx", "--skip-compiled", "--if-exists", "replace")
    assert {entry.op for entry in open_dump(tmp_path / "dump").entries()} == {"InferenceSession"}
    assert numpy.array_equal(inside, numpy.load(tmp_path / "result.npy"))
    report = compare(tmp_path / "dump", folder / "golden")
    assert report, report


@pytest.mark.parametrize("plant", [wrong_weight, wrong_attribute])
def test_a_fault_in_the_export_is_named_at_its_module(exported, tmp_path, plant):
    folder, layer = exported
    model = onnx.load(folder / "model.onnx")
    node = plant(model.graph, [node for node in model.graph.node if layer in str(node.metadata_props)])
    onnx.save(model, tmp_path / "faulty.onnx")
    run_in_onnx_runtime(tmp_path, "faulty.onnx")
    report = compare(tmp_path / "dump", folder / "golden")
    assert report.first_divergence["module"] == module_of(node), report
