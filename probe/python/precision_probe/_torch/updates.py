"""Reads a model's weights again when they have changed: after an optimiser's step, a load or a sync."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._native import Tap
from .._recording import patches
from .._recording.steps import Steps
from .tree import NamedWeight, uncompiled
from .version import is_compiling
from .weights import record_weights

_MOST_CHECKED = 4096
"""Before each request, the version counters of up to this many modules are looked at. A larger model needs a hook."""

recorders: list[UpdateRecorder] = []


def _marks(module: nn.Module | None) -> list[tuple[int, int]]:
    """Any write shows in these, but for one through `.data` or in inference mode."""
    weights = () if module is None else module._parameters.values()
    return [(id(it), 0 if it.is_inference() else it._version) for it in weights if it is not None]


class UpdateRecorder:
    def __init__(self, tap: Tap, steps: Steps, is_capturing: Callable[[], bool]) -> None:
        self._tap = tap
        self._steps = steps
        self._is_capturing = is_capturing
        self._holders: dict[str, weakref.ref[nn.Module]] = {}
        self._marks: dict[str, list[tuple[int, int]]] = {}
        self._unread: set[str] = set()
        """The modules whose weights may have changed since they were read."""
        self._called: list[weakref.ref[nn.Module]] = []
        self._called_in: int | None = None
        self.has_recorded = False

    def follow(self, modules: Mapping[str, nn.Module]) -> None:
        """For the modules whose weights are about to be read."""
        holders = {path: plain for path, module in modules.items() if (plain := uncompiled(module))._parameters}
        self._holders.update((path, weakref.ref(module)) for path, module in holders.items())
        if len(self._holders) <= _MOST_CHECKED:
            with torch._C.DisableTorchFunction():
                self._marks.update((path, _marks(module)) for path, module in holders.items())

    def note_pass(self, module: nn.Module) -> None:
        if self._called_in != self._steps.number:
            self._called, self._called_in = [], self._steps.number
        if not any(called() is module for called in self._called):
            self._called.append(weakref.ref(module))

    def note_written(self, weights: Iterable[Tensor], *, reads_now: bool = True) -> None:
        """They are read at once, so that the next request need not wait for that."""
        with self._steps.shielded():
            addresses = set(map(id, weights))
            for path, holder in self._holders.items():
                if (module := holder()) is not None and not addresses.isdisjoint(map(id, module._parameters.values())):
                    self._unread.add(path)
            if reads_now and self._steps.may_be_wanted_next():
                self.look_for_writes()
                self.read_changed()

    def look_for_writes(self) -> None:
        """For those that no hook has seen. It takes too long for a decode step."""
        with torch._C.DisableTorchFunction():
            marks = {path: _marks(self._holders[path]()) for path in self._marks}
        if marks != self._marks:
            self._unread.update(path for path in marks if marks[path] != self._marks[path])
            self._marks = marks

    def read_changed(self) -> None:
        if not self._unread or self._is_capturing():
            return
        modules = {path: module for path in sorted(self._unread) if (module := self._holders[path]()) is not None}
        self._unread.clear()
        weights: list[NamedWeight] = [
            (path, name, False, weight)
            for path, module in modules.items()
            for name, weight in module._parameters.items()
            if weight is not None
        ]
        self._tap.weights_from(self._steps.number + self._have_run(modules.values()))
        self.has_recorded = True
        record_weights(self._tap, weights)

    def _have_run(self, modules: Collection[nn.Module]) -> bool:
        """In the current step, which they have then taken with their old weights."""
        called = (reference() for reference in self._called) if self._called_in == self._steps.number else ()
        members = {id(member) for model in called if model is not None for member in model.modules()}
        return any(id(module) in members for module in modules)


def tell(weights: Callable[[], Iterable[Tensor]], *, reads_now: bool = True) -> None:
    if recorders and not is_compiling():
        for recorder in recorders:
            recorder.note_written(weights(), reads_now=reads_now)


@functools.cache
def watch() -> None:
    """The hooks stay, and do nothing while there is no recorder."""
    patches.wrap(nn.Module, "load_state_dict", _telling_of_the_load)
    register_optimizer_step_post_hook(_after_optimiser)
    patches.note_hook("Optimizer.step")


def _after_optimiser(optimiser: Any, *_: Any) -> None:
    tell(lambda: (weight for group in optimiser.param_groups for weight in group["params"]))


def _telling_of_the_load(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = load(model, *args, **kwargs)
        tell(model.parameters)
        return result

    return load_state_dict


def watch_engines_model(model: nn.Module) -> None:
    """Engines load through `.data`. A sync may come in many parts, so only what a part names is read at once."""

    def telling(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_weights(*args: Any, **kwargs: Any) -> Any:
            loaded = load(*args, **kwargs)
            if isinstance(loaded, (set, list)):
                tell(lambda: (weight for name, weight in model.named_parameters() if name in loaded))
            else:
                tell(model.parameters, reads_now=False)
            return loaded

        return load_weights

    patches.wrap_if_present(model, "load_weights", telling)
