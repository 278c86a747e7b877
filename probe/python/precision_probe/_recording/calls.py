"""Routes a framework's module calls through the taps.

The base class's `__call__` is wrapped once. Nothing is put on a module, so `forward` can be reassigned, and models
still copy, pickle and compile as they did; and the framework's hook lists, which slow every call, stay empty.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from .._native import Tap, call_module
from . import patches

Detour = Callable[[tuple[Tap, ...], Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Stands in for `call_module`."""


class Interceptor:
    def __init__(
        self, base: type, is_compiling: Callable[[], bool], hide: Callable[[CodeType], None] | None = None
    ) -> None:
        """`hide` keeps the compiler from starting on our wrapper."""
        self.taps: tuple[Tap, ...] = ()
        self.call: Detour = call_module
        self._call_while_compiling: Callable[..., Any] | None = None
        self._base = base
        self._is_compiling = is_compiling
        self._hide = hide
        self._patch: patches.Patch | None = None
        self._users = 0
        self._lock = threading.RLock()
        """Ranks may be threads. Two wrappers would record each call twice."""

    def call_while_compiling(self, function: Callable[..., Any]) -> None:
        """The compiler traces `function` in the place of each module's call. It must never start on it."""
        if self._hide:
            self._hide(function.__code__)
        self._call_while_compiling = function

    def install(self) -> None:
        with self._lock:
            self._users += 1
            self._patch = self._patch or patches.wrap(self._base, "__call__", self._wrapper_of)

    def uninstall(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._patch and self._patch.undo():
                self._patch = None

    def listen(self, tap: Tap, on: bool) -> None:
        if on != (tap in self.taps):
            with self._lock:
                self.taps = (*self.taps, tap) if on else tuple(other for other in self.taps if other is not tap)

    def _wrapper_of(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        is_compiling = self._is_compiling

        # torch's own wrapper only chooses between these two. Taking its place, and not adding to it, is next to free.
        stands_in = getattr(getattr(wrapped, "__code__", None), "co_names", ()) == ("_compiled_call_impl", "_call_impl")

        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The compiler cannot trace native code, and must not be stopped by it.
            if is_compiling():
                traced = self._call_while_compiling
                return traced(wrapped, module, args, kwargs) if traced else wrapped(module, *args, **kwargs)
            call = (module._compiled_call_impl or module._call_impl) if stands_in else MethodType(wrapped, module)
            return self.call(self.taps, module, call, args, kwargs) if self.taps else call(*args, **kwargs)

        if self._hide:
            self._hide(__call__.__code__)
        return __call__
