"""One recording of one process: what the debugger class and the context manager both drive."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _process
from ._config import Config, selects
from ._native import VERSION, Tap

if TYPE_CHECKING:
    from ._torch.hooks import Hooks

_PATIENCE_SECONDS = 120.0
"""How long `close` waits for a writer that gets nowhere."""

_open_sessions: list[Session] = []


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"probe: {message}", file=sys.stderr, flush=True)


class Session:
    def __init__(self, config: Config, *, steps_by_itself: bool = False) -> None:
        self.config = config
        self.step = 0
        self._steps_by_itself = steps_by_itself
        self._outermost: set[int] = set()
        self._stepping = threading.Lock()
        self._started = False
        self._ended = self._closed = False
        self._has_model = False
        self._root: Path | None = None
        self._tap: Tap | None = None
        self._hooks: Hooks | None = None

    @property
    def root(self) -> Path:
        return (self._tap and self._tap.root) or self._root or self.config.dump_path

    def start(self, model: Any, requests: Mapping[Any, int] | None = None) -> None:
        """Raises for a model that is none; any later failure only stops the recording."""
        from ._torch.tree import as_models

        models, level = as_models(model), self.config.level
        needs_model = level in ("L0", "mix") or (level == "L1" and bool(self.config.modules or self._steps_by_itself))
        if models:
            self._has_model = True
        elif needs_model and not self._has_model:
            raise TypeError(f"at level {level}, start() needs the model, as in start(model)")
        if self._closed:
            self._closed = False
            say("start() after close() records nothing; make a new debugger")
        with self._shielded():
            if hooks := self._open():
                if models and level != "debug":
                    hooks.follow(models)
                self._started = True
                self._update()
                if requests and self._tap and selects(self.config.step, self.step):
                    self._tap.requests([(str(name), int(rows)) for name, rows in requests.items()])

    def flush(self) -> None:
        if self._tap:
            self._tap.flush()

    def stop(self) -> None:
        self._started = False
        with self._shielded():
            self._update()

    def next_step(self) -> None:
        self.step += 1
        with self._shielded():
            self._update()

    def save(self, value: Any, name: str) -> None:
        with self._shielded():
            if selects(self.config.step, self.step) and self._open() and self._tap:
                self._tap.save(name, value)

    def close(self) -> None:
        self.stop()
        tap, hooks, self._root = self._tap, self._hooks, self.root
        self._forget()
        self._ended = self._closed = True
        if tap and hooks:
            try:
                if not tap.close(_PATIENCE_SECONDS):
                    say(f"{self.root} has taken no data for {_PATIENCE_SECONDS:.0f} s, so the dump lacks its tail")
            finally:
                hooks.release()

    def _open(self) -> Hooks | None:
        """Opens the dump at first use, when the process knows its rank."""
        if self._hooks or self._ended:
            return self._hooks
        from ._torch.hooks import Hooks

        config = self.config
        rank, world_size = _process.rank_and_world_size()
        if not selects(config.rank, rank):
            if world_size == 1:
                say("the rank filter leaves out rank 0, the only one, so nothing is recorded")
            self._ended = True
            return None
        manifest = {
            "rank": rank,
            "world_size": world_size,
            "task": config.task,
            "level": config.level,
            "steps": config.step,
            "ranks": config.rank,
            "modules": config.modules,
            "keep_last": config.keep_last,
            "command": _process.command_line(sys.argv),
            "settings": {"probe": VERSION, "python": sys.version.split()[0]},
        }
        before_root = self._begin_step if self._steps_by_itself else None
        self._hooks = Hooks(config, json.dumps(manifest), json.dumps(_process.peers(world_size)), before_root)
        self._tap = self._hooks.tap
        self._tap.set_step(self.step, False)
        _open_sessions.append(self)
        return self._hooks

    def _begin_step(self, module: int) -> None:
        """A step ends when an outermost module is called again.

        So `save` after a forward pass belongs to that pass, and so does an encoder that `generate` calls by itself.
        """
        with self._stepping:
            if module in self._outermost:
                self._outermost.clear()
                self.step += 1
            self._outermost.add(module)
            self._update()

    def _update(self) -> None:
        if not (self._tap and self._hooks):
            return
        listening = self._started and self._tap.live
        recording = listening and selects(self.config.step, self.step)
        if recording:
            self._hooks.prepare_step(self.step)
        self._tap.set_step(self.step, recording)
        self._hooks.listen(listening if self._steps_by_itself else recording)

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            if self._tap:
                self._tap.fail(reason)
            else:
                say(f"recording stopped, and the model runs on: {reason}")
                self._ended = True

    def _forget(self) -> None:
        if self._hooks:
            self._hooks.listen(False)
        self._tap = self._hooks = None
        if self in _open_sessions:
            _open_sessions.remove(self)


@atexit.register
def _close_all() -> None:
    for session in list(_open_sessions):
        session.close()


def _leave_recordings_to_the_parent() -> None:
    """The writer thread did not come along. A child that starts recording opens a dump of its own."""
    for session in list(_open_sessions):
        session._started = False
        session._forget()


os.register_at_fork(after_in_child=_leave_recordings_to_the_parent)
