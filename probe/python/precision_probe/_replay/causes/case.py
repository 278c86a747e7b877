"""The rows in which the target's attention is wrong, and a guess at why."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import fit
from .fit import Cause
from .kernel import Attention


class Guess(NamedTuple):
    cause: Cause | None
    """None for a mistake that the comparison describes by itself."""
    attention: Attention
    result: Tensor | None = None
    """Where it is not that attention's."""
    cache_dtype: torch.dtype | None = None
    """Where the mistake goes with a quantised cache."""


class Case:
    def __init__(self, attention: Attention, theirs: Tensor, dtype: torch.dtype, first_wrong: int) -> None:
        self.attention = attention
        self.theirs = theirs
        self.first_wrong = first_wrong
        """A position. A fault of decoding leaves the keys before it as they should be."""
        self._dtype = dtype

    @functools.cached_property
    def their_heads(self) -> Tensor:
        return self.theirs.view(len(self.theirs), len(self.attention.q), -1).transpose(0, 1)

    def error(self, attention: Attention) -> float:
        return fit.error(attention.result(), self.theirs)

    @functools.cached_property
    def _whole_error(self) -> float:
        return self.error(self.attention)

    def left_over(self, guess: Guess) -> float | None:
        """None if that is more than rounding."""
        attention = guess.attention
        exact = attention.result()
        left = fit.error(exact if guess.result is None else guess.result, self.theirs)
        if left > fit.LEFT_OVER * self._whole_error:
            return None
        if guess.cache_dtype:
            k, v = (fit.rounded(tensor, guess.cache_dtype) for tensor in (attention.k, attention.v))
            attention = attention.but(k=k, v=v)
        return left if left <= fit.ROUNDINGS * fit.error(attention.rounded(self._dtype), exact) else None


Guesser = Callable[[Case], Iterator[Guess]]
