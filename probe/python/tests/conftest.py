import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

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
