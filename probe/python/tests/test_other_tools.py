"""Files of other tools, in the shapes that real ones have."""

import json

import numpy as np
import pytest
import torch
from precision_probe import PrecisionDebugger, compare, open_dump
from toys import IDS, Stack, change_output, run


def statistics(tensor):
    wide = tensor.float()
    figures = {"Max": wide.max(), "Min": wide.min(), "Mean": wide.mean(), "Norm": wide.norm()}
    described = {"type": "torch.Tensor", "dtype": str(tensor.dtype), "shape": list(tensor.shape)}
    return described | {name: figure.item() for name, figure in figures.items()}


def write_graph_dump(folder, model, task):
    """As AclGraphDumper does: a list in the order of entry, or tensor files and no list."""
    process, listed = folder / "step0" / "pid7", {}
    (process / "dump_tensor_data").mkdir(parents=True)

    def note(module, name, key, slot, values):
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        stem = f"Module.{name or '__root__'}.{type(module).__name__}"
        listed.setdefault(f"{stem}.forward.0", {})[key] = [statistics(tensor) for tensor in tensors]
        for index, tensor in enumerate(tensors if task == "tensor" else []):
            ending = "output" if (slot, len(tensors)) == ("output", 1) else f"{slot}.{index}"
            torch.save(tensor, process / "dump_tensor_data" / f"{stem}.0.{ending}.pt")

    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda own, args, name=name: note(own, name, "input_args", "input", args))
        module.register_forward_hook(
            lambda own, _, out, name=name: note(own, name, "output", "output", out if type(out) is tuple else [out])
        )
    model(IDS)
    if task == "statistics":
        (process / "dump.json").write_text(json.dumps({"task": task, "level": "L0", "data": listed}))
    return folder


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("site", ["layers.1.up", "layers.3.norm", "layers.2", "head"])
def test_dumps_of_acl_graphs(tmp_path, task, site):
    model = Stack()
    change_output(model.get_submodule(site), lambda y: 3 * y)
    target, golden = write_graph_dump(tmp_path / "t", model, task), write_graph_dump(tmp_path / "g", Stack(), task)
    ours = run(Stack(), tmp_path / "ours", IDS)
    assert [compare(target, other).first_divergence["module"] for other in (golden, ours)] == [site, site]
    assert compare(golden, ours) and compare(ours, golden)


@pytest.mark.parametrize(("gain", "blamed"), [(1, None), (3, "1")])
def test_an_input_that_was_recorded_after_a_change_in_place(tmp_path, gain, blamed):
    def write(name, is_late, gain):
        x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
        y = gain * (2 * x).relu()
        calls = {"0.Linear": (x, 2 * x), "1.ReLU": (y if is_late else 2 * x, y)}
        listed = {
            f"Module.{call}.forward.0": {"input_args": [statistics(given)], "output": [statistics(made)]}
            for call, (given, made) in calls.items()
        }
        (tmp_path / name).write_text(json.dumps({"task": "statistics", "level": "L0", "data": listed}))
        return tmp_path / name

    report = compare(write("late.json", True, gain), write("early.json", False, 1))
    assert report.first_divergence["module"] == blamed if blamed else report, report


def test_a_renamed_list_and_a_folder_that_holds_one_run(tmp_path, probe):
    listed = write_graph_dump(tmp_path / "graph", Stack(), "statistics") / "step0" / "pid7" / "dump.json"
    assert open_dump(listed.rename(tmp_path / "api_info.json")).steps == [0]
    run(Stack(), tmp_path / "runs" / "first")
    assert open_dump(tmp_path / "runs").steps == [0, 1]
    run(Stack(), tmp_path / "runs" / "second")
    assert "a folder of them" in probe("show", "runs").err


def test_sglangs_dumper_saves_numpy_values_and_any_object(tmp_path):
    values = {"lengths": np.arange(3), "table": np.asfortranarray(np.eye(2, 3, 1, np.float32)), "one": np.float64(0.5)}
    folder = tmp_path / "dump_20260101"
    folder.mkdir()
    for index, (name, value) in enumerate({**values, "path": tmp_path}.items()):
        file = folder / f"step=0___rank=0___dump_index={index}___name={name}.pt"
        torch.save({"value": value, "meta": {"step": 0}}, file)
    dump = open_dump(tmp_path)
    assert all(np.array_equal(dump.tensor(name).numpy(), value) for name, value in values.items())


def write_passes(folder, passes, head_gain):
    (process := folder / "TP0_PP0_Rank0_pid7").mkdir(parents=True)
    late = {}
    for number in range(passes):
        hidden = torch.randn(4, 64, generator=torch.Generator().manual_seed(number))
        own = {"model.norm": hidden, "model.forward_batch_info.input_ids": torch.arange(4)}
        torch.save(late | own, process / f"Pass{number:05}.pt")
        late = {"model": hidden, "logits_processor": head_gain * hidden}
    return folder


