"""Turns recording on and off while a program runs, on all ranks at the same step.

A command comes from `probe control`, or from `dump_enable` in the config file. The first rank to see it chooses a step
that no rank can have reached by the time all have read that choice, and leaves it in the dump's folder. A program that
slows down or falls idle would spend that notice on later requests, so the choice is repeated until it is the next step.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .._messages import say
from .config import Config, ConfigError, read_file

_POLL_SECONDS = 0.1
_CHOICE_POLL_SECONDS = 0.01
_NOTICE_SECONDS = 0.5
_SHORTEST_STEP_SECONDS = 0.001


class _Command(NamedTuple):
    on: bool
    steps: int | None = None
    request: str | None = None


class _Choice(NamedTuple):
    step: int
    is_final: bool


class Switch:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._command = _Command(config.dump_enable, None, config.request)
        self._pending: deque[tuple[int, _Command]] = deque()
        self._recorded_steps = 0
        self._step = -1
        self._allowed: int | None = None
        self._step_times: deque[float] = deque(maxlen=4096)
        self._stopped = threading.Event()
        # The file has just been read. It may change again before the thread that watches it has started.
        self._read_version = _version(config.switch_file) if config.switch_file else None

    def allows(self, step: int, requests: Collection[str]) -> bool:
        """It is asked in every step, and touches no file."""
        if step != self._step:
            while self._pending and self._pending[0][0] <= step:
                agreed, self._command = self._pending.popleft()
                # Steps that a late rank has missed count, so that it still ends with the others.
                self._recorded_steps = max(0, self._step + 1 - agreed)
                if self._recorded_steps:
                    say(f"a command for step {agreed} reached this rank only at step {step}")
            self._step = step
            self._step_times.append(time.monotonic())
        on, steps, request = self._command
        is_wanted = on and (request is None or any(request in name for name in requests))
        if self._allowed != step and is_wanted and (steps is None or self._recorded_steps < steps):
            self._allowed = step
            self._recorded_steps += 1
        return self._allowed == step

    def watch(self, root: Path) -> None:
        threading.Thread(target=self._run, args=(root,), name="probe-switch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, root: Path) -> None:
        control, config = root / "control.json", self._config.switch_file
        seen = {control: None, **({config: self._read_version} if config else {})}
        while not self._stopped.wait(_POLL_SECONDS):
            for path, known in seen.items():
                if (version := _version(path)) in (None, known):
                    continue
                seen[path] = version
                try:
                    name, command = _read_control(path) if path == control else (version, self._read_config(path))
                    self._schedule(command, root, f"control-{name}")
                except (ConfigError, OSError, ValueError, KeyError, TypeError) as error:
                    say(f"recording stays as it was: {error}")

    def _read_config(self, path: Path) -> _Command:
        if not isinstance(on := read_file(path).get("dump_enable", True), bool):
            raise ConfigError(f"{path}: dump_enable cannot be {on!r}: give true or false")
        return _Command(on, None, self._config.request)

    def _schedule(self, command: _Command, root: Path, name: str) -> None:
        step, is_final = self._agree_on_a_step(root / f"{name}.choice0", sys.maxsize)
        self._pending.append((step, command))
        numbers = itertools.count(1)
        while not is_final:
            path, former = root / f"{name}.choice{next(numbers)}", step
            deadline = time.monotonic() + _NOTICE_SECONDS
            while self._step + 1 < step and time.monotonic() < deadline and not path.exists():
                if self._stopped.wait(_CHOICE_POLL_SECONDS):
                    return
            step, is_final = self._agree_on_a_step(path, former)
            if step < former:
                # In this order, because `allows` reads the queue meanwhile. It may have taken the former one already.
                self._pending.append((step, command))
                with contextlib.suppress(ValueError):
                    self._pending.remove((former, command))
        _write_unless_written(root / f"{name}.step", str(step))

    def _agree_on_a_step(self, path: Path, latest: int) -> _Choice:
        coming = self._step + 1
        step = min(latest, coming + _steps_of_notice(list(self._step_times), time.monotonic()))
        _write_unless_written(path, json.dumps(_Choice(step, step <= coming)))
        return _Choice(*json.loads(path.read_text()))


def _write_unless_written(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.{os.uname().nodename}-{os.getpid()}")
    draft.write_text(text)
    # A link is made whole or not at all, and only by the first to try.
    with contextlib.suppress(FileExistsError):
        os.link(draft, path)
    draft.unlink()


def _steps_of_notice(step_times: list[float], now: float) -> int:
    """A program that has only just got going has more steps ahead than behind, so its pace counts too."""
    lately = [began for began in step_times if now - began < _NOTICE_SECONDS]
    if len(lately) < 2 or now - lately[-1] > _POLL_SECONDS:
        return len(lately)
    pace = statistics.median_low(later - earlier for earlier, later in zip(lately, lately[1:]))
    return max(len(lately), int(_NOTICE_SECONDS / max(pace, _SHORTEST_STEP_SECONDS)))


def _version(path: Path) -> str | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return f"{status.st_mtime_ns}-{status.st_size}"


def _read_control(path: Path) -> tuple[str, _Command]:
    command = json.loads(path.read_text())
    return str(int(command["id"])), _Command(command["on"], command["steps"], command["request"])
