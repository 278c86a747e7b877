import json
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@dataclass
class Ran:
    status: int
    out: str
    err: str
    json: dict | None


@pytest.fixture
def probe(tmp_path):
    """Runs the real command, and reads its JSON where it has one."""

    def run(command, *arguments):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        extra = ["--json", report] if command in ("compare", "replay", "check", "trace", "preflight") else []
        words = [sys.executable, "-m", "precision_probe", command, *map(str, [*arguments, *extra])]
        done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert "panicked" not in done.stderr
        return Ran(
            done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else None
        )

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a file or a URL. The test fails on a console error, a dialog, or a request to anywhere else."""
    context, troubles = browser.new_context(viewport={"width": 1400, "height": 900}), []

    def open_page(where, fragment=""):
        url, page = where if where.startswith("http") else (tmp_path / where).as_uri(), context.new_page()
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("request", lambda request: request.url.startswith(url) or troubles.append(request.url))
        page.goto(url + fragment)
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    context.close()
    assert troubles == []
