"""What the report shows of a rearranged golden run is what `probe export` writes of it, and nothing more."""

import json
import urllib.request

import numpy as np
import pytest
from precision_probe import open_dump
from test_alignment import generate
from test_viewer import served
from toy_engine import serve

PROMPTS = [list(range(5, 13)), list(range(40, 48))]


def shown(url, step, op):
    """The golden statistics, histogram and first columns of an op's result."""

    def part(kind, number, query=""):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{url}{kind}/0/{step}/{number}{query}"
        ) as response:
            return json.load(response)

    card = part("panels", 0)[op]["outputs"][0]
    cells = [row["cells"] for row in part("slice", card["value"], "?index=:,:64")["rows"]]
    return card["sides"][1], part("picture", card["picture"])["histogram"], cells


def test_statistics_histograms_and_slices_of_fused_rows_before_and_after_a_fork(tmp_path, probe):
    def choose(logits, sequence):
        return logits.argmin() if sequence == PROMPTS[1] else logits.argmax()

    golden = generate(tmp_path / "golden", prompts=PROMPTS)
    serve(tmp_path / "target", PROMPTS[::-1], choose=choose)
    assert probe("export", golden, "layers.0.self_attn.?_proj", "-o", "npy").status == 0

    def exported(step):
        files = [next((tmp_path / "npy").glob(f"step{step}.*.{name}_proj.output.0.npy")) for name in "qkv"]
        return np.concatenate([np.load(file) for file in files], -1)

    ops = dict.fromkeys(entry.op for entry in open_dump(tmp_path / "target").entries(step=0))
    call = list(ops).index("blocks.0.mixer.fused")
    with served(tmp_path / "target", golden) as url:
        for step, rows in [(0, np.concatenate(exported(0)[::-1])), (2, exported(2)[0])]:
            side, histogram, cells = shown(url, step, call)
            expected = [rows.min(), rows.max(), rows.mean(), np.linalg.norm(rows)]
            assert [float(number) for number in side["stats"][:4]] == pytest.approx(expected, rel=2e-3, abs=1e-4)
            counts, _ = np.histogram(rows.astype(float), 64, (histogram["low"], histogram["high"]))
            assert histogram["counts"][1] == counts.tolist()
            bits = [[int(cell[1]["bits"], 16) for cell in row] for row in cells if len(row[0]) == 2]
            assert bits == rows[:, :64].view("uint32").tolist()
