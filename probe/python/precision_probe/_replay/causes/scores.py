"""Mistakes in attention's scores and heads."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from . import fit
from .case import Case, Guess
from .fit import Cause, short
from .kernel import Attention

_WORTH_TELLING = 0.1
"""A scale of the cache must be this far from 1, for the keys and for the values."""


def scale(case: Case) -> Iterator[Guess]:
    right = case.attention.scale
    factor = fit.best_factor(lambda factor: case.error(case.attention.but(scale=right * factor)), 1 / 64, 64)
    text = f"attention scales its scores by {short(right * factor)}, which is {short(factor)} times the model's"
    yield Guess(Cause("attention_scale", f"{text} {short(right)}"), case.attention.but(scale=right * factor))


def _gain(case: Case, attention: Attention) -> float:
    result = attention.result()
    return float(((result * case.theirs).sum(-1) / result.square().sum(-1).clamp_min(1e-30)).mean())


def gain(case: Case) -> Iterator[Guess]:
    """It is here so that no other guess is taken for it."""
    yield Guess(None, case.attention.but(v=case.attention.v * _gain(case, case.attention)))


def kv_scales(case: Case) -> Iterator[Guess]:
    def scaled(of_keys: float) -> Attention:
        attention = case.attention.but(k=case.attention.k * of_keys)
        return attention.but(v=attention.v * _gain(case, attention))

    of_keys = fit.best_factor(lambda factor: case.error(scaled(factor)), 1 / 256, 256)
    of_values = _gain(case, case.attention.but(k=case.attention.k * of_keys))
    if min(abs(of_keys - 1), abs(of_values - 1)) > _WORTH_TELLING and of_values > 0:
        text = f"the keys are {short(of_keys)} times and the values {short(of_values)} times what they should be"
        cause = Cause("kv_scale", f"{text}, as if the KV cache's scales were ignored")
        yield Guess(cause, scaled(of_keys), cache_dtype=torch.float8_e4m3fn)


def soft_cap(case: Case) -> Iterator[Guess]:
    if cap := case.attention.cap:
        text = f"attention leaves out the soft cap of {short(cap)} on its scores"
        yield Guess(Cause("attention_soft_cap", text), case.attention.but(cap=None))


def sink(case: Case) -> Iterator[Guess]:
    if case.attention.sinks is not None:
        text = "attention leaves its sinks out of the softmax"
        yield Guess(Cause("attention_sink", text), case.attention.but(sinks=None))


def heads(case: Case) -> Iterator[Guess]:
    attention = case.attention
    k, v = attention.k, attention.v
    with_each = (attention.but(k=k[head, None], v=v[head, None]).heads() for head in range(len(k)))
    read = torch.stack([(result - case.their_heads).square().sum((1, 2)) for result in with_each]).argmin(0)
    right = attention.for_each_head(torch.arange(len(k)))
    if wrong := (read != right).nonzero().flatten().tolist():
        first = wrong[0]
        text = (
            f"{len(wrong)} of {len(read)} query heads read another KV head than their own: "
            f"head {first} reads {int(read[first])} in the place of {int(right[first])}"
        )
        yield Guess(Cause("attention_heads", text), attention.but(k=k[read], v=v[read]))
