"""Saves the noise that a diffusion program draws, and under `follow` hands it the golden run's.

Two kinds of device never draw the same numbers, whatever the seed.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native import NOISE, Tap
from .._recording import patches
from .._recording.follow import Golden
from .._recording.steps import Steps

_FEWEST_DIMENSIONS = 3
_MAKERS_OF_WEIGHTS = ("__init__", "_init_weights", "reset_parameters")
_MOST_EARLY_DRAWS = 64

recorders: list[NoiseRecorder] = []


class _Early:
    """Under `probe run`, a pipeline may draw its latents before it calls a model, and so before there is a dump."""

    def __init__(self, golden: Golden | None) -> None:
        self.golden = golden
        self.draws: deque[Tensor] = deque(maxlen=_MOST_EARLY_DRAWS)


_early: _Early | None = None


class NoiseRecorder:
    def __init__(self, tap: Tap, steps: Steps) -> None:
        global _early
        early, _early = _early, None
        self._tap, self.steps = tap, steps
        self._early_draws = list(early.draws) if early else []
        if early and early.golden:
            steps.golden = early.golden

    def save(self, noise: Tensor) -> None:
        with self.steps.shielded():
            if self.steps.is_started and self.steps.is_wanted() and not self._tap.capturing:
                # Another run can follow this one only if the elements are kept, whatever the task.
                self._tap.save(self.steps.number, NOISE, noise, keeps_elements=True)

    def save_early_draws(self) -> None:
        while self._early_draws:
            self.save(self._early_draws.pop(0))


def expect_draws(golden: Golden | None) -> None:
    global _early
    if not recorders:
        _early = _Early(golden)
    watch()


def watch() -> None:
    """Only in a program that uses diffusers. It stays, and does nothing while there is no recorder."""
    if "diffusers" in sys.modules:
        _watch()


@functools.cache
def _watch() -> None:
    for name in ("randn", "randn_like"):
        patch = patches.wrap(torch, name, _recorded)
        # TorchScript, where torch still has it, knows torch's functions by their identity.
        if builtins := sys.modules.get("torch.jit._builtins"):
            builtins._register_builtin(patch.wrapper, f"aten::{name}")


def _recorded(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(draw)
    def recorded(*args: Any, **kwargs: Any) -> Tensor:
        noise = draw(*args, **kwargs)
        if torch.compiler.is_compiling() or not (recorders or _early):
            return noise
        is_plain = type(noise) is Tensor and not noise.is_meta and noise.dim() >= _FEWEST_DIMENSIONS
        if is_plain and sys._getframe(1).f_code.co_name not in _MAKERS_OF_WEIGHTS:
            with torch._C.DisableTorchFunction():
                _meet(noise)
        return noise

    return recorded


def _meet(noise: Tensor) -> None:
    goldens = [_early.golden] if _early else [recorder.steps.golden for recorder in recorders]
    if golden := next(filter(None, goldens), None):
        noise.detach().copy_(golden.next_noise(tuple(noise.shape)).torch())
    if _early:
        _early.draws.append(noise.detach().clone())
    for recorder in recorders:
        recorder.save(noise)
