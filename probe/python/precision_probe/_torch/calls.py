"""Routes module calls through the taps.

`nn.Module.__call__` is wrapped once, for the class. Nothing is put on a module, so `forward` can be reassigned, and
models still copy, pickle and compile as they did; and torch's hook lists, which slow every call, stay empty.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from .._native import Tap, call_module

_taps: tuple[Tap, ...] = ()
_installed: tuple[Callable[..., Any], Callable[..., Any]] | None = None
"""Our wrapper, and what it wraps."""
_users = 0


is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling


def install() -> None:
    global _installed, _users
    _users += 1
    if _installed:
        return
    wrapped = nn.Module.__call__

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The compiler cannot trace native code, and must not be stopped by it.
        if is_compiling() or not _taps:
            return wrapped(module, *args, **kwargs)
        return call_module(_taps, module, MethodType(wrapped, module), args, kwargs)

    nn.Module.__call__ = __call__  # type: ignore[method-assign]
    _installed = (__call__, wrapped)


def uninstall() -> None:
    global _installed, _users
    _users -= 1
    # If another tool has wrapped ours since, ours has to stay, and passes calls on.
    if _users == 0 and _installed and nn.Module.__call__ is _installed[0]:
        nn.Module.__call__ = _installed[1]  # type: ignore[method-assign]
        _installed = None


def listen(tap: Tap, on: bool) -> None:
    global _taps
    if on != (tap in _taps):
        _taps = (*_taps, tap) if on else tuple(other for other in _taps if other is not tap)
