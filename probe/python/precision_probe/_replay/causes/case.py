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

_FEWEST_HEADS_MENDED = 3
_SHARE_MENDED = 0.7
"""Of the heads, in all rows, that are wrong with the guess or without it."""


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

    def _rounded(self, attention: Attention, cache_dtype: torch.dtype | None) -> Tensor:
        if cache_dtype:
            attention = attention.but(k=fit.rounded(attention.k, cache_dtype), v=fit.rounded(attention.v, cache_dtype))
        return attention.rounded(self._dtype)

    def rounding(self, attention: Attention) -> float:
        return fit.error(self._rounded(attention, None), attention.result())

    def left_over(self, guess: Guess) -> float | None:
        """None if that is more than rounding."""
        result = guess.attention.result() if guess.result is None else guess.result
        left = fit.error(result, self.theirs)
        if left > fit.LEFT_OVER * self.whole_error:
            return None
        exact = result if guess.result is None else guess.attention.result()
        is_rounding = left <= fit.ROUNDINGS * fit.error(self._rounded(guess.attention, guess.cache_dtype), exact)
        return left if is_rounding and self._mends_most_heads(result) else None

    def _mends_most_heads(self, result: Tensor) -> bool:
        """One head may hold nearly all of the error, and a free number can then be fitted to that head by luck."""

        def by_head(guess: Tensor, truth: Tensor) -> Tensor:
            shape = (-1, self.attention.v.shape[-1])
            return fit.row_errors(guess.reshape(shape), truth.reshape(shape))

        right = self.attention.result()
        roundings = by_head(self._rounded(self.attention, None), right)
        before, after = by_head(right, self.theirs), by_head(result, self.theirs)
        matters = torch.maximum(before, after) > fit.ROUNDINGS * roundings.clamp_min(roundings.median())
        mended = int((matters & (after < before / 2)).sum())
        return mended >= max(_FEWEST_HEADS_MENDED, _SHARE_MENDED * int(matters.sum()))


Guesser = Callable[[Case], Iterator[Guess]]
