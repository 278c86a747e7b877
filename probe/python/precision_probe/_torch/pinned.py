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
        self._memory = pinned_bytes(size)
        self._taken: deque[tuple[int, int]] = deque()

    def take(self, size: int) -> torch.Tensor | None:
        start, limit = 0, self._memory.numel()
        if self._taken:
            oldest, start = self._taken[0][0], -(-self._taken[-1][1] // _ALIGNMENT) * _ALIGNMENT
            if self._taken[-1][0] < oldest:
                limit = oldest
            elif start + size > limit:
                start, limit = 0, oldest
        if start + size > limit:
            return None
        self._taken.append((start, start + size))
        return self._memory[start : start + size]

    def give_back_oldest(self) -> None:
        self._taken.popleft()
