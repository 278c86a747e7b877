"""Dumps that real msprobe 26.2 and 8.3 wrote. fixtures/dumps/README.md says what each holds."""

import csv
import json
import math
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from precision_probe import open_dump
from toys import IDS, Stack, change_output, run

ARCHIVE = Path(__file__).parents[3] / "fixtures" / "dumps" / "msprobe.tar.xz"
ACT = "Module.model.layers.1.mlp.act_fn.SiLU.forward.0"
NORM = "Module.model.layers.1.post_attention_layernorm.LlamaRMSNorm.forward.0"
FAULTS = {
    "a": (0, 0, "model.layers.1.mlp.act_fn", ACT, "output.0", "value"),
    "b": (0, 0, "model.layers.1.self_attn", "Tensor.__mul__.18.forward", "input.1", "scalar"),
    "c": (0, 0, None, "Functional.linear.12.forward", "input.1", "weight"),
    "d": (1, 1, "model.layers.1.mlp", "Torch.mul.1.forward", "input.1", "scalar"),
    "e": (0, 0, "model.layers.1.post_attention_layernorm", NORM, "output.0", "value"),
}


@pytest.fixture(autouse=True)
def pairs(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    for folder in list(tmp_path.iterdir()):
        folder.rename(tmp_path / folder.name[0])


def process(tmp_path, dump):
    return next((tmp_path / dump / "step0").iterdir())


def rewrite(folder, change, name="dump.json"):
    (folder / name).write_text(change((folder / name).read_text()))


def place(ran):
    return tuple(ran.json["first_divergence"][key] for key in ("step", "rank", "module", "op", "slot", "kind"))


@pytest.mark.parametrize("pair", FAULTS)
def test_each_planted_fault_is_named_and_each_golden_run_is_healthy(probe, pair):
    assert place(probe("compare", f"{pair}/target", f"{pair}/golden", "--html", "report.html")) == FAULTS[pair]
    assert probe("compare", f"{pair}/golden", f"{pair}/golden").json["verdict"] == "match"
    assert probe("check", f"{pair}/golden").status == 0


def test_check_and_trace_find_where_the_nan_is_born(probe):
    first = probe("check", "d/target").json["findings"][0]
    assert (first["step"], first["rank"], first["op"]) == (1, 1, "Torch.div.1.forward")
    assert probe("trace", "d/target", "nan").json["origin"]["op"] == "Torch.div.1.forward"


def test_a_match_by_statistics_says_how_little_it_shows(probe):
    assert probe("compare", "b/golden", "b/golden").out.startswith("match as far as statistics show")


def test_a_step_a_process_or_a_list_may_be_named(tmp_path, probe):
    target, golden = process(tmp_path, "a/target"), process(tmp_path, "a/golden")
    assert place(probe("compare", target / "dump.json", golden)) == FAULTS["a"]
    golden.parent.rename(tmp_path / "a/golden/step5")
    assert place(probe("compare", "-tp", target.parent, "-gp", "a/golden/step5", "-fm", "-da")) == FAULTS["a"]


def test_calls_come_in_the_order_of_entry_with_or_without_construct_json(tmp_path):
    def order():
        return list(dict.fromkeys(entry.op for entry in open_dump(tmp_path / "a/golden").entries()))

    linked = order()
    assert [op.split(".")[-3] for op in linked[:4]] == [
        "LlamaModel",
        "Embedding",
        "LlamaRotaryEmbedding",
        "LlamaDecoderLayer",
    ]
    (process(tmp_path, "a/golden") / "construct.json").unlink()
    assert order() == linked


def number(cell):
    try:
        return float(cell.strip().rstrip("%"))
    except ValueError:
        return {"False": 0.0, "True": 1.0}.get(cell, cell)


@pytest.mark.parametrize(("pair", "step", "file"), [(p, 0, "") for p in "abc"] + [("d", 1, "_rank1")])
def test_the_csv_agrees_with_msprobes_own_on_every_row(tmp_path, probe, pair, step, file):
    probe("compare", "-tp", f"{pair}/target/step{step}", "-gp", f"{pair}/golden/step{step}", "-o", "out")
    (written,) = (tmp_path / "out").glob(f"compare_result{file}_*.csv")
    ours, theirs = (
        list(csv.DictReader(path.open()))
        for path in (written, tmp_path / pair / f"msprobe_compare_step{step}{file}.csv")
    )
    assert list(ours[0]) == list(theirs[0])
    assert [row["NPU Name"] for row in ours] == [row["NPU Name"] for row in theirs]
    for our_row, their_row in zip(ours, theirs, strict=True):
        for column in their_row.keys() - {"Result", "Err_message", "NPU_Stack_Info"}:
            got, wanted = number(our_row[column]), number(their_row[column])
            if isinstance(wanted, float):
                wanted = pytest.approx(wanted, rel=1e-6, abs=1e-11, nan_ok=True)
            assert got == wanted, (our_row["NPU Name"], column)
    assert next(row["NPU Name"] for row in ours if row["Result"] == "error") == ".".join(FAULTS[pair][3:5])


def test_compare_json_of_8x_as_windows_saves_it(tmp_path, probe):
    shutil.move(tmp_path / "e", tmp_path / "转储 a+b")
    paths = {"npu_path": "转储 a+b/target/step0", "bench_path": "转储 a+b/golden/step0", "is_print_compare_log": True}
    text = json.dumps(paths, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "compare.json").write_bytes(text.encode(encoding))
        assert place(probe("compare", "-i", "compare.json", "-o", "out", "-s", "-f")) == FAULTS["e"]
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_8x_compares_against_26x(probe):
    """The same weights, in float16 under a filter and in bfloat16."""
    assert probe("compare", "e/golden", "a/golden").json["verdict"] == "match"
    assert place(probe("compare", "e/target", "a/golden")) == FAULTS["e"]
    assert probe("compare", "a/golden", "b/golden").json["verdict"] == "match"


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize("theirs", ["a", "b"])
def test_one_of_ours_compares_against_msprobes(tmp_path, probe, task, theirs):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=2, **sizes, attn_implementation="eager")
    model, files = transformers.LlamaForCausalLM(config).eval(), process(tmp_path, "a/golden") / "dump_tensor_data"
    model.load_state_dict(
        {".".join([*file.name.split(".")[1:-6], "weight"]): torch.load(file) for file in files.glob("*.parameters.*")}
    )
    ids = torch.load(next(files.glob("*embed_tokens*.input.0.pt")))
    with torch.no_grad():
        run(model, tmp_path / "healthy", ids, task=task)
        change_output(model.model.layers[1].mlp.up_proj, lambda out: 2 * out)
        run(model, tmp_path / "faulty", ids, task=task)
    assert probe("compare", f"{theirs}/golden", "healthy").json["verdict"] == "match"
    assert place(probe("compare", "faulty", f"{theirs}/golden"))[2] == "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("-cm", "\ufeff# 映射\r\nmlp: 前馈\r\n"),
        ("-lm", "LlamaDecoderLayer:\n  mlp: 前馈\n"),
        ("-dm", "".join(f"{ACT}.{slot}: {ACT.replace('mlp', '前馈')}.{slot}\n" for slot in ("input.0", "output.0"))),
    ],
)
def test_mapping_files_pair_other_names(tmp_path, probe, flag, text):
    golden = process(tmp_path, "a/golden")
    for name in ("dump.json", "construct.json"):
        rewrite(golden, lambda text: text.replace(".mlp.", ".前馈."), name)
    for file in (golden / "dump_tensor_data").glob("*.mlp.*"):
        file.rename(file.with_name(file.name.replace(".mlp.", ".前馈.")))
    (tmp_path / "map.yaml").write_text(text)
    assert place(probe("compare", "a/target", "a/golden", flag, "map.yaml")) == FAULTS["a"]


