"""What keeps a tap attached to a model, in any framework."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._messages import say
from .._native import Tap, WatchedClass, pattern_covers
from . import patches
from .adapter import Adapter
from .calls import Interceptor
from .chooser import Chooser
from .config import Config
from .steps import Steps
from .target import Target

Models = Mapping[str, Any]
"""Each model, by the prefix of its modules' paths."""


class ForwardPass(NamedTuple):
    """An outermost call of a model."""

    module: int
    rows: int | None = None
    """Of its batch, with the padding."""
    inputs: Sequence[Any] = ()
    """The tensors on a device that it is handed."""


class Weight(NamedTuple):
    module: str
    name: str
    is_buffer: bool
    tensor: Any


class Opening(NamedTuple):
    """What a runtime's hooks need to open a dump."""

    config: Config
    """Its `max_bytes` is this rank's share."""
    manifest: str
    peers: str
    steps: Steps
    target: Target | None


class Wiring(NamedTuple):
    """What the native tap is given, beside the options."""

    steps_by_itself: bool
    adapter: Adapter
    before_root: Callable[..., object]
    operator_mode: object | None
    chooser: Chooser | None


Watching = tuple[Any, "str | None", WatchedClass, tuple["int | None", bool]]
"""A module, its path unless the filter leaves it out, its class, and its place among the layers.

Plain tuples are several times quicker to make than named ones, and a model may have a hundred thousand modules.
"""


def is_selected(path: str, patterns: Sequence[str]) -> bool:
    """A pattern may leave out the start of the path, and selects all that lies inside what it matches."""
    return not patterns or any(pattern_covers(pattern, path) for pattern in patterns)


class Layers:
    """Numbers a model's layers, which are the outermost modules that have a number for a name."""

    def __init__(self, models: Models) -> None:
        self._prefixes = set(models)
        self._numbers: dict[str, int] = {}
        self._around: dict[str, int | None] = {}
        """The layer of each module that has been seen to hold others."""

    def place_of(self, path: str) -> tuple[int | None, bool]:
        """The layer that a module is or lies in, counted over all stacks of layers; and whether it is that layer."""
        around, _, name = path.rpartition(".")
        if around not in self._around:
            self._around[around] = self.place_of(around)[0] if around else None
        if (layer := self._around[around]) is not None:
            return layer, False
        if name.isdigit() and path not in self._prefixes:
            return self._numbers.setdefault(path, len(self._numbers)), True
        return None, False

    def is_inside_one(self, path: str) -> bool:
        layer, is_layer = self.place_of(path)
        return layer is not None and not is_layer


class Hooks:
    def __init__(
        self, opening: Opening, adapter: Adapter, interceptor: Interceptor | None, operator_mode: object | None
    ) -> None:
        self._config = config = opening.config
        self._adapter = adapter
        self._interceptor = interceptor
        keeps_all = config.keeps("forward", "input") and config.keeps("forward", "output")
        self._chooser = Chooser(config) if config.list or config.scope or config.tensor_list or not keeps_all else None
        steps = opening.steps
        wiring = Wiring(steps.each_pass_is_a_step, adapter, steps.before_root, operator_mode, self._chooser)
        self.tap = Tap(config, opening.manifest, opening.peers, wiring)
        adapter.on_failure = self.tap.fail
        self._step: int | None = None
        self._models: Models = {}
        """They are held weakly, so that a model which the program deletes is freed."""
        self._settings: dict[str, str] = {}
        if interceptor:
            interceptor.install()

    def follow(self, models: Models, *, are_weights_loaded: bool) -> None:
        if list(map(id, models.values())) != list(map(id, self._models.values())):
            self._models = weakref.WeakValueDictionary(models)
            self._attach()
            if are_weights_loaded:
                self._record_new_weights()

    def record_run(self, model: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        """For a runtime that calls no hook, and says only what it was given and what it returned."""

    def catch_up(self) -> None:
        """For a runtime whose calls are reported later than they are made: waits for those reports."""

    def prepare_step(self, step: int) -> None:
        """Before each stretch of recording."""
        if step != self._step:
            self._step = step
            self._begin_step(step)

    def listen(self, on: bool) -> None:
        if self._interceptor:
            self._interceptor.listen(self.tap, on)

    def finish_step(self, *, needs_a_pass: bool, has_tokens: bool) -> None:
        """After a step that was recorded. The arguments say what must have been seen in it."""

    def expect_compilation(self) -> None:
        """The program is going to compile a function that calls the model's modules."""

    def join_capture(self) -> Callable[[], None] | None:
        """For an outermost call inside another thread's capture. The result is to be called after it."""
        return None

    def meet_pass(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ForwardPass:
        """For each outermost call, also inside a capture."""
        return ForwardPass(id(module))

    def begin_pass(self, forward: ForwardPass, *, begins_step: bool) -> None:
        """For a pass that really runs. `begins_step` is only for programs that do not mark their steps."""

    def follow_method(self, module: Any) -> Callable[[], None] | None:
        """For an outermost call, which a method of the model may have made. The result is to be called after it."""
        return None

    def follow_state(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], None] | None:
        """For an outermost call, which uses weights and perhaps a cache. The result is to be called after it."""
        return None

    def use_idle_time(self) -> None:
        """The engine has no request to serve."""

    def save_tokens(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """For a model that the filter leaves out: without its tokens, no row could be paired with another run's."""

    def take_captured_steps(self) -> int:
        """How many steps, up to this one, only prepared a graph."""
        return 0

    def expect_close(self) -> None:
        self._note(patches.settings())
        self._adapter.expect_close()

    def device_bytes(self) -> int:
        return 0

    def discard_step(self, step: int) -> None:
        self._step = None
        self.tap.discard_step(step)

    def release(self) -> None:
        if self._chooser and not self._chooser.has_chosen and self._step is not None:
            say("no op matched the config's list and scope, so none was recorded")
        if self._interceptor:
            self._interceptor.uninstall()
        self.tap.watch([], [])
        self._adapter.close()

    def _attach(self) -> None:
        raise NotImplementedError

    def _record_new_weights(self) -> None:
        """For a runtime that can put this off until the weights are loaded. Others record them in `_attach`."""

    def _begin_step(self, step: int) -> None:
        self._note(patches.settings())
        if self._chooser:
            self._chooser.begin_step()

    def _note(self, current: Mapping[str, str]) -> None:
        for name, value in current.items():
            if self._settings.get(name) != value:
                self._settings[name] = value
                self.tap.setting(name, value)
