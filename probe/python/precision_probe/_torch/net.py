"""The net under all hooks: a step in which the model ran unseen is marked, and its dump is then never a match."""

from __future__ import annotations

import functools
import sys

from .._messages import say
from .._native import Tap


@functools.cache
def _warn(cause: str) -> None:
    say(f"WARNING: a step ran in {cause}, so it is NOT RECORDED in full")


class Net:
    def __init__(self, tap: Tap) -> None:
        self.expects_layers = False
        """Whether every pass of an engine shows one of the model's layers."""
        self._tap = tap
        self.begin_step()

    def begin_step(self) -> None:
        self._layer_calls_before = self._tap.layer_calls
        self._has_pass = self._has_replayed_layers = self._is_marked = False

    def note_pass(self) -> None:
        self._has_pass = True

    def note_replayed_layers(self) -> None:
        self._has_replayed_layers = True

    def mark(self, cause: str) -> None:
        self._is_marked = True
        self._tap.bypassed(cause)

    def mark_and_warn(self, cause: str) -> None:
        self.mark(cause)
        _warn(cause)

    def finish_step(self, *, needs_a_pass: bool, has_tokens: bool) -> None:
        """`has_tokens` is an engine's word that the step has work. A sampler or a head alone is not that work."""
        has_layers = self._has_replayed_layers or self._tap.layer_calls > self._layer_calls_before
        is_unseen = (needs_a_pass and not self._has_pass) or (has_tokens and self.expects_layers and not has_layers)
        # A step that an error has cut short lacks its calls for that reason.
        if is_unseen and not self._is_marked and sys.exc_info()[0] is None:
            self.mark_and_warn("code that no hook could see")
