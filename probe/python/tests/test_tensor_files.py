"""Loose tensor files, checkpoints, and the dumps of ATB and SGLang."""

import collections
import io
import os
import pickle
import sys
import tempfile
import types
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from precision_probe import DumpError, compare, open_dump
from safetensors.torch import save_file
from toys import Stack

DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint8 uint16 bool complex64"


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).tolist()


@settings(max_examples=300)
@given(
    st.sampled_from(DTYPES.split()),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4),
    st.integers(0, 20),
    st.sampled_from([2, 4]),
)
def test_the_pt_reader_agrees_with_torch_load(dtype, axes, offset, protocol):
    storage = torch.randint(0, 2 if dtype == "bool" else 256, (1600,), dtype=torch.uint8).view(getattr(torch, dtype))
    view = storage.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(view, path := Path(folder, "x.pt"), pickle_protocol=protocol)
        ours, theirs = open_dump(path).tensor("tensor").torch(), torch.load(path, weights_only=False)
        assert (ours.dtype, ours.shape, bits(ours)) == (theirs.dtype, theirs.shape, bits(theirs))


def test_containers_parameters_and_scalars_are_read(tmp_path):
    tensor = torch.arange(3.0)
    tensor.note = "has attributes"
    torch.save(
        {"a": [torch.nn.Parameter(tensor), (tensor, -(2**40), 0.5, None)], 7: torch.Size([2])}, tmp_path / "x.pt"
    )
    values = {entry.op: entry.value for entry in open_dump(tmp_path / "x.pt").entries()}
    assert [values.pop(name).numpy().tolist() for name in ("a.0", "a.1.0")] == [[0, 1, 2]] * 2
    assert values == {"a.1.1": -(2**40), "a.1.2": 0.5, "a.1.3": None, "7.0": 2}


def write_pt(path, pickled, storage=bytes(16)):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x/data.pkl", pickled)
        archive.writestr("x/data/0", storage)


def pickled_tensor(rebuild, *arguments):
    class Saver(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "npu:0", 256) if value == "the storage" else None

    class Saved:
        def __reduce__(self):
            return rebuild, ("the storage", *arguments)

    Saver(buffer := io.BytesIO(), 2).dump(Saved())
    return buffer.getvalue()


def test_tensors_as_torch_npu_saves_them(tmp_path, monkeypatch):
    """Its storages are plain, whatever format the tensor had; the format is a note beside them."""

    def _rebuild_npu_tensor():
        pass

    _rebuild_npu_tensor.__module__, _rebuild_npu_tensor.__qualname__ = "torch_npu.utils.storage", "_rebuild_npu_tensor"
    for name in ("torch_npu", "torch_npu.utils", "torch_npu.utils.storage"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(_rebuild_npu_tensor=_rebuild_npu_tensor))
    note = {"npu_format_/FRACTAL_NZ": True, "base_sizes_/2/2": True}
    for rebuild, last in ((torch._utils._rebuild_tensor_v2, note), (_rebuild_npu_tensor, 29)):
        pickled = pickled_tensor(rebuild, 0, (2, 2), (2, 1), False, collections.OrderedDict(), last)
        write_pt(tmp_path / "x.pt", pickled, np.arange(4, dtype="f4").tobytes())
        assert open_dump(tmp_path / "x.pt").tensor("tensor").numpy().tolist() == [[0, 1], [2, 3]]