@pytest.mark.parametrize(
    ("text", "cause"), [("a: b\n", "no line pairs"), ("- a\n", "expected lines of"), ("a: b\na: c\n", "duplicate")]
)
def test_a_mapping_file_that_is_wrong_is_named(tmp_path, probe, text, cause):
    (tmp_path / "map.yaml").write_text(text)
    ran = probe("compare", "a/target", "a/golden", "-dm", "map.yaml")
    assert ran.status == 2 and "map.yaml" in ran.err and cause in ran.err


def test_after_a_crash_the_tensor_files_stand_in_for_the_list(tmp_path, probe):
    target = process(tmp_path, "a/target")
    listed = json.loads((target / "dump.json").read_text())
    for second, op in enumerate(listed["data"]):
        for file in (target / "dump_tensor_data").glob(f"{op}.*"):
            os.utime(file, (second, second))
    (target / "dump.json").write_text(json.dumps({**listed, "data": {}}))
    (target / "construct.json").write_text("{}")
    assert place(probe("compare", "a/target", "a/golden")) == FAULTS["a"]
    assert probe("check", "a/target").status == 3


@pytest.mark.parametrize("share", [0.3, 0.6, 0.999])
def test_a_list_that_is_cut_short_is_never_a_match(tmp_path, probe, share):
    shutil.copytree(tmp_path / "b/golden", tmp_path / "cut")
    rewrite(process(tmp_path, "cut"), lambda text: text[: int(share * len(text))])
    ran = probe("compare", "cut", "b/golden")
    assert ran.json["verdict"] == "inconclusive" and ran.json["coverage"]["compared"] > 50


def test_a_missing_tensor_file_is_a_gap_and_a_damaged_one_an_error(tmp_path, probe):
    shutil.copytree(tmp_path / "a/golden", tmp_path / "copy")
    file = process(tmp_path, "copy") / "dump_tensor_data" / f"{ACT}.output.0.pt"
    content, elements = bytearray(file.read_bytes()), torch.load(file).view(torch.int16).numpy().tobytes()
    content[content.index(elements)] ^= 1
    file.write_bytes(content)
    ran = probe("compare", "copy", "a/golden")
    assert ran.status == 2 and file.name in ran.err
    file.unlink()
    assert probe("compare", "copy", "a/golden").json["verdict"] == "inconclusive"


