"""Records each step of a scheduler of diffusers as a call, although a scheduler is no module."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._native import Tap
from .._recording import patches
from .._recording.statements import Statement
from .._recording.steps import Steps
from . import tree

NAME = "scheduler"
_OPERANDS = ("model_output", "timestep", "sample")

recorders: list[SchedulerRecorder] = []


class _Thread(threading.local):
    is_in_a_step = False


_thread = _Thread()


class SchedulerRecorder:
    def __init__(self, tap: Tap, steps: Steps) -> None:
        self._tap, self._steps = tap, steps

    def enter(self, scheduler: Any, source: str, operands: Sequence[Any]) -> bool:
        """Returns whether the call is recorded. It makes the next step's latents, and so begins that step."""
        with self._steps.shielded():
            if self._tap.capturing or not self._steps.is_started:
                return False
            if not _is_last(scheduler, operands[1]):
                self._steps.end_pass()
            if self._tap.recording:
                site = ("module", NAME, type(scheduler).__name__, source)
                self._tap.enter(site, {"input": tuple(operands)}, Statement(role="sum"))
                return True
        return False

    def leave(self, result: Any, error: BaseException | None) -> None:
        with self._steps.shielded():
            # The other results are what is left of large terms that cancel, and the next step does not use them.
            latents = result[0] if isinstance(result, (tuple, Mapping)) else result
            self._tap.leave({} if error else {"output": latents}, error)
            self._steps.ship()


def _is_last(scheduler: Any, timestep: Any) -> bool:
    timesteps = getattr(scheduler, "timesteps", None)
    if timesteps is None or len(timesteps) <= 1:
        return True
    # A scheduler that counts its steps spares us a wait for the device.
    if isinstance(index := getattr(scheduler, "step_index", None), int):
        return index == len(timesteps) - 1
    with torch._C.DisableTorchFunction():
        return bool((torch.as_tensor(timestep).cpu() == torch.as_tensor(timesteps[-1]).cpu()).all())


def watch() -> None:
    """It stays, and does nothing while there is no recorder."""
    if base := getattr(sys.modules.get("diffusers.schedulers.scheduling_utils"), "SchedulerMixin", None):
        _watch(base)


@functools.cache
def _watch(base: type) -> None:
    kinds: list[type] = base.__subclasses__()
    while kinds:
        _watch_class(kind := kinds.pop())
        kinds += kind.__subclasses__()
    # diffusers imports each scheduler only when a program asks for it.
    patches.replace(base, "__init_subclass__", classmethod(_watch_class))


def _watch_class(kind: type) -> None:
    if "step" in vars(kind):
        patches.wrap(kind, "step", _recorded)


def _recorded(step: Callable[..., Any]) -> Callable[..., Any]:
    code = getattr(step, "__code__", None)
    source = tree.source_line(code.co_filename, code.co_firstlineno) if code else ""

    @functools.wraps(step)
    def recorded(scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        operands = [*args[: len(_OPERANDS)], *(kwargs.get(name) for name in _OPERANDS[len(args) :])]
        if torch.compiler.is_compiling() or _thread.is_in_a_step or any(operand is None for operand in operands):
            return step(scheduler, *args, **kwargs)
        entered = [recorder for recorder in recorders if recorder.enter(scheduler, source, operands)]
        result, failure, _thread.is_in_a_step = None, None, True
        try:
            result = step(scheduler, *args, **kwargs)
            return result
        except BaseException as error:
            failure = error
            raise
        finally:
            _thread.is_in_a_step = False
            for recorder in entered:
                recorder.leave(result, failure)

    return recorded
