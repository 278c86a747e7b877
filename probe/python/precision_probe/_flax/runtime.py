"""Flax as a runtime, both Linen and NNX. Their modules share no `__call__`, so `calls.py` follows them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flax import linen, nnx

from .._recording.runtimes import Runtime

if TYPE_CHECKING:
    from .._recording.hooks import Hooks, Opening


def _open_hooks(opening: Opening) -> Hooks:
    from .hooks import FlaxHooks

    return FlaxHooks(opening)


RUNTIME = Runtime(model_classes=(linen.Module, nnx.Module), open_hooks=_open_hooks)
