"""Follows the calls of Flax's modules while Python runs them, which under `jit` is only while they are traced."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from flax import linen, nnx

from .._recording import patches


@dataclasses.dataclass
class Call:
    module: Any
    name: str
    """Its path from the module that has called it."""
    parent: Call | None
    number: int = 0
    """Among its parent's calls."""
    children: int = 0
    copies: Counter[type] = dataclasses.field(default_factory=Counter)
    """How many modules of each class it has called that a transformation had copied."""

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @functools.cached_property
    def path(self) -> str:
        return f"{self.parent.path}.{self.name}".lstrip(".") if self.parent else ""

    @functools.cached_property
    def members(self) -> dict[int, tuple[str, type]]:
        """The path and class of each module inside an NNX module, by its address. The outer ones come first."""
        found = sorted(nnx.iter_modules(self.module), key=lambda named: len(named[0]))
        return {id(module): (".".join(map(str, path)), type(module)) for path, module in found if path}


class Listener(Protocol):
    def begin(self, root: Call) -> bool:
        """Returns whether it wants this outermost call and those inside it."""

    def end(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None: ...


class _Thread(threading.local):
    call: Call | None = None
    listeners: tuple[Listener, ...] = ()


listeners: list[Listener] = []
meet_model: Callable[[Any], None] | None = None
"""It is told of each outermost call before the listeners are, and may add one."""
_thread = _Thread()


def _run(module: Any, method: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    parent = _thread.call
    if parent is None:
        call = Call(module, "", None)
        if meet_model:
            meet_model(module)
        _thread.listeners = tuple(listener for listener in tuple(listeners) if listener.begin(call))
    elif not _thread.listeners or _is_the_same(module, parent.module):
        return run()
    else:
        name = _name_in(parent, module)
        call = Call(module, name if method == "__call__" else f"{name}.{method}", parent, parent.children)
        parent.children += 1
    _thread.call = call
    try:
        result = run()
    finally:
        _thread.call = parent
    for listener in _thread.listeners:
        listener.end(call, args, kwargs, result)
    return result


def _is_the_same(module: Any, other: Any) -> bool:
    """Linen's transformations run a copy of the module."""
    are_linen = isinstance(module, linen.Module) and isinstance(other, linen.Module)
    return module is other or (are_linen and other.scope is not None and module.path == other.path)


def _name_in(parent: Call, module: Any) -> str:
    if isinstance(module, linen.Module):
        around = parent.module.path if isinstance(parent.module, linen.Module) and parent.module.scope else ()
        own = module.path[len(around) :] if module.path[: len(around)] == around else module.path
        return ".".join(map(_numbered, own)) or type(module).__name__
    members = parent.members if isinstance(parent.module, nnx.Module) else {}
    if id(module) in members:
        return members[id(module)][0]
    # NNX's transformations run a copy of the module, which is known by its class and its turn.
    alike = [path for path, kind in members.values() if kind is type(module)] or [type(module).__name__]
    parent.copies[type(module)] += 1
    return alike[(parent.copies[type(module)] - 1) % len(alike)]


def _numbered(name: str) -> str:
    """Linen calls the modules in a list `layers_0`, where torch has `layers.0`. `Dense_0` is in no list."""
    stem, _, number = name.rpartition("_")
    return f"{stem}.{number}" if number.isdigit() and stem[:1].islower() else name


def _linen_method(call_method: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: Any, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(call_method, module, method, args, kwargs)
        name = getattr(method, "__name__", "__call__")
        if name == "setup" or module.scope is None or module.is_initializing():
            return run()
        return _run(module, name, run, args, kwargs)

    return call


def _follow_nnx_class(kind: type) -> None:
    method = vars(kind).get("__call__")
    if callable(method):

        @functools.wraps(method)
        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _run(module, "__call__", lambda: method(module, *args, **kwargs), args, kwargs)

        kind.__call__ = __call__  # type: ignore[method-assign]


def _subclasses(kind: type) -> set[type]:
    children: list[type] = type.__subclasses__(kind)
    return {found for child in children for found in (child, *_subclasses(child))}


@functools.cache
def watch() -> None:
    """It stays, and only passes calls on while there is no listener."""
    # `intercept_methods` holds for one thread alone.
    patches.wrap(linen.Module, "_call_wrapped_method", _linen_method)
    for kind in _subclasses(nnx.Module):
        _follow_nnx_class(kind)
    own_setup = vars(nnx.Module).get("__init_subclass__")

    def __init_subclass__(kind: type, /, **options: Any) -> None:
        set_up = own_setup.__get__(None, kind) if own_setup else super(nnx.Module, kind).__init_subclass__
        set_up(**options)
        _follow_nnx_class(kind)

    patches.replace(nnx.Module, "__init_subclass__", classmethod(__init_subclass__))
