"""Mistakes in the rotation of q and k.

The reference does not say how it pairs its channels, so each mistake is tried under both layouts. It is also tried
from the first wrong token on, since a decoding kernel finds the earlier keys in its cache as they should be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import fit
from .case import Case, Guess
from .fit import Cause, short
from .kernel import Attention

_LAYOUTS = {False: "the two halves of a head", True: "neighbouring channels"}
_NEAR_OFFSETS = range(-8, 9)


class _Rope(NamedTuple):
    frequencies: Tensor
    is_interleaved: bool
    is_at_the_end: bool
    """Of a head, where it turns only some of the channels."""

    def turn(self, x: Tensor, positions: Tensor) -> Tensor:
        width = 2 * len(self.frequencies)
        first = x.shape[-1] - width if self.is_at_the_end else 0
        middle, stride = (first + 1, 2) if self.is_interleaved else (first + width // 2, 1)
        a, b = slice(first, first + stride * width // 2, stride), slice(middle, first + width, stride)
        angles = positions[:, None] * self.frequencies
        cos, sin, turned = angles.cos().float(), angles.sin().float(), x.clone()
        turned[..., a], turned[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
        return turned


class _Unturned:
    """q and k before the rope, if that is the model's."""

    def __init__(self, attention: Attention, rope: _Rope, start: int) -> None:
        self.rope, self.start, self._attention = rope, start, attention
        self._q, self._k = rope.turn(attention.q, -attention.positions), rope.turn(attention.k, -attention.keys)

    def turned(self, rope: _Rope, place: Callable[[Tensor], Tensor] = torch.clone) -> Attention:
        attention, start = self._attention, self.start
        k = torch.cat([attention.k[:, :start], rope.turn(self._k[:, start:], place(attention.keys[start:]))], 1)
        return attention.but(q=rope.turn(self._q, place(attention.positions)), k=k)

    def told(self, kind: str, text: str) -> Cause:
        return Cause(kind, f"from position {self.start} on, {text}" if self.start else text)


@functools.lru_cache(maxsize=1)
def _readings(case: Case) -> list[_Unturned]:
    frequencies, head = case.attention.frequencies, case.attention.q.shape[-1]
    if frequencies is None or not 4 <= 2 * len(frequencies) <= head:
        return []
    ends = (False, True) if 2 * len(frequencies) < head else (False,)
    ropes = [_Rope(frequencies, is_interleaved, at_end) for is_interleaved in _LAYOUTS for at_end in ends]
    return [_Unturned(case.attention, rope, start) for start in sorted({0, case.first_wrong}) for rope in ropes]


def _base(frequencies: Tensor) -> float:
    """Scaled ropes leave their highest frequencies alone, or scale them alike."""
    return float((frequencies[0] / frequencies[1]) ** len(frequencies))


def _of_base(base: float, pairs: int) -> Tensor:
    return base ** -(torch.arange(pairs, dtype=torch.float64) / max(pairs, 1))


def layout(case: Case) -> Iterator[Guess]:
    for plain in _readings(case):
        own = plain.rope.is_interleaved
        text = f"the rope pairs {_LAYOUTS[not own]}, where the model pairs {_LAYOUTS[own]}"
        yield Guess(plain.told("rope_layout", text), plain.turned(plain.rope._replace(is_interleaved=not own)))


def width(case: Case) -> Iterator[Guess]:
    head = case.attention.q.shape[-1]
    for plain in _readings(case):
        own = plain.rope.frequencies
        for pairs in sorted({0, head // 8, head // 4, 3 * head // 8, head // 2, len(own) // 2} - {len(own)}):
            text = f"the rope turns {2 * pairs or 'none'} of a head's channels, where the model turns {2 * len(own)}"
            for frequencies in (_of_base(_base(own), pairs), own[:pairs]):
                yield Guess(plain.told("rope_width", text), plain.turned(plain.rope._replace(frequencies=frequencies)))


def base(case: Case) -> Iterator[Guess]:
    for plain in _readings(case):
        own, right = plain.rope.frequencies, _base(plain.rope.frequencies)

        def with_base(base: float, plain: _Unturned = plain, pairs: int = len(own)) -> Attention:
            return plain.turned(plain.rope._replace(frequencies=_of_base(base, pairs)))

        if not _of_base(right, len(own)).allclose(own, rtol=1e-3, atol=0):
            yield Guess(plain.told("rope_base", "the rope leaves out the model's scaling"), with_base(right))
        found = fit.best_factor(lambda base: case.error(with_base(base)), 1e2, 1e8, steps=48)
        text = (
            f"the rope's base is about {float(f'{found:.2g}'):,.0f}, where the model's is {float(f'{right:.3g}'):,.0f}"
        )
        yield Guess(plain.told("rope_base", text), with_base(found))


def positions(case: Case) -> Iterator[Guess]:
    for plain in _readings(case):
        start, rope = plain.start, plain.rope
        for factor in (1 / 8, 1 / 4, 1 / 2, 2, 4, 8):
            text = f"the rope's positions are {short(factor)} times what they should be"
            yield Guess(plain.told("rope_base", text), plain.turned(rope, torch.tensor(factor).mul))
        if not start:
            continue
        for offset in sorted({*_NEAR_OFFSETS, -start, start} - {0}):
            text = f"the rope's positions are {abs(offset)} too {'high' if offset > 0 else 'low'}"
            yield Guess(plain.told("rope_offset", text), plain.turned(rope, torch.tensor(offset).add))
        text = f"the rope's position stays at {start - 1}"
        yield Guess(plain.told("rope_offset", text), plain.turned(rope, torch.tensor(start - 1).minimum))
    # Where all is turned too far, nothing changes. So an offset from the start is one of the queries alone.
    for rope in (plain.rope for plain in _readings(case) if not plain.start):
        for offset in filter(None, _NEAR_OFFSETS):
            text = f"the rope's positions are {abs(offset)} too {'high' if offset > 0 else 'low'} for the queries"
            q = rope.turn(case.attention.q, torch.full_like(case.attention.positions, offset))
            yield Guess(Cause("rope_offset", text), case.attention.but(q=q))
