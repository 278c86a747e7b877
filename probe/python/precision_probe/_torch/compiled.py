"""Records modules inside `torch.compile`, through a custom op that stays in the compiled code.

The compiler traces forward hooks, and keeps an op that writes to a tensor. All our ops write to one token, so they stay
in order, and the model's own tensors are only read.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import say
from .._native import Tap, enter_module, leave_module
from .calls import is_compiling
from .version import TORCH_VERSION

_owners: weakref.WeakValueDictionary[int, CompiledTaps] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_TRACES_OUR_HOOKS = TORCH_VERSION >= (2, 3)


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("precision_probe", "DEF")  # type: ignore[no-untyped-call]
    library.define("tap(Tensor[] tensors, Tensor(a!) token, int owner, str path, str slots, bool ends) -> ()")  # type: ignore[no-untyped-call]
    library.impl("tap", _tap, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    library.impl("tap", lambda *_: None, "Meta")  # type: ignore[no-untyped-call]
    return library


def _tap(tensors: list[Tensor], token: Tensor, owner: int, path: str, slots: str, ends: bool) -> None:
    if taps := _owners.get(owner):
        taps.record(path, dict(zip(slots.split(), tensors)), ends)


def _tensors_in(name: str, value: Any) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [("output.0" if name == "output" else name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (tuple, list)) else ()
    return [found for key, item in items for found in _tensors_in(f"{name}.{key}", item)]


def _emit(found: list[tuple[str, Tensor]], token: Tensor, owner: int, path: str, ends: bool) -> None:
    tensors, slots = [tensor.detach() for _, tensor in found], " ".join([name for name, _ in found])
    torch.ops.precision_probe.tap(tensors, token, owner, path, slots, ends)


def _before(token: Tensor, owner: int, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    if is_compiling():
        _emit(_tensors_in("input", args) + _tensors_in("kwargs", kwargs), token, owner, path, False)


def _after(token: Tensor, owner: int, path: str, module: nn.Module, args: Any, output: Any) -> None:
    if is_compiling():
        _emit(_tensors_in("output", output), token, owner, path, True)


class CompiledTaps:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._number = next(_numbers)
        self._sites: dict[str, nn.Module] = {}
        self._handles: list[Any] = []
        self._has_fired = self._has_warned = False
        _owners[self._number] = self

    def attach(self, compiled: Sequence[str], selected: Mapping[str, nn.Module]) -> None:
        """It must come before the first compiled call: the compiler does not look for new hooks."""
        regions = tuple(f"{path}." if path else "" for path in compiled)
        if not regions:
            return
        inside = {path: module for path, module in selected.items() if path and path.startswith(regions)}
        if not (inside := {path: module for path, module in inside.items() if path not in self._sites}):
            return
        self._sites.update(inside)
        if not _TRACES_OUR_HOOKS:
            return
        _library()
        say(
            "recording inside compiled code. That keeps values which the compiler might have fused away, and so may "
            "change last bits; skip_compiled leaves the code alone"
        )
        devices = (parameter.device for module in inside.values() for parameter in module.parameters())
        with torch.inference_mode(False):
            token = torch.zeros(1, device=next(devices, "cpu"))
        for path, module in inside.items():
            before, after = (functools.partial(hook, token, self._number, path) for hook in (_before, _after))
            self._handles += [
                module.register_forward_pre_hook(before, with_kwargs=True),
                module.register_forward_hook(after),
            ]

    def record(self, path: str, values: dict[str, Tensor], ends: bool) -> None:
        self._has_fired = True
        (leave_module if ends else enter_module)(self._tap, self._sites[path], values)

    def finish_step(self) -> None:
        if self._sites and not self._has_fired:
            how = "before recording began" if _TRACES_OUR_HOOKS else "by a torch older than 2.3"
            self._tap.bypassed(f"code that was compiled {how}")
            if not self._has_warned:
                self._has_warned = True
                say(f"WARNING: the model was compiled {how}, so its insides are NOT RECORDED")

    def release(self) -> None:
        for handle in self._handles:
            handle.remove()
        _owners.pop(self._number, None)
