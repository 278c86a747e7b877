"""Where a recording's steps begin and end, and which of them are recorded."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._messages import say
from .config import Config, selects
from .follow import Golden
from .shield import Shield
from .switch import Switch

if TYPE_CHECKING:
    from .hooks import ForwardPass, Hooks


class Driver(enum.Enum):
    """What drives a recording."""

    PROGRAM = enum.auto()
    """The program marks its own steps, as with `PrecisionDebugger`."""
    ENGINE = enum.auto()
    """Our hooks in an engine mark the steps, and save the engine's results."""
    WITH_BLOCK = enum.auto()
    """`record`: each forward pass of the given model is a step."""
    SCRIPT = enum.auto()
    """`probe run` on a plain script: each forward pass of any model is a step."""


class Rows(NamedTuple):
    """Consecutive token rows of a step that belong to one request, or are padding."""

    request: str | None
    rows: int
    first_position: int | None = None
    tokens: Sequence[int] = ()
    earlier_tokens: Sequence[int] = ()


def _both(first: Callable[[], None], second: Callable[[], None]) -> Callable[[], None]:
    def call() -> None:
        first()
        second()

    return call


class _StepState(enum.Enum):
    NOT_RECORDED = enum.auto()
    RECORDED = enum.auto()
    HAS_SAVED_VALUES = enum.auto()
    """It is recorded, and a value was saved between `start` and `stop`. That shows that the step has work."""


