"""How much error healthy quantisation makes in each product of a replay.

That differs tenfold between the products of one model, with their outliers and with how far their terms cancel. So
the reference quantises each product itself, in each of the usual ways, and the way that fits all layers best counts.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .deferred import Deferred
from .replaced import Replaced

_GROUP = 128
_MOST_ROWS = 256
"""Of each product's input, over the whole run."""
_WAYS = ("weights alone", "a scale for each token", "one scale for all tokens")
_USUAL_WAY = 1
_LARGEST_MISFIT = 1.5
"""A way fits if the typical product's error is within this factor of what it gives."""


def _to_integers(x: Tensor, largest: Tensor, levels: int) -> Tensor:
    step = largest.clamp_min(1e-30) / levels
    return (x / step).round() * step


def _stored(x: Tensor, precision: str, *, by_row: bool = True) -> Tensor:
    largest = x.abs().amax(-1, keepdim=True) if by_row else x.abs().max()
    if precision == "fp8":
        scale = largest.clamp_min(1e-30) / torch.finfo(torch.float8_e4m3fn).max
        return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale
    return _to_integers(x, largest, 127)


def _stored_weight(weight: Tensor, precision: str) -> Tensor:
    if precision != "int4":
        return _stored(weight, precision)
    groups = torch.unflatten(weight, 1, (-1, math.gcd(weight.shape[1], _GROUP)))
    return _to_integers(groups, groups.abs().amax(-1, keepdim=True), 7).flatten(1)


class Quantisation:
    def __init__(self, modules: Mapping[str, nn.Module], precisions: Mapping[str, str]) -> None:
        """`precisions` are those of the target's quantised modules."""
        self._modules, self._precisions = modules, precisions
        self._input: tuple[str, Tensor] | None = None
        self._squares: dict[str, Tensor] = {}
        """For each of those, sums over rows: of 1, of the target's squared error, and of each way's."""
        self._rows: dict[str, int] = {}

    def see(self, value: Replaced) -> None:
        if value.slot == "input.0":
            self._input = value.path, value.theirs
        precision, module = self._precisions.get(value.maker), self._modules.get(value.path)
        weight = getattr(module, "weight", None)
        if not (precision and self._input and self._input[0] == value.path and value.slot == "output"):
            return
        if not isinstance(weight, Tensor) or weight.ndim != 2 or not self._input[1].is_floating_point():
            return
        x, ours, theirs = (it.detach().flatten(0, -2).float() for it in (self._input[1], value.ours, value.theirs))
        rows = (ours != theirs).any(-1).nonzero().flatten()[: _MOST_ROWS - self._rows.get(value.path, 0)]
        if not len(rows) or len(x) != len(ours):
            return
        self._rows[value.path] = self._rows.get(value.path, 0) + len(rows)
        weight = (weight.load() if isinstance(weight, Deferred) else weight.detach()).float()
        weight = weight if isinstance(module, nn.Linear) else weight.T
        if weight.shape != (ours.shape[1], x.shape[1]):
            return
        x, stored = x[rows], _stored_weight(weight, precision)
        inputs = (x, _stored(x, precision), _stored(x, precision, by_row=False))
        differences = [theirs[rows] - ours[rows], *(given @ stored.T - x @ weight.T for given in inputs)]
        errors = torch.stack(differences).norm(dim=-1) / ours[rows].norm(dim=-1).clamp_min(1e-30)
        sums = torch.cat([torch.tensor([len(rows)]), errors.nan_to_num(1.0).clamp_max(1.0).square().sum(-1).cpu()])
        self._squares[value.maker] = self._squares.get(value.maker, 0) + sums

    def expected(self) -> dict[str, float]:
        """The relative error of a row, by the target's module."""
        errors = {name: (sums[1:] / sums[0]).sqrt().clamp_min(1e-9).tolist() for name, sums in self._squares.items()}
        if not errors:
            return {}
        ratios = [[math.log(seen / ways[way]) for seen, *ways in errors.values()] for way in range(len(_WAYS))]
        misfits = [statistics.median(map(abs, of_way)) for of_way in ratios]
        fits = min(misfits) < math.log(_LARGEST_MISFIT)
        way = misfits.index(min(misfits)) if fits else _USUAL_WAY
        # Calibration and smaller groups do better than plain rounding. A fault in every layer must not set the norm.
        factor = math.exp(statistics.median(ratios[way])) if fits else 1.0
        return {name: factor * ways[way] for name, (_, *ways) in errors.items()}
