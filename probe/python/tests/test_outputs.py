"""Reports are private, take nobody's place, and under --redact hold no token id."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from precision_probe import check, compare, record
from test_viewer import parts_of
from torch import nn
from toys import Stack, change_output, python, run


@pytest.fixture
def command(tmp_path):
    run(Stack(), tmp_path / "target"), run(Stack(), tmp_path / "golden")

    def status(*words):
        line = [sys.executable, "-m", "precision_probe", *words]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, umask=0o022).returncode

    return status


def test_every_output_is_private(tmp_path, command):
    (tmp_path / "old.html").write_text("old")
    (tmp_path / "old.html").chmod(0o644)
    assert command("compare", "target", "golden", "--html", "old.html", "-o", "tables") == 0
    written = [tmp_path / "old.html", tmp_path / "tables", *(tmp_path / "tables").rglob("*")]
    assert len(written) > 3 and [path for path in written if path.stat().st_mode & 0o077] == []


def test_no_output_takes_the_place_of_an_input_or_of_another(tmp_path, command):
    (tmp_path / "files").mkdir()
    np.save(tmp_path / "files/x.npy", np.ones(4))
    (tmp_path / "map.yaml").write_text('"head:output.0": "head:output.0"\n')
    (tmp_path / "link").symlink_to("map.yaml")
    before = {name: (tmp_path / name).read_bytes() for name in ("files/x.npy", "map.yaml", "golden/run.json")}
    for words in (
        ["files", "files", "--csv", "files/x.npy"],
        ["target", "golden", "--mapping", "map.yaml", "--json", "link"],
        ["target", "golden", "--write-mapping", "map.yaml"],
        ["target", "golden", "--json", "golden/run.json"],
        ["target", "golden", "--json", "both", "--html", "target/../both"],
    ):
        assert command("compare", *words) == 2, words
    assert before == {name: (tmp_path / name).read_bytes() for name in before}


def test_reports_may_be_written_again_also_inside_a_dump_until_they_are_edited(tmp_path, command):
    flags = ["--json", "target/r.json", "--html", "target/r.html", "--csv", "target/r.csv", "--write-mapping", "m.yaml"]
    assert [command("compare", "target", "golden", *flags) for _ in range(2)] == [0, 0]
    with (tmp_path / "m.yaml").open("a") as mapping:
        mapping.write('"head:output.0": "nothing"\n')
    assert command("compare", "target", "golden", *flags) == 2
    assert command("compare", "target", "golden", "--csv", "m.yaml") == 2
    assert "nothing" in (tmp_path / "m.yaml").read_text()


@pytest.mark.parametrize("mistake", [["absent"], ["golden", "--no-such-flag"]])
def test_after_a_failure_no_earlier_json_says_match(tmp_path, command, mistake):
    assert command("compare", "target", "golden", "--json", "r.json") == 0
    assert command("compare", "target", *mistake, "--json=r.json") == 2
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "error"


def test_an_earlier_run_of_the_same_folder_is_no_match(tmp_path):
    golden, first, second, third = (run(Stack(), tmp_path / name) for name in ("gpu", "npu", "npu", "npu"))
    for earlier in (first, second):
        report = compare(earlier, golden).to_dict()
        assert report["doubts"][0]["kind"] == "later_run" and str(third) in report["summary"]
    assert not check(first)
    assert compare(third, golden) and compare(second, first)
    # A folder that the user has named so is no later run.
    run(Stack(), tmp_path / "gpu-2")
    assert compare(third, golden)


def test_summaries_of_a_crash_after_an_idle_spell_are_not_whole(tmp_path, probe):
    script = """
        import os, time
        from precision_probe import record
        from toys import IDS, Stack

        with record(model := Stack(), "crashed") as recording:
            model(IDS)
            recording._session.stop()
            recording._session.next_step()
            recording._session.note_idle()
            time.sleep(1)
            recording._session.start({})
            os._exit(1)
    """
    python(script, tmp_path)
    assert not check(tmp_path / "crashed")
    assert probe("export", "crashed", "--format", "summaries", "-o", "small").status == 0
    assert not check(tmp_path / "small")


SECRETS = [1733, 2641, 3157]


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(4000, 48), nn.Linear(48, 4000)

    def forward(self, ids):
        return self.head(self.embed(ids))


def with_gradient_times(factors, tensor):
    return tensor.detach() + factors * (tensor - tensor.detach())


@pytest.mark.parametrize("place", ["logits", "transposed logits", "gradient"])
def test_redact_shows_no_place_along_a_vocabulary(tmp_path, probe, place):
    ids, factors = torch.tensor([SECRETS * 2]), torch.ones(4000).index_fill(0, torch.tensor(SECRETS), 30)
    for name in ("golden", "target"):
        model = Scored()
        if name == "target" and place == "gradient":
            model.embed.forward = lambda ids, table=model.embed.weight: with_gradient_times(factors[:, None], table)[
                ids
            ]
        elif name == "target":
            change_output(model.head, lambda logits: logits * factors)
        if place == "transposed logits":
            change_output(model.head, lambda logits: logits.mT.contiguous())
        with record(model, tmp_path / name, backward=True):
            loss = model(ids).square().mean()
            if place == "gradient":
                loss.backward()

    def everything(*flags):
        ran = probe("compare", "target", "golden", "--html", "r.html", *flags)
        assert ran.status == 1
        words = ran.out + json.dumps(ran.json["first_divergence"]["looks_like"]) + ran.json["summary"]
        return words, "".join(parts_of(tmp_path / "r.html").values())

    (full, full_page), (redacted, page) = everything(), everything("--redact")
    assert any(str(token) in full for token in SECRETS) and "is_sketch" in full_page
    assert not any(str(token) in redacted for token in SECRETS) and "is_sketch" not in page