def test_sglangs_logits_belong_to_the_pass_before_their_file(tmp_path):
    found = compare(write_passes(tmp_path / "t", 2, -1), write_passes(tmp_path / "g", 2, 1)).first_divergence
    assert (found["op"], found["step"]) == ("logits_processor", 0)
    assert compare(write_passes(tmp_path / "t1", 1, -1), write_passes(tmp_path / "g1", 1, 1)).verdict == "inconclusive"


def write_atb_tensor(folder, tensor, format_number):
    (after := folder / "data" / "0_7" / "0" / "0_Linear" / "after").mkdir(parents=True)
    head = f"format={format_number}\ndtype=0\ndims={','.join(map(str, tensor.shape))}\n$End=1\n"
    (after / "outtensor0.bin").write_bytes(head.encode() + tensor.contiguous().numpy().tobytes())
    return folder


def test_atbs_tiled_tensors_and_statistics(tmp_path):
    matrix = torch.randn(1, 32, 48)
    tiled = write_atb_tensor(tmp_path / "nz", matrix.view(1, 32, 3, 16).transpose(1, 2), 29)
    plain = write_atb_tensor(tmp_path / "nd", matrix, 2)
    assert compare(tiled, plain)
    assert compare(write_atb_tensor(tmp_path / "other", matrix, 3), plain).verdict == "inconclusive"
    head = (
        "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,Max,Min,Mean,Norm"
    )
    for gain, verdict in [(1, "match"), (2, "diverged")]:
        figures = ",".join(str(figure) for figure in list(statistics(gain * matrix).values())[3:])
        (run_folder := tmp_path / str(gain) / "data" / "0_7" / "0").mkdir(parents=True)
        line = f"0_7,0,Linear,Linear,0,output,0,float,nd,1x32x48,{figures}"
        (run_folder / "statistic.csv").write_text(f"{head}\n{line}\n")
        assert compare(tmp_path / str(gain), plain).verdict == verdict


def test_a_layer_mapping_pairs_operators_and_its_idle_lines_are_named(tmp_path, probe):
    x = torch.randn(4, 64)
    for name, op, module, gain in [
        ("t", "Mint.logical_or", "Cell.net.attention", 2),
        ("g", "Tensor.__or__", "Module.net.self_attention", 1),
    ]:
        (process := tmp_path / name / "step0" / "rank0").mkdir(parents=True)
        values = {"input_args": [statistics(x)], "output": [statistics(gain * x)]}
        inner, outer = f"{module}.Attention.forward.0", f"{module.rpartition('.')[0]}.Layer.forward.0"
        data = {f"{op}.0.forward": values, inner: values, outer: values}
        (process / "dump.json").write_text(json.dumps({"task": "statistics", "level": "mix", "data": data}))
        (process / "construct.json").write_text(json.dumps({f"{op}.0.forward": inner, inner: outer}))
    (tmp_path / "map.yaml").write_text(
        "Layer:\n  attention: self_attention\nAttention:\n  logical_or: __or__\n  cos: sin\n"
    )
    ran = probe("compare", "-tp", "t", "-gp", "g", "-lm", "map.yaml", "-cm")
    assert ran.json["first_divergence"]["op"] == "Mint.logical_or.0.forward"
    assert "have no effect: `Attention: cos`." in ran.out


def test_configs_with_old_keys_and_custom_apis(tmp_path, capsys):
    import toys

    section = {"backward_input": [], "custom_api": ["toys.change_output", "no_such_package.function"]}
    config = {"task": "tensor", "level": "L1", "acl_config": "", "tensor": section, "dump_path": str(tmp_path / "dump")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    debugger = PrecisionDebugger(tmp_path / "config.json")
    debugger.start()
    toys.change_output(torch.nn.Identity(), abs)
    debugger.restore_custom_api(toys, "change_output")
    debugger.close()
    said = capsys.readouterr().err
    assert "no effect: acl_config, backward_input" in said and "no_such_package.function is not recorded" in said
    assert "toys.change_output" in {entry.op for entry in open_dump(tmp_path / "dump").entries()}


def test_a_difference_that_tf32_would_explain_is_told_as_such(tmp_path):
    model = Stack()
    up = model.layers[1].up
    up.forward = lambda x: torch.nn.functional.linear(x.half().float(), up.weight.half().float(), up.bias)
    target, golden = write_graph_dump(tmp_path / "t", model, "tensor"), run(Stack(), tmp_path / "g", IDS)
    assert "TF32 or HF32 would explain that" in compare(target, golden).to_dict()["summary"]
    assert compare(target, golden, precision="tf32")
    assert "TF32" not in str(compare(run(model, tmp_path / "ours", IDS), golden))