def test_an_unknown_global_is_refused_by_name_and_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesAFolder(), tmp_path / "x.pt")
    with pytest.raises(DumpError, match=r"x\.pt.*posix\.mkdir"):
        open_dump(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


def doubled(levels):
    value = [1]
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (b"]" * 100_000 + b"a" * 99_999 + b".", "levels of nesting"),
        (pickle.dumps(doubled(30), 2), "values"),
        (b"N" * 5_000_000, "objects"),
        (b"X\xff\xff\xff\xff", "cut short"),
        (pickled_tensor(torch._utils._rebuild_tensor_v2, 0, (2**40,), (1,)), "does not fit"),
        (pickled_tensor(torch._utils._rebuild_tensor_v2, 0, (2**40,), (0,)), "over 1 GiB"),
        (pickled_tensor(torch._utils._rebuild_tensor_v2, 0, (1,) * 99, (1,) * 99), "dimensions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pickles_that_lie_are_refused(tmp_path, pickled, cause):
    write_pt(tmp_path / "x.pt", pickled)
    with pytest.raises(DumpError, match=cause):
        open_dump(tmp_path / "x.pt")


def test_numpy_files(tmp_path):
    array = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "c": array,
        "fortran": np.asfortranarray(array),
        "bf16": array.astype(ml_dtypes.bfloat16),
        "flag": array > 3,
    }
    np.savez_compressed(tmp_path / "zipped.npz", **arrays)
    for name, each in arrays.items():
        np.save(tmp_path / f"loose_{name}.npy", each)
    dump = open_dump(tmp_path)
    for name, each in arrays.items():
        for op in (f"zipped.{name}", f"loose_{name}"):
            assert dump.tensor(op).numpy().tolist() == each.astype(float).tolist()
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(DumpError, match=r"objects\.npy.*runs no code"):
        open_dump(tmp_path)


def test_files_of_different_kinds_compare_by_name(tmp_path):
    values = torch.randn(8, 64)
    torch.save(values.bfloat16(), tmp_path / "a.pt")
    np.save(tmp_path / "b.npy", values.numpy())
    np.save(tmp_path / "c.npy", values.flip(0).numpy())
    assert [compare(tmp_path / "a.pt", tmp_path / other).verdict for other in ("b.npy", "c.npy")] == [
        "match",
        "diverged",
    ]


def test_are_the_weights_the_same(tmp_path, probe):
    weights = Stack().state_dict()
    save_file(weights, tmp_path / "whole.safetensors")

    def against_shards(weights):
        (tmp_path / "shards").mkdir(exist_ok=True)
        for shard in (0, 1):
            save_file(dict(list(weights.items())[shard::2]), tmp_path / "shards" / f"model-{shard}.safetensors")
        return probe("compare", "shards", "whole.safetensors")

    assert against_shards(weights).out.startswith("match exactly")
    assert against_shards({name: weight.bfloat16() for name, weight in weights.items()}).status == 0
    assert against_shards(dict(list(weights.items())[1:])).status == 3
    for name in ("layers.1.up.weight", "layers.3.up.bias"):
        weights[name].view(torch.int32).view(-1)[5] ^= 1
    ran = against_shards(weights)
    assert "the weights are not the same: layers.1.up.weight" in ran.out and "too: layers.3.up.bias" in ran.out


def chain(broken):
    """The input and output of three ops in a row."""
    x = torch.arange(512.0).reshape(8, 64).sin()
    for index in range(3):
        y = (x + index).cos() * (2 if index == broken else 1)
        yield index, x, y
        x = y


def write_atb(folder, broken):
    for index, *tensors in chain(broken):
        op = folder / "atb_dump_data" / "data" / f"{3 if broken else 0}_77" / "0" / "0_Layer" / f"{index + 9}_Linear"
        for tensor, name in zip(tensors, ["before/intensor0.bin", "after/outtensor0.bin"], strict=True):
            (op / name).parent.mkdir(parents=True)
            head = "$Version=1.0\n$Object.Count=1\nformat=2\ndtype=1\ndims=8,64\n$Object.data=0,1024\n$End=1\n"
            (op / name).write_bytes(head.encode() + tensor.half().numpy().tobytes())


def write_sglang(folder, broken, hooked=False):
    folder.mkdir()
    for index, x, y in chain(broken):
        names = [f"non_intrusive__layers.{index}.{slot}" for slot in ("inputs.0", "output")]
        values = zip(names, (x, y), strict=True) if hooked else [(f"hidden___layer_id={index}", y)]
        for number, (name, value) in enumerate(values, 9 + 2 * index):
            torch.save(
                {"value": value, "meta": {"step": 0}},
                folder / f"step=0___rank=0___dump_index={number}___name={name}.pt",
            )


def write_passes(folder, broken):
    (folder / "TP0_PP0_Rank0_pid7").mkdir(parents=True)
    torch.save({f"layers.{index}": y for index, _, y in chain(broken)}, folder / "TP0_PP0_Rank0_pid7" / "Pass00000.pt")


@pytest.mark.parametrize(
    ("write", "op"),
    [
        (write_atb, "0_Layer.10_Linear"),
        (write_sglang, "hidden[layer_id=1]"),
        (lambda *arguments: write_sglang(*arguments, hooked=True), "layers.1"),
        (write_passes, "layers.1"),
    ],
)
def test_other_engines_dumps(tmp_path, write, op):
    write(tmp_path / "target", 1)
    write(tmp_path / "golden", None)
    assert compare(tmp_path / "golden", tmp_path / "golden")
    assert compare(tmp_path / "target", tmp_path / "golden").first_divergence["op"] == op
