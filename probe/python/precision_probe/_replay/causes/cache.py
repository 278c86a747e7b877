"""The KV cache holds something else: zeros in one page, or anything at one position."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from . import fit
from .case import Case, Guess
from .fit import Cause

_POSITIONS_TRIED = 256
_ALTERNATIONS = 30
_FEWEST_ROWS = 3
"""An unknown value fits the result of any one token, also where a whole page is wrong, so several must have read it."""
_PAGE = 16
_PAGES_TRIED = 16


def blank_page(case: Case) -> Iterator[Guess]:
    """It is much like a mask that hides those keys."""
    attention = case.attention
    heeded = attention.weights().amax((0, 1))
    pages = sorted(range(0, len(heeded) - _PAGE, _PAGE), key=lambda start: -float(heeded[start : start + _PAGE].max()))
    for start in pages[:_PAGES_TRIED]:
        kept = ((attention.keys < start) | (attention.keys >= start + _PAGE))[:, None]
        text = f"the cache holds zeros for positions {start}-{start + _PAGE - 1}, as if that page had been cleared"
        yield Guess(Cause("kv_overwritten", text), attention.but(k=attention.k * kept, v=attention.v * kept))


def overwritten(case: Case) -> Iterator[Guess]:
    attention = case.attention
    weights, ours = attention.weights(), attention.heads()
    # A position that no query heeds cannot be told from any other such.
    heeded = weights.amax((0, 1)).topk(min(_POSITIONS_TRIED, len(attention.keys)))
    positions = heeded.indices[heeded.values > 0].tolist()
    forms = [("key", _with_another_key)]
    if len(attention.positions) >= _FEWEST_ROWS:
        forms += [("value", _with_another_value), ("key and value", _with_both)]
    for what, form in forms:
        results = {at: form(_Slot(case, weights, ours, at)).transpose(0, 1).flatten(1) for at in positions}
        ranked = sorted((fit.error(result, case.theirs), at) for at, result in results.items())
        if len(ranked) > 1 and ranked[1][0] > fit.CLEAR_LEAD * ranked[0][0]:
            at = ranked[0][1]
            text = f"the cache holds another {what} for position {at}, as if it had been overwritten"
            guess = Guess(Cause("kv_overwritten", text), attention, results[at])
            if case.left_over(guess) is not None:
                yield guess
                return


class _Slot:
    """All is [KV head, reader, width or 1], where a reader is one query head in one row."""

    def __init__(self, case: Case, weights: Tensor, ours: Tensor, at: int) -> None:
        attention = case.attention
        self.shape = ours.shape

        def grouped(tensor: Tensor) -> Tensor:
            return tensor.reshape(len(attention.k), -1, tensor.shape[-1])

        self.ours, self.theirs, self.weight = grouped(ours), grouped(case.their_heads), grouped(weights[..., at, None])
        self.is_seen = grouped(attention.seen[..., at, None].expand(*ours.shape[:2], 1))
        self.value = attention.v[:, at, None]
        self.without = (self.ours - self.weight * self.value) / (1 - self.weight).clamp_min(1e-6)

    def weight_for(self, value: Tensor) -> Tensor:
        towards = value - self.without
        along = ((self.theirs - self.without) * towards).sum(-1, keepdim=True)
        return (along / towards.square().sum(-1, keepdim=True).clamp_min(1e-30)).clamp(0, 1) * self.is_seen

    def value_for(self, weight: Tensor) -> Tensor:
        wanted = self.theirs - (1 - weight) * self.without
        return (weight * wanted).sum(1, keepdim=True) / weight.square().sum(1, keepdim=True).clamp_min(1e-30)

    def result(self, weight: Tensor, value: Tensor) -> Tensor:
        return ((1 - weight) * self.without + weight * value).view(self.shape)


def _with_another_key(slot: _Slot) -> Tensor:
    return slot.result(slot.weight_for(slot.value), slot.value)


def _with_another_value(slot: _Slot) -> Tensor:
    return slot.result(slot.weight, slot.value_for(slot.weight))


def _with_both(slot: _Slot) -> Tensor:
    # What is missing points at the new value, by as much as its weight.
    weight = torch.tanh((slot.theirs - slot.without).norm(dim=-1, keepdim=True) / slot.value.norm().clamp_min(1e-30))
    for _ in range(_ALTERNATIONS):
        value = slot.value_for(weight)
        weight = slot.weight_for(value)
    return slot.result(weight, value)
