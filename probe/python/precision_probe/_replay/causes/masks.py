"""Mistakes in which keys a query sees."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from . import fit
from .case import Case, Guess
from .fit import Cause

_ROWS_SCANNED = 4


def _best_count(case: Case, order: Tensor) -> int:
    """`order` is [query, key]: each key's place in a line, or -1. Returns how many of the line fit best."""
    attention, count = case.attention, len(case.attention.keys)
    scores, values, costs = attention.scores().double(), attention.for_each_head(attention.v), torch.zeros(count)
    for row in range(len(order))[-_ROWS_SCANNED:]:
        keys = order[row].argsort()[int((order[row] < 0).sum()) :]
        if not len(keys):
            continue
        largest = scores[:, row, keys].amax(-1, keepdim=True)
        weights = (scores[:, row, keys] - largest).exp()
        totals = weights.cumsum(1) + (0 if attention.sinks is None else (attention.sinks[:, None] - largest).exp())
        results = (weights[..., None] * values[:, keys]).cumsum(1) / totals[..., None].clamp_min(1e-300)
        cost = (results - case.their_heads[:, row, None]).square().sum((0, 2)) / case.theirs[row].square().sum()
        # The line begins at some place, and a longer one than there are keys sees them all.
        costs += cost[(torch.arange(count) - order[row, keys[0]]).clamp(0, len(keys) - 1)].float()
    return int(costs.nan_to_num(float("inf")).argmin()) + 1


def window(case: Case) -> Iterator[Guess]:
    attention, distances = case.attention, case.attention.distances
    if not attention.is_causal:
        return
    is_causal = distances >= 0
    if (is_causal & ~attention.seen).any():
        own = int(attention.seen.sum(-1).max())
        text = f"attention sees all earlier tokens, where the model has a window of {own}"
        yield Guess(Cause("attention_window", text), attention.seeing(is_causal))
    size = _best_count(case, distances.clamp_min(-1))
    # One query cannot tell a window from a text whose start is lost.
    if size > 1 and len(distances) > 1:
        text = f"attention sees only a window of the last {size} tokens"
        yield Guess(Cause("attention_window", text), attention.seeing(is_causal & (distances < size)))


def edges(case: Case) -> Iterator[Guess]:
    attention, distances = case.attention, case.attention.distances
    if not attention.is_causal:
        yield Guess(Cause("attention_mask", "attention is causal, and should not be"), attention.seeing(distances >= 0))
        return
    masks = {
        "each token sees the next one too": attention.seen | (distances == -1),
        "no token sees itself": attention.seen & (distances != 0),
        "each token sees only itself": distances == 0,
    }
    for text, seen in masks.items():
        yield Guess(Cause("attention_mask", f"the mask is wrong: {text}"), attention.seeing(seen))


def stretch(case: Case) -> Iterator[Guess]:
    """Every query sees the keys up to one position, or from one on."""
    attention, keys = case.attention, case.attention.keys
    end = _best_count(case, keys.expand(len(attention.positions), -1))
    if end > int(attention.positions[0]) + 1 and attention.is_causal:
        text = f"attention has no causal mask: each token sees all {end} tokens, the later ones too"
    else:
        text = f"the mask is wrong: no token sees a key from position {end} on"
    yield Guess(Cause("attention_mask", text), attention.seeing(keys < end))
    yield Guess(Cause("attention_mask", text), attention.seeing(attention.seen & (keys < end)))

    start = len(keys) - _best_count(case, torch.where(attention.seen[0], len(keys) - 1 - keys, -1))
    if start > 0 and len(attention.positions) > 1:
        text = f"the mask is wrong: no token sees a key before position {start}"
        yield Guess(Cause("attention_mask", text), attention.seeing(attention.seen & (keys >= start)))


def empty_slots(case: Case) -> Iterator[Guess]:
    """A key of zeros has a score of 0 and adds no value, just as a sink does."""
    attention = case.attention
    if attention.sinks is None:
        one = torch.ones(len(attention.q))
        count = round(fit.best_factor(lambda count: case.error(attention.but(sinks=(one * count).log())), 1, 1 << 16))
        text = f"the mask is wrong: attention also sees about {count} empty slots, whose keys and values are zero"
        yield Guess(Cause("attention_mask", text), attention.but(sinks=(one * count).log()))
