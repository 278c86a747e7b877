"""Recognises the eager passes that only warm a graph up, in a program that does not say what a step is.

They read the very values that are in the buffers when the capture begins. Those values are compared, since inference
mode and custom kernels write to a buffer without a trace in its version.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

_MOST_PASSES = 5
"""torch's own recipe has three. A longer run of passes over the same values is real work."""
_LARGEST_BUFFER_BYTES = 64 << 20
"""A larger input is not kept alive, so its pass is never taken for a warm-up."""
_SAMPLED_ELEMENTS = 4096


class LonePass(enum.Enum):
    """A single pass before a capture may be a warm-up or real work. The graph's first replay can tell."""

    FIRST_ON_ITS_BUFFERS = enum.auto()
    """It is most likely a warm-up, and is taken back at once."""
    IN_A_LOOP = enum.auto()
    """It is most likely real, and is taken back only if the replay repeats it."""


class WarmUp:
    def __init__(self) -> None:
        self._inputs: Sequence[Tensor] = ()
        self._buffers: Hashable = None
        self._samples: deque[list[Tensor]] = deque(maxlen=_MOST_PASSES + 1)
        """Of the latest steps that read these buffers."""
        self._repeats: int | None = None
        self._is_blank = False
        self._lone_pass: LonePass | None = None

    def note_step(self, inputs: Sequence[Tensor]) -> None:
        """`inputs` are the tensors on a device that the step's first call reads."""
        if any(tensor.untyped_storage().nbytes() > _LARGEST_BUFFER_BYTES for tensor in inputs):
            inputs = ()
        if _buffers_of(inputs) != self._buffers:
            self._samples.clear()
        self._inputs, self._buffers = [tensor.detach() for tensor in inputs], _buffers_of(inputs)
        self._repeats = self._lone_pass = None
        if inputs:
            self._samples.append([_sample(tensor).clone() for tensor in self._inputs])

    def count_repeats(self) -> None:
        """Before a capture. It waits for the device."""
        if self._repeats is None:
            are_current = [self._is_current(samples) for samples in reversed(self._samples)]
            self._repeats = [*are_current, False].index(False)
            self._is_blank = bool(self._repeats) and not any(sample.cpu().any() for sample in self._samples[-1])

    def take_steps(self, captured: Sequence[Tensor] | None = None) -> int:
        """How many of the latest steps warmed up the graph that reads `captured`, or else the pieces of this step."""
        steps, self._repeats = self._repeats or 0, 0
        if steps > _MOST_PASSES or (captured is not None and _buffers_of(captured) != self._buffers):
            return 0
        if steps == 1 and captured is not None and not self._is_blank:
            self._lone_pass = LonePass.IN_A_LOOP if len(self._samples) > 1 else LonePass.FIRST_ON_ITS_BUFFERS
            return int(self._lone_pass is LonePass.FIRST_ON_ITS_BUFFERS)
        self._samples.clear()
        return steps

    def take_lone_pass(self) -> tuple[LonePass, bool] | None:
        """Before a replay: the pass that is still in doubt, and whether the replay repeats it."""
        lone_pass, self._lone_pass = self._lone_pass, None
        return lone_pass and (lone_pass, self._is_current(self._samples[-1]))

    def _is_current(self, samples: Sequence[Tensor]) -> bool:
        # Bytes are compared, since an uninitialised buffer may hold NaN.
        return all(
            torch.equal(then.cpu().view(torch.uint8), _sample(now).clone().cpu().view(torch.uint8))
            for then, now in zip(samples, self._inputs)
        )


def _buffers_of(inputs: Sequence[Tensor]) -> Hashable:
    return tuple((tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in inputs)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: 1 + tensor.numel() // _SAMPLED_ELEMENTS]
