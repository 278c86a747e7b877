"""A model's layers, and running only some of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from .._recording.hooks import Layers


class Done(Exception):
    """The last layer that is wanted has run."""


def of(model: nn.Module) -> dict[str, nn.Module]:
    places = Layers({})
    return {path: module for path, module in model.named_modules() if places.place_of(path)[1]}


def number(path: str) -> int:
    return int(path.rpartition(".")[2])


@contextlib.contextmanager
def only(model: nn.Module, wanted: Collection[str]) -> Iterator[None]:
    """The other layers hand on what they are given, and a pass raises `Done` after the last that is wanted.

    The first layer of a stack always runs, since only that shows what else a layer returns.
    """
    layers = of(model)
    extras: dict[str, tuple[Any, ...] | None] = {}
    is_done = False

    def forward(path: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_done
        stack = path.rpartition(".")[0]
        if number(path) == 0:
            is_done = False
        if is_done:
            raise Done
        is_done = path == last
        if path in wanted or stack not in extras:
            result = run(*args, **kwargs)
            extras[stack] = result[1:] if isinstance(result, tuple) else None
            return result
        hidden, rest = args[0] if args else kwargs["hidden_states"], extras[stack]
        return hidden if rest is None else (hidden, *rest)

    last = [path for path in layers if path in wanted][-1]
    for path, layer in layers.items():
        layer.forward = functools.partial(forward, path, layer.forward)
    try:
        yield
    finally:
        for layer in layers.values():
            del layer.forward
