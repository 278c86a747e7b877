"""The `probe_golden` fixture: record a model in a test, and hold it against a stored run. See docs/ci.md."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

import precision_probe


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("probe")
    group.addoption("--probe-update", action="store_true", help="store each recording as its test's golden run")
    group.addoption("--probe-reports", default="probe-reports", metavar="DIR", help="where a failure's report goes")


@pytest.fixture
def probe_golden(request: pytest.FixtureRequest, tmp_path: Path) -> Callable[..., Any]:
    """`with probe_golden(model): ...` fails the test unless what runs inside matches the stored golden run."""
    test = re.sub(r"[^\w.=-]+", "_", request.node.nodeid.partition("::")[2].replace("::", ".")).strip("_")
    used: list[Path] = []

    @contextlib.contextmanager
    def against_golden(
        model: Any, golden: str | Path | None = None, *, compare: Mapping[str, Any] | None = None, **options: Any
    ) -> Iterator[precision_probe.Recording]:
        __tracebackhide__ = True
        name = f"{test}-{len(used) + 1}" if used else test
        stored = Path(golden) if golden else request.path.parent / "golden" / request.path.stem / name
        used.append(stored)
        is_updating = request.config.getoption("probe_update")
        if not (is_updating or stored.exists()):
            pytest.fail(f"there is no golden run in {stored}; `pytest --probe-update` records it", pytrace=False)
        if options.pop("follow", False) and not is_updating:
            options["follow"] = stored
        with precision_probe.record(model, tmp_path / f"probe-{name}", **{"on_full": "block", **options}) as recording:
            yield recording
        if is_updating:
            _store(recording.dump_path, stored)
        elif not (report := precision_probe.compare(recording.dump_path, stored, **(compare or {}))):
            page = Path(request.config.getoption("probe_reports"), f"{request.path.stem}.{name}.html")
            page.parent.mkdir(parents=True, exist_ok=True)
            precision_probe.compare(recording.dump_path, stored, **{**(compare or {}), "html": page})
            pytest.fail(f"{report}\n\nThe report is in {page}.", pytrace=False)

    return against_golden


def _store(recorded: Path, stored: Path) -> None:
    """The old golden run goes only when the new one is known to be sound."""
    if not (checkup := precision_probe.check(recorded)):
        pytest.fail(f"{stored} is not updated, because of this in the new run:\n{checkup}", pytrace=False)
    if stored.exists():
        if any(stored.iterdir()) and not (stored / "run.json").is_file():
            pytest.fail(f"{stored} is not updated: it holds something other than a dump of ours", pytrace=False)
        for rank in stored.glob("rank[0-9]*"):
            shutil.rmtree(rank)
    shutil.copytree(recorded, stored, dirs_exist_ok=True)
