"""Runs every check, and writes their lines as JSON: python -m precision_probe._doctor ANSWER SECONDS"""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .._native import VERSION
from . import Line
from .engines import ENGINES

_IS_ATTACHED = "import sys; sys.exit('precision_probe._engines' not in sys.modules)"


def _python() -> Line:
    libc = " ".join(platform.libc_ver())
    return Line("Python", "ok", f"{platform.python_version()} with precision-probe {VERSION}, on {libc}")


def _start_up_hook(folder: Path) -> Line:
    environment = {**os.environ, "PROBE_DUMP_PATH": str(folder / "unused")}
    if subprocess.run([sys.executable, "-c", _IS_ATTACHED], env=environment, capture_output=True).returncode == 0:
        return Line("probe run", "ok", "attaches when Python starts")
    advice = "install the package with pip, and not through PYTHONPATH or --target"
    return Line("probe run", "failed", f"does not attach, since Python did not read its .pth file; {advice}")


def _in_a_process(subject: str, check: str, folder: Path, seconds: float) -> Iterator[Line]:
    """A check writes each line as soon as it has it, so the lines before a crash are kept."""
    answer, log = folder / f"{subject}.jsonl", folder / f"{subject}.log"
    answer.touch()
    words = [sys.executable, "-m", f"{__package__}.{check}", str(answer), subject]
    failure = None
    with log.open("w") as output:
        try:
            done = subprocess.run(words, stdout=output, stderr=output, timeout=seconds)
            if done.returncode < 0:
                failure = f"the check was killed by {signal.Signals(-done.returncode).name}"
            elif done.returncode > 0:
                failure = f"the check failed: {_last_error(log)}"
        except subprocess.TimeoutExpired:
            failure = f"the check had not ended after {seconds:g} s"
    yield from (Line(*json.loads(line)) for line in answer.read_text().splitlines())
    if failure:
        yield Line(subject, "failed", failure)
    # The recorder never raises, so its reason is only in what it has printed.
    if stopped := re.search("^probe: (recording stopped.*)", log.read_text(errors="replace"), re.MULTILINE):
        yield Line("recorder", "failed", stopped[1])


def _last_error(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return next((line for line in reversed(lines) if "Error" in line), "it gave no reason").strip()


def _lines(folder: Path, seconds: float) -> Iterator[Line]:
    yield _python()
    yield _start_up_hook(folder)
    found = [name for name, engine in ENGINES.items() if importlib.util.find_spec(engine.package)]
    for name in found:
        yield from _in_a_process(name, "engines", folder, seconds)
    if absent := [name for name in ENGINES if name not in found]:
        yield Line("not found", "absent", ", ".join(absent))
    if importlib.util.find_spec("torch"):
        yield from _in_a_process("trial", "devices", folder, seconds)
    else:
        yield Line("torch", "absent", "not found, so no model was recorded")


if __name__ == "__main__":
    answer_path = Path(sys.argv[1])
    answer_path.write_text(json.dumps([line._asdict() for line in _lines(answer_path.parent, float(sys.argv[2]))]))
