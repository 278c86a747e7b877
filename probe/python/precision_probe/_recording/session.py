"""One recording of one process: what the debugger class, the context manager and the engines' hooks all drive.

A session opens the dump, keeps the recorder's failures from the program, and closes the dump. `Steps` counts its steps.
"""

from __future__ import annotations

import atexit
import dataclasses
import enum
import json
import multiprocessing.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._messages import say
from .._native import DumpError, Feed, OpenDump, Tap, check_free
from . import manifest, process, runtimes
from .config import Config, ConfigError, selects
from .shield import Shield
from .steps import Driver, Rows, Steps
from .target import Target

if TYPE_CHECKING:
    from .._torch.replaced import Observer
    from .hooks import Hooks, Models

_PATIENCE_SECONDS = 120.0
"""How long `close` waits for a writer that gets nowhere."""

_open_sessions: list[Session] = []


class _State(enum.Enum):
    UNOPENED = enum.auto()
    """The dump is opened at first use, when the process knows its rank. A forked child is in this state again."""
    OPEN = enum.auto()
    CLOSED = enum.auto()
    """The program has closed the dump, and is warned if it starts recording again."""
    INERT = enum.auto()
    """Nothing more is recorded or said: the rank is left out, the dump could not be opened, or the warning is given."""


class Session:
    def __init__(
        self,
        config: Config,
        driver: Driver = Driver.PROGRAM,
        *,
        target: OpenDump | Feed | None = None,
        observers: Sequence[Observer] = (),
        keeps_ledger: bool = False,
    ) -> None:
        """`target` is replayed in the place of the dump that the config names. `observers` watch that replay.

        `keeps_ledger` says that the driver makes the watch's notes. Otherwise the watch needs the model's calls.
        """
        if config.only_watches and not keeps_ledger:
            config = dataclasses.replace(config, level="L0", layers_only=True)
        self.config = config
        self.rank: tuple[int, int] | None = None
        """With the world size, where the caller knows better than torch.distributed."""
        self.tap: Tap | None = None
        self._state = _State.UNOPENED
        self._hooks: Hooks | None = None
        self._root: Path | None = None
        self._has_model = False
        target = target or (OpenDump(config.replay) if config.replay else None)
        self._target = Target(config.replay, target, observers) if target else None
        self.steps = Steps(config, driver)
        if config.golden:
            try:
                OpenDump(config.golden)
            except DumpError as error:
                raise ConfigError(f"golden: {error}") from None
        # `probe run` has set the folder aside already.
        if "PROBE_LAUNCH" not in os.environ and "PROBE_RUN_ID" not in os.environ:
            try:
                check_free(config.dump_path, config.if_exists)
            except DumpError as error:
                raise ConfigError(str(error)) from None

    @property
    def root(self) -> Path:
        return (self.tap and self.tap.root) or self._root or self.config.dump_path

    @property
    def recording(self) -> bool:
        return bool(self.tap and self.tap.recording)

    @property
    def awaits_a_model(self) -> bool:
        return self._state is _State.UNOPENED

    def attach(self, models: Models, *, are_weights_loaded: bool = True) -> None:
        """Raises for a replay of another model; any other failure only stops the recording.

        Weights that are not loaded yet are summarised in the first step.
        """
        if self._target and models and not self._target.replay:
            self._target.meet(models, self._rank_and_world_size()[0])
        self._has_model |= bool(models)
        with self.shielded():
            if self._state is _State.UNOPENED:
                self._open(models)
            if self._hooks and models and self.config.level != "debug":
                self._hooks.follow(models, are_weights_loaded=are_weights_loaded)

    def start(self, models: Models, requests: Sequence[str] = (), tokens: int | None = None) -> None:
        """`tokens` are the rows that the requests fill. Any further rows of the batch are padding."""
        if not (models or self._has_model) and self._needs_a_model():
            raise TypeError(f"at level {self.config.level}, start() needs the model, as in start(model)")
        if self._state is _State.CLOSED:
            self._state = _State.INERT
            say("start() after close() records nothing; make a new debugger")
        self.attach(models)
        with self.shielded():
            self.steps.start(requests, tokens)

    def stop(self) -> None:
        with self.shielded():
            self._catch_up()
            self.steps.stop()

    def next_step(self, *, keep: bool = True) -> None:
        """Without `keep`, what this step holds is taken back, and its number is used again."""
        with self.shielded():
            self._catch_up()
            self.steps.finish(keep=keep, is_marked=True)
            self.steps.update()

    def rows(self, rows: Sequence[Rows]) -> None:
        with self.shielded():
            self.steps.note_rows(rows)

    def note_idle(self) -> None:
        """For an engine that has served every request, and may now be killed without being asked to close."""
        with self.shielded():
            self.steps.note_idle()
            if self._hooks and self.steps.may_be_wanted_next():
                self._hooks.use_idle_time()

    def save(self, value: Any, name: str) -> None:
        with self.shielded():
            self._catch_up()
            if self._state is _State.UNOPENED and self.steps.is_wanted():
                self._open({})
        self.steps.save(value, name)

    def flush(self) -> None:
        if self.tap:
            self.tap.flush()

    def expect_compilation(self) -> None:
        with self.shielded():
            if self._hooks:
                self._hooks.expect_compilation()

    def record_run(self, model: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        with self.shielded():
            if self._hooks and self.recording:
                self._hooks.record_run(model, inputs, outputs)

    def device_bytes(self) -> int:
        """The memory that the recording has taken on devices."""
        return self._hooks.device_bytes() if self._hooks else 0

    def close(self) -> None:
        if self._hooks:
            self._hooks.expect_close()
        self.stop()
        with self.shielded():
            self.steps.finish()
            if self._target and self._target.replay and self.tap:
                self.flush()
                self._target.replay.finish(self.root)
        hooks, self._root = self._hooks, self.root
        self._let_go(_State.CLOSED)
        if hooks:
            self.steps.stop_taking_commands()
            if (golden := self.steps.golden) and not golden.was_asked:
                say(f"{golden.path} was not followed: only Transformers' `generate`, vLLM and diffusers can follow")
            try:
                if not hooks.tap.close(_PATIENCE_SECONDS):
                    say(f"{self.root} has taken no data for {_PATIENCE_SECONDS:.0f} s, so the dump lacks its tail")
            finally:
                hooks.release()

    def shielded(self) -> Shield:
        """A failure inside stops the recording, and goes no further."""
        return Shield(self._fail)

    def _catch_up(self) -> None:
        if self._hooks:
            self._hooks.catch_up()

    def _fail(self, reason: str) -> None:
        if self.tap:
            self.tap.fail(reason)
        elif self._state is _State.UNOPENED:
            say(f"recording stopped, and the model runs on: {reason}")
            self._state = _State.INERT

    def _needs_a_model(self) -> bool:
        """Operators can be recorded without one, unless its modules choose them or its passes are the steps."""
        if self.config.level == "L1":
            return bool(self.config.modules) or self.steps.each_pass_is_a_step
        return self.config.level != "debug"

    def _rank_and_world_size(self) -> tuple[int, int]:
        return self.rank or process.rank_and_world_size()

    def _open(self, models: Models) -> None:
        from .hooks import Opening

        config = self.config
        rank, world_size = self._rank_and_world_size()
        if not selects(config.rank, rank):
            if world_size == 1:
                say("the rank filter leaves out rank 0, the only one, so nothing is recorded")
            self._state = _State.INERT
            return
        share = config.max_bytes and config.max_bytes // max(world_size, 1)
        opening = Opening(
            dataclasses.replace(config, max_bytes=share),
            manifest=json.dumps(manifest.describe(config, self.steps, self._target, rank, world_size)),
            peers=json.dumps(process.peers(world_size)),
            steps=self.steps,
            target=self._target,
        )
        self._hooks = runtimes.of_models(models).open_hooks(opening)
        self.tap, self._state = self._hooks.tap, _State.OPEN
        self.steps.connect(self._hooks)
        _open_sessions.append(self)
        # The workers of multiprocessing end without running `atexit`.
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)

    def _let_go(self, state: _State) -> None:
        self.steps.disconnect()
        self.tap, self._hooks, self._state = None, None, state
        if self in _open_sessions:
            _open_sessions.remove(self)


@atexit.register
def _close_all() -> None:
    for session in list(_open_sessions):
        session.close()


def _leave_recordings_to_the_parent() -> None:
    """The writer thread did not come along. A child that starts recording opens a dump of its own."""
    for session in list(_open_sessions):
        session._let_go(_State.UNOPENED)


os.register_at_fork(after_in_child=_leave_recordings_to_the_parent)
