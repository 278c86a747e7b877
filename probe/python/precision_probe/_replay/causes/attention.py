"""Runs attention again under each of the usual mistakes, and tells the one that leaves only rounding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._torch.replaced import Replaced
from . import cache, fit, masks, rope, scores
from .case import Case, Guess, Guesser
from .fit import Cause
from .kernel import Attention

_ROWS_LOOKED_AT = 256
_ROWS_FITTED = 16
_RIGHT_ROWS_FITTED = 2
_LEAST_SHARE = 0.2

_ROUNDS: tuple[tuple[Guesser, ...], ...] = (
    (
        *(scores.scale, scores.gain, scores.soft_cap, scores.sink, scores.heads),
        *(masks.window, masks.edges, masks.stretch, rope.layout, rope.width, rope.base, rope.positions),
        cache.blank_page,
    ),
    (scores.kv_scales, masks.empty_slots),
    (cache.overwritten,),
)
"""A later round has more freedom, and would also fit some of what an earlier one explains."""


class Search:
    def __init__(self, most_failures: int) -> None:
        self._most_failures = most_failures
        self._failures: list[float] = []
        """The errors for which no cause was found."""
        self._last: tuple[Guess, Guesser] | None = None

    def cause(self, attention: Attention, value: Replaced) -> Cause | None:
        case = _case(attention, value)
        cause = case and self._search(case)
        return cause._replace(rounding=case.rounding(case.attention)) if case and cause else None

    def _search(self, case: Case) -> Cause | None:
        # A kernel makes the same mistake in every layer.
        if self._last:
            last, guesser = self._last
            if any(guess.cause == last.cause for _, guess, _ in _fitting(case, [guesser])):
                return last.cause
        if sum(2 * error > case.whole_error for error in self._failures) >= self._most_failures:
            return None
        fitting = next(filter(None, (_fitting(case, guessers) for guessers in _ROUNDS)), None)
        best = fitting and _clear_winner(fitting)
        if not best:
            self._failures.append(case.whole_error)
            return None
        self._last = best
        return best[0].cause


def _fitting(case: Case, guessers: Sequence[Guesser]) -> list[tuple[float, Guess, Guesser]]:
    tried = ((case.left_over(guess), guess, guesser) for guesser in guessers for guess in guesser(case))
    return [(left, guess, guesser) for left, guess, guesser in tried if left is not None]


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
    rows = torch.unique(torch.cat([_spread(rows, _ROWS_LOOKED_AT), errors.argmax()[None]]))
    roundings = fit.row_errors(attention.of_rows(rows).rounded(value.dtype), ours[rows])
    wrong = rows[errors[rows] > fit.ROUNDINGS * roundings.clamp_min(roundings.square().mean().sqrt())]
    if not len(wrong):
        return None
    # Among many healthy rows, one is that far off by luck.
    wrong = wrong[errors[wrong] > _LEAST_SHARE * errors[wrong].square().mean().sqrt()]
    # A mistake that would also have spoiled the later rows which are right is not the cause.
    right = rows[(rows > wrong[0]) & ~torch.isin(rows, wrong)]
    fitted = torch.cat([_spread(wrong, _ROWS_FITTED), _spread(right, _RIGHT_ROWS_FITTED)]).sort().values
    return Case(attention.of_rows(fitted), theirs[fitted], value.dtype, int(attention.positions[wrong[0]]))


def _spread(rows: torch.Tensor, most: int) -> torch.Tensor:
    return rows[torch.linspace(0, len(rows) - 1, min(most, len(rows))).round().long()]
