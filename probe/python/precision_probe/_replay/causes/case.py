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
    def whole_error(self) -> float:
        return self.error(self.attention)

    def rounding(self, attention: Attention, cache_dtype: torch.dtype | None = None) -> float:
        exact = attention.result()
        if cache_dtype:
            attention = attention.but(k=fit.rounded(attention.k, cache_dtype), v=fit.rounded(attention.v, cache_dtype))
        return fit.error(attention.rounded(self._dtype), exact)

    def left_over(self, guess: Guess) -> float | None:
        """None if that is more than rounding."""
        left = fit.error(guess.attention.result() if guess.result is None else guess.result, self.theirs)
        is_little = left <= fit.LEFT_OVER * self.whole_error
        return left if is_little and left <= fit.ROUNDINGS * self.rounding(guess.attention, guess.cache_dtype) else None


Guesser = Callable[[Case], Iterator[Guess]]