def test_tensor_files_are_looked_for_only_inside_the_dump(tmp_path, probe):
    torch.save(torch.zeros(1, 6, 64), tmp_path / "outside.pt")
    rewrite(
        process(tmp_path, "a/target"), lambda text: text.replace(f"{ACT}.output.0.pt", str(tmp_path / "outside.pt"))
    )
    ran = probe("compare", "a/target", "a/golden")
    assert ran.status == 2 and "not inside the dump" in ran.err


def write_dump(folder, data, level="L1", name="dump.json"):
    (folder / "step0" / "rank0").mkdir(parents=True)
    (folder / "step0" / "rank0" / name).write_text(json.dumps({"task": "statistics", "level": level, "data": data}))


def tensor(scale=1.0, **more):
    figures = {"Max": 2 * scale, "Min": -2 * scale, "Mean": 0.0, "Norm": 8 * scale} if scale else {}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [8, 8], **figures, **more}


def test_backward_and_debug_entries_are_compared(tmp_path, probe):
    for name, scale in (("t", 3.0), ("g", 1.0)):
        write_dump(tmp_path / name, {"Torch.relu.0.backward": {"input": [tensor()], "output": [tensor(scale)]}})
        write_dump(tmp_path / f"{name}-debug", {"y.0.debug": [tensor(), tensor(scale)]}, "debug", "debug.json")
    assert place(probe("compare", "t", "g"))[3:5] == ("Torch.relu.0.backward", "output.0")
    assert place(probe("compare", "t-debug", "g-debug"))[3:5] == ("y.0.debug", "output.1")


@pytest.mark.parametrize(("product", "verdict"), [("0x01", "diverged"), ("0x02", "inconclusive")])
def test_other_checksums_count_only_in_runs_whose_products_were_identical(tmp_path, probe, product, verdict):
    for name, sums in (("t", ["0x00", product, "0x07"]), ("g", ["0x00", "0x01", "0x08"])):
        first, second, third = (tensor(None, md5=each) for each in sums)
        ops = {"Torch.matmul.0.forward": (first, second), "Torch.exp.0.forward": (second, third)}
        write_dump(tmp_path / name, {op: {"input_args": [a], "output": [b]} for op, (a, b) in ops.items()})
    assert probe("compare", "t", "g").json["verdict"] == verdict


def test_what_empty_returns_is_no_finding(tmp_path, probe):
    for name, rubbish in (("t", tensor(math.nan)), ("g", tensor(1e30))):
        copy = {"input_args": [rubbish, tensor()], "output": [tensor()]}
        write_dump(tmp_path / name, {"Torch.empty.0.forward": {"output": [rubbish]}, "Tensor.copy_.0.forward": copy})
    assert (probe("compare", "t", "g").status, probe("check", "t").status) == (0, 0)


def test_names_that_a_spreadsheet_would_run_stay_text(tmp_path, probe):
    write_dump(
        tmp_path / "t",
        {"=cmd.x.0.forward": {"input_args": [{"type": "str", "value": "@SUM(1)"}], "output": [tensor()]}},
    )
    probe("compare", "t", "t", "-o", "out")
    cells = [cell for row in csv.reader(next((tmp_path / "out").iterdir()).open()) for cell in row]
    assert "'@SUM(1)" in cells and not any(cell.startswith(("=", "@")) for cell in cells)


def test_our_own_dumps_get_msprobes_columns_too(tmp_path, probe):
    run(Stack(), tmp_path / "ours", IDS)
    probe("compare", "ours", "ours", "-o", "out")
    rows = {row["NPU Name"]: row for row in csv.DictReader(next((tmp_path / "out").iterdir()).open())}
    assert rows["Module.head.Linear.forward.0.output.0"]["Cosine"] == "1.0"


def compare_with_little_memory(path, mebibytes):
    limit = f"ulimit -v {mebibytes << 10}; RAYON_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MALLOC_ARENA_MAX=1"
    words = ["bash", "-c", f'{limit} exec "$0" -m precision_probe compare "$1" "$1"', sys.executable, path]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.parametrize("kind", ["too large to read", "too large to parse", "too large to inflate"])
def test_a_sound_file_that_does_not_fit_in_memory(tmp_path, kind):
    path = tmp_path / ("arrays.npz" if kind == "too large to inflate" else "dump.json")
    if kind == "too large to read":
        path.write_text('{"data": {}}')
        os.truncate(path, 1900 << 20)
    elif kind == "too large to parse":
        path.write_text('{"data": {"Tensor.add.0.forward": {"input_args": [' + "[1]," * 8_000_000 + "1]}}}")
    else:
        np.savez_compressed(path, zeros=np.zeros(150 << 20, np.float32))
    done = compare_with_little_memory(path, 600)
    assert done.returncode == 2 and f"{path.name}: there is not enough memory to read it" in done.stderr, done.stderr
