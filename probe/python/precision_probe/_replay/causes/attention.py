"""Runs attention again under each of the usual mistakes, and tells the one that leaves only rounding."""

from __future__ import annotations

import torch

from ..._torch.replaced import Replaced
from . import cache, fit, masks, rope, scores
from .case import Case, Guess, Guesser
from .fit import Cause
from .kernel import Attention

_ROWS_LOOKED_AT = 256
_ROWS_FITTED = 16

_ROUNDS: tuple[tuple[Guesser, ...], ...] = (
    (
        *(scores.scale, scores.gain, scores.soft_cap, scores.sink, scores.heads),
        *(masks.window, masks.edges, masks.stretch, rope.layout, rope.width, rope.base, rope.positions),
    ),
    (scores.kv_scales, masks.empty_slots),
    (cache.overwritten,),
)
"""A later round has more freedom, and would also fit some of what an earlier one explains."""


class Search:
    def __init__(self, most_failures: int) -> None:
        self._failures_left = most_failures
        self._known: list[Guesser] = []

    def cause(self, attention: Attention, value: Replaced) -> Cause | None:
        case = _case(attention, value)
        if case is None:
            return None
        best = None
        # A kernel makes the same mistake in every layer.
        for guessers in (self._known, *(_ROUNDS if self._failures_left else ())):
            fitting = [
                (left, guess, guesser)
                for guesser in guessers
                for guess in guesser(case)
                if (left := case.left_over(guess)) is not None
            ]
            if fitting:
                best = _clear_winner(fitting)
                break
        if best is None:
            self._failures_left = max(self._failures_left - 1, 0)
            return None
        guess, guesser = best
        if guesser in _ROUNDS[0] and guesser not in self._known:
            self._known.append(guesser)
        return guess.cause


def _clear_winner(fitting: list[tuple[float, Guess, Guesser]]) -> tuple[Guess, Guesser] | None:
    """Of those that fit about as well as the best, the first is the plainest. They must be of one kind."""
    least = min(left for left, _, _ in fitting)
    close = [(guess, guesser) for left, guess, guesser in fitting if left <= fit.CLEAR_LEAD * least]
    kinds = {guess.cause and guess.cause.kind for guess, _ in close}
    return close[0] if len(kinds) == 1 else None


def _case(attention: Attention, value: Replaced) -> Case | None:
    """None unless some rows are further off than rounding explains."""
    count = len(attention.positions)
    ours, theirs = (tensor.reshape(count, -1).cpu() for tensor in (value.ours, value.theirs))
    errors = fit.row_errors(ours, theirs)
    rows = torch.arange(count)[errors > 0]
    if not len(rows) or not theirs.isfinite().all():
        return None
    rows = torch.cat([_spread(rows, _ROWS_LOOKED_AT), errors.argmax()[None]]).unique()
    roundings = fit.row_errors(attention.of_rows(rows).rounded(value.dtype), ours[rows])
    wrong = rows[errors[rows] > fit.ROUNDINGS * roundings.clamp_min(roundings.square().mean().sqrt())]
    if not len(wrong):
        return None
    fitted = _spread(wrong, _ROWS_FITTED)
    return Case(attention.of_rows(fitted), theirs[fitted], value.dtype, int(attention.positions[wrong[0]]))


def _spread(rows: torch.Tensor, most: int) -> torch.Tensor:
    return rows[torch.linspace(0, len(rows) - 1, min(most, len(rows))).round().long()]
