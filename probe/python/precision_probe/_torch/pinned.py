"""Host memory that a device can copy into without the host waiting."""

from __future__ import annotations

from collections import deque

import torch

_ALIGNMENT = 64


def pinned_bytes(size: int) -> torch.Tensor:
    # A tensor made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class PinnedRing:
    """One allocation, since pinning memory stalls the device. Parts come back in the order they were taken."""

    def __init__(self, size: int) -> None:
        self._memory = pinned_bytes(size - size % _ALIGNMENT)
        self._taken: deque[range] = deque()

    def room(self) -> int:
        """The largest part that can be taken."""
        return max(map(len, self._free_stretches()))

    def next_part(self, size: int) -> torch.Tensor:
        """The part that `take` will set aside."""
        start = self._start_for(size)
        return self._memory[start : start + size]

    def take(self, size: int) -> None:
        start = self._start_for(size)
        self._taken.append(range(start, start + size + -size % _ALIGNMENT))

    def give_back_oldest(self) -> None:
        self._taken.popleft()

    def _start_for(self, size: int) -> int:
        return next(stretch.start for stretch in self._free_stretches() if size <= len(stretch))

    def _free_stretches(self) -> list[range]:
        if not self._taken:
            return [range(len(self._memory))]
        oldest, newest = self._taken[0], self._taken[-1]
        if newest.start < oldest.start:
            return [range(newest.stop, oldest.start)]
        return [range(newest.stop, len(self._memory)), range(oldest.start)]
