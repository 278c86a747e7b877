"""What a replay shows to those who watch it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Replaced(NamedTuple):
    """A value of the reference, and what takes its place."""

    path: str
    call: int
    slot: str
    ours: Tensor
    theirs: Tensor
    """With our own rows where the target has none."""
    dtype: torch.dtype
    """In which the target had it."""
    maker: str
    """The target's module whose code made it."""


Observer = Callable[[Replaced], None]