class Steps:
    """The driver starts, stops and finishes steps through its session, and the hooks report each forward pass."""

    def __init__(self, config: Config, driver: Driver) -> None:
        self.driver = driver
        self.each_pass_is_a_step = driver in (Driver.WITH_BLOCK, Driver.SCRIPT)
        self.golden = Golden(config.follow) if config.follow else None
        self.number = 0
        self.is_started = False
        self.passes: tuple[int, int] | None = None
        """The first and the last forward pass of each step that is to be recorded."""
        self.before_pass: Callable[[], None] | None = None
        self._config = config
        self._saves_methods = driver is not Driver.ENGINE and not (config.replay or config.modules)
        """Whether to save the result of a method that is called in the place of the model."""
        self._hooks: Hooks | None = None
        self._switch = Switch(config)
        self._state = _StepState.NOT_RECORDED
        self._requests: Sequence[str] = ()
        self._tokens: int | None = None
        self._pass = 0
        self._outermost: set[int] = set()
        """The addresses of the modules that have been called from outside any other in this pass."""
        self._pass_lock = threading.Lock()
        self._last_recorded: int | None = None
        self._whole_up_to: int | None = None
        """The step that the dump names as its last, for as long as the engine is idle."""

    def connect(self, hooks: Hooks) -> None:
        """For a dump that has just been opened."""
        self._hooks = hooks
        hooks.tap.set_step(self.number, False)
        self._switch.watch(hooks.tap.root or self._config.dump_path)

    def disconnect(self) -> None:
        if self._hooks:
            self._hooks.listen(False)
        self._hooks, self.is_started = None, False

    def stop_taking_commands(self) -> None:
        self._switch.stop()

    def shielded(self) -> Shield:
        """For the hooks, which run only once the dump is open. A failure inside stops the recording."""
        return Shield(self._fail)

    def start(self, requests: Sequence[str], tokens: int | None) -> None:
        self.is_started, self._requests, self._tokens = True, requests, tokens
        self.update()

    def stop(self) -> None:
        self.is_started = False
        self.ship()
        self.update()

    def finish(self, *, keep: bool = True, is_marked: bool = False) -> None:
        """Ends the current step. `is_marked` means that the driver itself has called it a step."""
        self.ship()
        has_tokens, self._tokens = bool(self._tokens), None
        if self._hooks and (captured := self._hooks.take_captured_steps()):
            self._discard(captured)
        elif not keep:
            self._discard(1)
        else:
            if self._hooks and self._state is not _StepState.NOT_RECORDED:
                # At other levels a step may hold only operators, or only saved values.
                has_work = self._config.level == "L0" and (is_marked or self._state is _StepState.HAS_SAVED_VALUES)
                self._hooks.finish_step(needs_a_pass=has_work, has_tokens=has_tokens)
                self._last_recorded = self.number
            self._begin(self.number + 1)

    def take_back(self, steps: int) -> None:
        """For the latest steps, which have turned out to be a graph's warm-up."""
        self._discard(steps)
        self.update()

    def note_rows(self, rows: Sequence[Rows]) -> None:
        if self._hooks and self._state is not _StepState.NOT_RECORDED:
            self._hooks.tap.rows(self.number, rows)

    def note_idle(self) -> None:
        if self._hooks and self._last_recorded is not None and self._whole_up_to is None:
            self._hooks.tap.idle_after(self._last_recorded)
            self._whole_up_to = self._last_recorded

    def save(self, value: Any, name: str) -> None:
        self.save_all({name: value})

    def save_all(self, values: Mapping[str, Any]) -> None:
        with self.shielded():
            if not (self._hooks and (self._hooks.tap.capturing or self.is_wanted())):
                return
            for name, value in values.items():
                self._hooks.tap.save(self.number, name, value)
            if self.is_started and self._state is _StepState.RECORDED:
                self._state = _StepState.HAS_SAVED_VALUES
            # No `stop` will come that would send these values to the host.
            if self.each_pass_is_a_step or not self.is_started:
                self.ship()

    def ship(self) -> None:
        """Sends what is on the devices on its way to the host."""
        if self._hooks:
            self._hooks.tap.ship()

    def before_root(
        self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> Callable[[], None] | None:
        """The native hook calls this before each outermost call of a watched module, and its result after that."""
        if not (hooks := self._hooks):
            return None
        tap = hooks.tap
        leave_capture = hooks.join_capture()
        forward = hooks.meet_pass(module, args, kwargs or {})
        if not tap.capturing:
            self.begin_pass(forward)
        if self._config.modules and tap.recording:
            hooks.save_tokens(module, args, kwargs or {})
        if not tap.recording or tap.capturing:
            return leave_capture
        after_pass = hooks.follow_state(module, args, kwargs or {})
        after_method = hooks.follow_method(module) if self._saves_methods else None
        return _both(after_pass, after_method) if after_pass and after_method else after_pass or after_method

    def begin_pass(self, forward: ForwardPass) -> None:
        """A forward pass ends when an outermost module is called again, or replayed in a graph.

        So `save` after a forward pass belongs to that pass, and so does an encoder that `generate` calls by itself.
        """
        begins_step = False
        if self.each_pass_is_a_step or self.passes:
            with self._pass_lock:
                if forward.module in self._outermost:
                    self._outermost.clear()
                    self._pass += 1
                    if self.each_pass_is_a_step:
                        self.finish()
                begins_step = self.each_pass_is_a_step and not self._outermost
                self._outermost.add(forward.module)
                self.update()
        if hooks := self._hooks:
            hooks.begin_pass(forward, begins_step=begins_step)
            if hooks.tap.recording and self._tokens and forward.rows:
                hooks.tap.batch(self.number, forward.rows, self._tokens, len(self._requests))
        if self.before_pass:
            self.before_pass()

    def end_pass(self) -> None:
        """For code that belongs to the next forward pass, although it runs before that."""
        with self._pass_lock:
            if self.each_pass_is_a_step and self._outermost:
                self.finish()
                self.update()

    def forget_calls_of(self, modules: Iterable[Any]) -> None:
        """For a new model, whose modules may have the addresses of a deleted one's."""
        self._outermost.difference_update(map(id, modules))

    def is_wanted(self) -> bool:
        """Whether the switch and the step filter let the current step through."""
        return self._switch.allows(self.number, self._requests) and selects(self._config.step, self.number)

    def may_be_wanted_next(self) -> bool:
        """A guess that leaves the switch alone: whether recording goes on."""
        is_selected = selects(self._config.step, self.number) or selects(self._config.step, self.number + 1)
        return is_selected and (self._state is not _StepState.NOT_RECORDED or self._last_recorded == self.number - 1)

    def update(self) -> None:
        """Turns the hooks on or off, as the step, the switch and a capture ask."""
        if not (hooks := self._hooks):
            return
        tap = hooks.tap
        listening = self.is_started and tap.live
        wanted = listening and self.is_wanted()
        recording = wanted and (not self.passes or self.passes[0] <= self._pass <= self.passes[1])
        if recording:
            if self._state is _StepState.NOT_RECORDED:
                self._state = _StepState.RECORDED
            hooks.prepare_step(self.number)
        tap.set_step(self.number, recording)
        if recording and self._whole_up_to is not None:
            self._whole_up_to = None
            tap.announce_step()
        # Where passes are counted as steps, the hooks must also see those that are not recorded.
        hooks.listen(tap.capturing or (listening if self.each_pass_is_a_step else wanted))

    def _fail(self, reason: str) -> None:
        if self._hooks:
            self._hooks.tap.fail(reason)

    def _discard(self, steps: int) -> None:
        """Discards this many steps, up to the current one, and uses their numbers again."""
        first = self.number + 1 - steps
        if self._hooks and (self._state is not _StepState.NOT_RECORDED or steps > 1):
            for step in range(first, self.number + 1):
                self._hooks.discard_step(step)
        if self.each_pass_is_a_step:
            passes = "pass" if steps == 1 else f"{steps} passes"
            say(f"the model's last {passes} only prepared a graph, so step {first} comes next")
        self._begin(first)

    def _begin(self, number: int) -> None:
        self.number, self._state, self._pass = number, _StepState.NOT_RECORDED, 0
        self._outermost.clear()
