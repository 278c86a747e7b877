import json
import os
import resource
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import torch
import xxhash
from precision_probe import DumpError, compare, open_dump
from spec_reader import channel_sketch_of, read, read_tensors, sketch_of
from torch import nn
from toys import Stack, run

VERSION_1 = Path(__file__).parents[3] / "fixtures" / "dumps" / "v1"


def test_a_reader_written_from_the_specification_agrees(tmp_path):
    model, x = nn.Linear(1100, 40, bias=False).requires_grad_(False), torch.randn(1100, 4)[:, 1:].T
    weight, given, _ = read_tensors(run(model, tmp_path / "summaries", x, task="statistics") / "rank0")
    values = x.double().numpy()
    assert (given["shape"], given["strides"], given["offset"]) == ([3, 1100], [1, 4], 1)
    assert (given["storage"], given["hash"]) == (
        x.untyped_storage().data_ptr(),
        xxhash.xxh3_64_intdigest(x.numpy().tobytes()),
    )
    assert given["stats"] == pytest.approx(
        [values.min(), values.max(), values.mean(), np.linalg.norm(values), 0, 0, 0, 0, 24]
    )
    assert given["sketch"] == pytest.approx(sketch_of(values, 3), abs=1e-5)
    assert weight["sketch"] == pytest.approx(sketch_of(model.weight.double().numpy(), 16), abs=1e-6)
    assert read_tensors(run(model, tmp_path / "tensors", x) / "rank0")[1]["elements"] == x.numpy().tobytes()


def test_a_dump_of_format_version_1_opens_whole():
    dump = open_dump(VERSION_1 / "tensors")
    assert (dump.steps, dump.gaps) == ([0, 1], 0)
    for step in dump.steps:
        given, made = (dump.tensor("1", slot, step=step).numpy() for slot in ("input.0", "output.0"))
        assert np.array_equal(made, np.maximum(given, 0)) and made.any()
    assert dump.tensor("ids").numpy().tolist() == [1, 2, 3]
    coverage = compare(VERSION_1 / "summaries", VERSION_1 / "tensors").to_dict()["coverage"]
    assert coverage["identical"] == coverage["compared"] == 14
    assert len(read(VERSION_1 / "tensors" / "rank0")[0]["Enter"]) == len({(e.step, e.op) for e in dump.entries()})


def edit_manifest(dump, **changes):
    path = dump / "rank0" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def replace(dump, make):
    shutil.rmtree(dump)
    make(dump)


BREAKAGES = {
    "no such file or folder": shutil.rmtree,
    "the folder holds nothing": lambda dump: replace(dump, Path.mkdir),
    "it is a file": lambda dump: replace(dump, Path.touch),
    "has no rank<N>/manifest.json": lambda dump: shutil.rmtree(dump / "rank0"),
    'its "format" is not': lambda dump: edit_manifest(dump, format="npm"),
    "format version 3": lambda dump: edit_manifest(dump, version=3),
    "manifest.json: damaged file": lambda dump: (dump / "rank0" / "manifest.json").write_text("{"),
    "index.bin: damaged file: it is missing": lambda dump: (dump / "rank0" / "index.bin").unlink(),
    "index.bin: damaged file: the frame": lambda dump: flip(dump / "rank0" / "index.bin", 40),
    "data-00000.bin: damaged file": lambda dump: flip(dump / "rank0" / "data-00000.bin", -5),
    "more than one run": lambda dump: shutil.copytree(dump / "rank0", dump / "rank1"),
}


@pytest.mark.parametrize("cause", BREAKAGES)
def test_an_unusable_dump_exits_2_and_names_the_path_and_the_cause(tmp_path, probe, cause):
    golden = run(Stack(), tmp_path / "golden")
    BREAKAGES[cause](shutil.copytree(golden, tmp_path / "broken"))
    for sides in (["broken", golden], [golden, "broken"]):
        ran = probe("compare", *sides)
        assert (ran.status, ran.out, ran.json) == (2, "", None)
        assert "broken" in ran.err and cause in ran.err
    with pytest.raises(DumpError):
        compare(tmp_path / "broken", golden)


