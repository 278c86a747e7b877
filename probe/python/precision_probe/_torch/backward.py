"""Tells recordings when a backward pass runs, and keeps what checkpointing computes again out of their steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._native import Tap, call_module
from .._recording import patches
from .._recording.gradients import GradientRecorder
from .autograd import is_in_backward_pass
from .calls import interceptor

listeners: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
"""Each is entered around every backward pass."""
_recorders: list[GradientRecorder] = []


def add_recorder(recorder: GradientRecorder) -> None:
    _recorders.append(recorder)
    interceptor.call = _call


def remove_recorder(recorder: GradientRecorder) -> None:
    if recorder in _recorders:
        _recorders.remove(recorder)
    if not _recorders:
        interceptor.call = call_module


def _call(
    taps: tuple[Tap, ...], module: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    for recorder in _recorders:
        call = functools.partial(recorder.run, module, call)
    return call(*args, **kwargs) if is_in_backward_pass() else call_module(taps, module, call, args, kwargs)


@contextlib.contextmanager
def _announced() -> Iterator[None]:
    before, interceptor.call = interceptor.call, _call
    try:
        with contextlib.ExitStack() as stack:
            for listener in list(listeners):
                stack.enter_context(listener())
            yield
    finally:
        interceptor.call = before


@functools.cache
def watch() -> None:
    """It stays, and does nothing while there is no listener."""
    name = "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"
    patches.wrap(torch.autograd, name, _announcing)


def _announcing(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        # Reentrant checkpointing runs one backward pass inside another.
        with _announced() if listeners and not is_in_backward_pass() else contextlib.nullcontext():
            return run(*args, **kwargs)

    return run_backward
