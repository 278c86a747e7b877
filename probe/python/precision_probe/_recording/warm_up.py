"""Recognises the eager passes that only warm a graph up, in a program that does not say what a step is."""

from __future__ import annotations

from collections.abc import Hashable

_MOST_PASSES = 5
"""torch's own recipe has three. A longer run of passes over the same buffers is real work."""


class WarmUp:
    def __init__(self) -> None:
        self.inputs: Hashable = None
        self._steps = 0

    def note_step(self, inputs: Hashable) -> None:
        """`inputs` stand for the buffers that the step's first call reads, and are None if it has none on a device."""
        self._steps = self._steps + 1 if inputs == self.inputs else 1
        self.inputs = inputs

    def take_steps(self, inputs: Hashable) -> int:
        """How many of the latest steps ran on these inputs, which are now being captured."""
        is_warm_up = inputs is not None and inputs == self.inputs and self._steps <= _MOST_PASSES
        steps = self._steps if is_warm_up else 0
        self.inputs, self._steps = None, 0
        return steps
