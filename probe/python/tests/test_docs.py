"""Runs the commands and the Python of the README and the manual, and holds them to the output that they show."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import IDS, Stack, run, tiny_llama

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRANSLATED = ROOT / "docs" / "walkthrough.zh.md"
RUN_ELSEWHERE = ("pip install", "cargo install", "./test.sh", "fixtures/", "ray start")
"""By the tests of installs, of Ray and of vLLM, or as benchmarks."""
PROGRAM = f"""#!{sys.executable}
import sys
sys.path.append({str(Path(__file__).parent)!r})
from toys import IDS, Stack
model = Stack()
model(IDS), model(IDS + 1)
"""


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    """Each with the lines of output that the page shows for it."""
    lines = [(line, []) for text in blocks(page, "sh") for line in text.splitlines()]
    for text in blocks(page, "console"):
        lines += [(line, shown) for line, *shown in (part.splitlines() for part in f"\n{text}".split("\n$ ")[1:])]
    return [(line, shown) for line, shown in lines if not line.startswith(RUN_ELSEWHERE) and "--ray" not in line]


@pytest.fixture
def desk(tmp_path):
    """What the pages take for granted: dumps, a script, and a stand-in for the engine's command."""
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    (tmp_path / "config.json").write_text("{}")
    for program in ("generate.py", "vllm"):
        (tmp_path / program).write_text(PROGRAM)
        (tmp_path / program).chmod(0o755)
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page != TRANSLATED], ids=lambda page: page.name
)
def test_the_commands_of_a_page(desk, page):
    if page.name not in ("incidents.md", "pictures.md", "walkthrough.md"):
        for name in ("npu", "gpu", "npu_dump", "gpu_dump"):
            run(Stack(), desk / name)
    environment = os.environ | {"PATH": f"{desk}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line, shown in commands(page):
        # A second run into one folder would go beside it.
        if line.startswith("probe run --dump-path npu "):
            shutil.rmtree(desk / "npu", ignore_errors=True)
        line = "exec " + line.replace("cargo run --release --", "probe")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(["bash", "-c", line], cwd=desk, env=environment, **pipes) as process:
            if "probe view" in line:
                assert any("http://" in said for said in process.stdout), line
                process.send_signal(signal.SIGTERM)
                continue
            said = process.stdout.read()
        # The stand-in for a server has ended by the time it is given a command.
        statuses = (3,) if "probe control" in line else (0, 1) if shown else (0,)
        assert process.returncode in statuses, f"{line}\n{said}"
        # A page may leave out a table's last columns, and anything in the place of an ellipsis.
        patterns = [".*".join(map(re.escape, " ".join(each.split()).split("…"))) for each in shown]
        assert all(re.search(pattern, " ".join(said.split())) for pattern in patterns), f"{line}\n{said}"


def test_the_translated_walkthrough_has_the_same_commands_and_output():
    assert commands(TRANSLATED) == commands(ROOT / "docs" / "walkthrough.md") != []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_of_a_page(desk, page, monkeypatch, request):
    import precision_probe

    monkeypatch.chdir(desk)
    if page.name == "commands.md":
        run(tiny_llama(layers=8), "gpu", *[IDS] * 3)
        run(tiny_llama(layers=8), "gpu2", *[IDS] * 3)
        run(tiny_llama(torch.bfloat16, layers=8), "npu", *[IDS] * 3)
    for text in blocks(page, "python"):
        given = {"model": tiny_llama(), "inputs": {"input_ids": IDS}, "token_ids": IDS}
        exec(text, scope := {"precision_probe": precision_probe, **given})
        for test in (function for name, function in list(scope.items()) if name.startswith("test_")):
            monkeypatch.setattr(request.config.option, "probe_update", True)
            test(functools.partial(request.getfixturevalue("probe_golden"), golden="npu"))
        assert precision_probe.open_dump("npu").steps
        shutil.rmtree("npu")


def test_every_flag_that_the_pages_give_a_command_is_one_of_its_own(probe):
    mentions = [found for page in PAGES for found in re.findall(r"`probe (\w+) ([^`]*--[^`]*)`", page.read_text())]
    assert len(mentions) > 5
    for command, words in mentions:
        own = probe(command, "--help").out
        assert all(flag in own for flag in re.findall(r"--[a-z-]+", words.split(" -- ")[0])), (command, words)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], anchor