@pytest.mark.parametrize("threads", ["1", "3"])
def test_damage_anywhere_in_a_large_tensor_is_found(tmp_path, probe, monkeypatch, threads):
    monkeypatch.setenv("RAYON_NUM_THREADS", threads)
    x = torch.randn(2501, 1000)
    dumps = [run(nn.Identity(), tmp_path / name, x) for name in ("target", "golden")]
    assert probe("compare", *dumps).status == 0
    for dump in dumps:
        data = dump / "rank0" / "data-00000.bin"
        start = data.read_bytes().index(x[0].numpy().tobytes())
        for at in (0, x.nbytes // 2, x.nbytes - 4):
            flip(data, start + at)
            ran = probe("compare", *dumps)
            assert ran.status == 2 and f"{data}: damaged file" in ran.err
            flip(data, start + at)


def test_a_dump_in_which_nothing_ran_is_refused(tmp_path, probe):
    ran = probe("show", run(Stack(), tmp_path / "dump", step=7))
    assert ran.status == 2 and "no call was recorded" in ran.err


@pytest.mark.parametrize("name", ["index.bin", "data-00000.bin"])
@pytest.mark.parametrize(("faulty", "verdict", "status"), [(False, "inconclusive", 3), (True, "diverged", 1)])
def test_a_torn_tail_is_used_as_far_as_it_is_whole(tmp_path, probe, name, faulty, verdict, status):
    model = Stack()
    golden = run(model, tmp_path / "golden")
    model.scale = 2.0 if faulty else 1.0
    file = run(model, tmp_path / "torn") / "rank0" / name
    file.write_bytes(file.read_bytes()[:-500])
    ran = probe("compare", "torn", golden)
    assert (ran.status, ran.json["verdict"], ran.out.split()[0]) == (status, verdict, verdict)
    assert "cut short" in ran.out and ran.json["coverage"]["compared"] >= 46


def uint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + uint(number >> 7)


def text(words):
    return uint(len(words)) + words.encode()


def frame(records, claimed=None, magic=b"PRBS"):
    body = lz4.block.compress(records, store_size=False)
    header = struct.pack("<4sQIII", magic, 0, len(body), claimed or len(records), zlib.crc32(body))
    return header + struct.pack("<I", zlib.crc32(header)) + body


def call_with(shape, content=b"\0", dimensions=None):
    """The start of a call whose one input is a float32 tensor."""
    axes = uint(dimensions or len(shape)) + b"".join(map(uint, shape)) + uint(len(shape)) + b"\2" * len(shape)
    return frame(START + b"\1\1x\6\1" + axes + b"\0" * 5 + content + b"\0")


START = b"\0" * 4 + b"\0\1m\0\0\0"
END = b"\1\0\0\1\1y\0\0"
"""Call 0 returns one None."""
SECOND_START = b"\0\1" + START[2:] + b"\1\1x\0"
"""Call 1 is given one None."""


def second_call_states(edges=(), axes=b"\0", first_end=END):
    stated = b"\3\1" + uint(len(edges)) + b"".join(uint(number) for edge in edges for number in edge) + axes + b"\0"
    return frame(START + b"\0" + first_end + SECOND_START + stated)


LIES = {
    "an edge's input": (second_call_states([(1, 0, 0)]), "has a source for input 1"),
    "an edge's output": (second_call_states([(0, 0, 1 << 60)]), "which has no such output"),
    "an edge to itself": (second_call_states([(0, 1, 0)]), "a call that had not ended"),
    "an edge to an open call": (second_call_states([(0, 0, 0)], first_end=b""), "a call that had not ended"),
    "two edges": (second_call_states([(0, 0, 0)] * 2), "two sources for input 0"),
    "the slot of axes": (second_call_states(axes=b"\1\0\x09\0"), "has axes for slot 9"),
    "axes of no tensor": (second_call_states(axes=b"\1\0\0\1\0"), "has 1 axes for x, which is None"),
    "a statement's call": (frame(b"\3\7\0\0\0"), "call 7 of step 0 is described without a start"),
    "a key": (frame(b"\4" + struct.pack("<d", float("nan"))), "the key of step 0 is NaN"),
    "a state's positions": (frame(b"\5\0\1k\0\1\2\1\0\0"), "positions from 2 back to 1"),
    "a mesh": (frame(b"\x08" + b"\2\2" * 5, magic=b"PRBR"), "index 2 in a data-parallel group of 2"),
    "a kind of record": (frame(b"\x7f"), "if a newer probe wrote it, upgrade"),
    "a frame's size": (frame(START + b"\0", claimed=0xFFFFFFFF), "claims 4294967295 bytes"),
    "a count of slots": (frame(START + uint(1 << 60)), "unreadable record"),
    "a name's length": (frame(b"\0" * 5 + uint(1 << 40)), "unreadable record"),
    "a count of dimensions": (call_with([1], dimensions=1 << 50), "unreadable record"),
    "too many dimensions": (call_with([1] * 65), "65 dimensions"),
    "a shape that overflows": (call_with([1 << 40, 1 << 40]), "does not fit its shape"),
    "a shape beyond its bytes": (call_with([1 << 40], content=b"\1\0\0\4\0"), "does not fit its shape"),
    "a sketch's groups": (call_with([4, 4], content=b"\2" + uint(1 << 50) + b"\0\0\4\0"), "does not fit its shape"),
    "nesting": (
        frame(b"".join(b"\0" + uint(call + 1) + b"\1" + uint(call) + START[3:] + b"\0" for call in range(100_000))),
        "nested more than 1000 deep",
    ),
}


@pytest.mark.parametrize("lie", LIES)
def test_an_index_that_lies_is_refused_within_little_memory(tmp_path, lie):
    dump, (index, cause) = run(Stack(), tmp_path / "dump"), LIES[lie]
    (dump / "rank0" / "index.bin").write_bytes(index)
    for words in (["compare", dump, dump], ["check", dump], ["show", dump], ["trace", dump, "1"]):
        done = subprocess.run(
            [sys.executable, "-m", "precision_probe", *words],
            env=os.environ | {"RAYON_NUM_THREADS": "2"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20)),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 2 and "index.bin: damaged file" in done.stderr and cause in done.stderr


def dump_with(path, index, version):
    shutil.copytree(VERSION_1 / "tensors", path)
    edit_manifest(path, version=version)
    (path / "rank0" / "index.bin").write_bytes(index)
    return path


def test_what_is_stated_about_lost_outputs_is_ignored(tmp_path):
    lost_its_outputs = b"\1\0\0\0\1"
    index = second_call_states([(0, 0, 0)], axes=b"\1\1\0\1\0", first_end=lost_its_outputs)
    (entry,) = open_dump(dump_with(tmp_path / "dump", index, version=2)).entries()
    assert (entry.slot, entry.source, entry.axes) == ("x", None, None)


@pytest.mark.parametrize(
    ("words", "gaps", "is_missed"),
    [
        ("unreadable tensor", 1, True),
        ("tensor without storage", 0, True),
        ("too many values", 0, True),
        ("nested too deeply", 0, True),
        ("sparse_coo tensor", 0, True),
        ("meta tensor", 0, False),
        ("uninitialised tensor", 0, False),
        ("FusedAway", 0, False),
        ("DynamicCache", 0, False),
    ],
)
def test_the_words_of_version_1_keep_their_meaning(tmp_path, probe, words, gaps, is_missed):
    returns_a_number_and_the_words = b"\1\0\0\2\1a\2\2\1b\5" + text(words) + b"\0"
    index = frame(START + b"\0" + returns_a_number_and_the_words) + frame(b"\3\0", magic=b"PRBR")
    old = dump_with(tmp_path / "old", index, version=1)
    assert (open_dump(old).entries()[1].value, open_dump(old).gaps) == (f"<{words}>", gaps)
    assert (
        probe("compare", old, shutil.copytree(old, tmp_path / "copy")).json["coverage"]["not_comparable"] == is_missed
    )


@pytest.mark.parametrize(("idle_step", "is_whole"), [(0, True), (1, False)])
@pytest.mark.parametrize("version", [1, 2])
def test_an_unclosed_dump_is_whole_if_it_ends_where_the_engine_fell_idle(tmp_path, probe, version, idle_step, is_whole):
    idle = b"\2" + text("whole up to step") + text(str(idle_step)) if version == 1 else b"\6" + uint(idle_step)
    shown = probe(
        "show", dump_with(tmp_path / "dump", frame(START + b"\0" + END) + frame(idle, magic=b"PRBR"), version)
    )
    assert shown.status == 0 and ("cut short" not in shown.out) == is_whole and "whole up to" not in shown.out


def test_a_sketch_by_pixel_is_as_the_specification_says(tmp_path):
    picture = torch.randn(2, 80, 5, 6)
    given = read_tensors(run(nn.Conv2d(80, 16, 1), tmp_path / "dump", picture, task="statistics") / "rank0")[2]
    pixels = picture.movedim(1, -1).flatten(0, -2).double().numpy()
    assert given["shape"] == [2, 80, 5, 6]
    assert given["pixel_sketch"] == pytest.approx(sketch_of(pixels, 60), abs=1e-5)
    assert given["channel_sketch"] == pytest.approx(channel_sketch_of(pixels), abs=1e-5)


def test_sketches_by_pixel_of_format_version_2_open():
    dump = VERSION_1.parent / "v2-pixels"
    assert [tensor["stats"][8] for tensor in read_tensors(dump / "rank0") if "pixel_sketch" in tensor] == [24, 24]
    assert compare(dump, dump).to_dict()["coverage"]["compared"] == 2
