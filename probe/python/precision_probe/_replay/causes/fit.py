"""How well a guess gives the target's result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ROUNDINGS = 3.0
"""A result is right if it is within this many times what rounding to the target's type changes."""
LEFT_OVER = 1 / 3
"""A cause must also leave less than this share of the error."""
CLEAR_LEAD = 1.3
"""Of two causes that fit, the better is told only if the other leaves this many times as much."""


class Cause(NamedTuple):
    kind: str
    text: str
    rounding: float = 0
    """In attention: the error that rounding alone makes."""


def row_errors(guess: Tensor, theirs: Tensor) -> Tensor:
    sizes = torch.maximum(guess.norm(dim=-1), theirs.norm(dim=-1)).clamp_min(1e-30)
    return torch.nan_to_num((guess - theirs).norm(dim=-1) / sizes, 2.0)


def error(guess: Tensor, theirs: Tensor) -> float:
    return float(row_errors(guess, theirs).square().mean().sqrt())


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 has no rounding that the reference lacks, but the order of its sums moves about four bits."""
    if dtype.itemsize < 4:
        return tensor.to(dtype).to(tensor.dtype)
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor * (1 + 2.0**-20 * noise)


def best_factor(cost: Callable[[float], float], low: float, high: float, steps: int = 24) -> float:
    """Searches a grid of positive numbers, and then between the neighbours of its best point."""
    stride = math.log(high / low) / steps
    start = min((math.log(low) + step * stride for step in range(steps + 1)), key=lambda at: cost(math.exp(at)))
    left, right, ratio = start - stride, start + stride, (math.sqrt(5) - 1) / 2
    inner = [right - ratio * (right - left), left + ratio * (right - left)]
    costs = [cost(math.exp(at)) for at in inner]
    while right - left > 1e-6:
        if costs[0] < costs[1]:
            right = inner[1]
            inner = [right - ratio * (right - left), inner[0]]
            costs = [cost(math.exp(inner[0])), costs[0]]
        else:
            left = inner[0]
            inner = [inner[1], left + ratio * (right - left)]
            costs = [costs[1], cost(math.exp(inner[1]))]
    return math.exp((left + right) / 2)


def short(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"
