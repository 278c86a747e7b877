"""The format's statistics and sketch, computed on the tensor's device, in float32 and without a sync."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._native import negated_columns, negated_folds
from . import pinned

SCRATCH_ELEMENTS = 1 << 22
"""Tensors are reduced in tiles of at most this many elements, which caps the device memory that we take."""
_BUCKETS = 64
_FEWEST_SIGNS = 1 << 18


class Signs:
    """The sketch's signs, uploaded once for each stream: another stream could read them before they arrive."""

    def __init__(self) -> None:
        self._tables: dict[Hashable, Tensor] = {}

    def get(self, negated: Callable[[int], bytes], count: int, like: Tensor, stream: Hashable) -> Tensor:
        table = self._tables.get((negated, stream))
        if table is None or table.numel() < count:
            flags = bytearray(negated(max(count, _FEWEST_SIGNS)))
            host = pinned.pinned_bytes(len(flags)).copy_(torch.frombuffer(flags, dtype=torch.uint8))
            uploaded = like.new_empty(len(flags), dtype=torch.uint8).copy_(host, non_blocking=True)
            table = self._tables[negated, stream] = 1 - 2 * uploaded.float()
        return table[:count]


def summarize(tensor: Tensor, groups: int, mask_limit: float, signs: Signs, stream: Hashable) -> Tensor:
    """Returns the bytes that `Delivery.complete` reads: counts, then min, max and sum, then the sketch."""
    width = tensor.shape[-1] if tensor.dim() else 1
    rows, buckets = tensor.reshape(-1, width), min(width, _BUCKETS)
    column_signs = signs.get(negated_columns, width, tensor, stream)
    fold_signs = signs.get(negated_folds, math.ceil(len(rows) / groups), tensor, stream)
    sketch = tensor.new_zeros((groups, 1 + buckets), dtype=torch.float32)
    counts, moments = [], []
    for row_range, column_range in _tiles(len(rows), width, groups):
        tile = rows[row_range, column_range].float()
        nan, pos_inf, neg_inf, masked = tile != tile, tile == math.inf, tile == -math.inf, tile <= mask_limit
        special = nan | pos_inf | masked
        ordinary = tile.masked_fill(special, 0.0)
        counts.append(torch.stack([nan, pos_inf, neg_inf, masked & ~neg_inf]).sum((1, 2)))
        least, most = tile.masked_fill(special, math.inf).min(), tile.masked_fill(special, -math.inf).max()
        moments.append(torch.stack([least, most, ordinary.sum()]))

        signed = ordinary.masked_fill(masked, -1.0) * column_signs[column_range]
        sums = pad(signed, (0, -tile.shape[1] % buckets)).reshape(len(tile), -1, buckets).sum(1)
        fold, group = divmod(row_range.start, groups)
        touched = min(len(tile), groups)
        by_fold = _by_fold(sums, touched)
        sketch[group : group + touched, 1:] += (by_fold * fold_signs[fold : fold + len(by_fold), None, None]).sum(0)
        sketch[group : group + touched, :1] += _by_fold(ordinary.square().sum(1, keepdim=True), touched).sum(0)
    sketch[:, 0].sqrt_()
    tiles = torch.stack(moments)
    head = torch.stack([tiles[:, 0].min(), tiles[:, 1].max(), tiles[:, 2].sum()])
    largest = torch.finfo(torch.float32).max
    floats = torch.cat([head, sketch.flatten()]).clamp(-largest, largest)
    return torch.cat([torch.stack(counts).sum(0).view(torch.uint8), floats.view(torch.uint8)])


def _by_fold(values: Tensor, groups: int) -> Tensor:
    return pad(values, (0, 0, 0, -len(values) % groups)).reshape(-1, groups, values.shape[1])


def _tiles(rows: int, width: int, groups: int) -> Iterator[tuple[slice, slice]]:
    """A tile's rows are whole folds or a part of one fold, and its columns start at a multiple of the buckets."""
    columns = min(width, SCRATCH_ELEMENTS)
    height = max(1, SCRATCH_ELEMENTS // columns)
    band = max(groups, height // groups * groups)
    for first in range(0, rows, band):
        for top in range(first, min(first + band, rows), height):
            for left in range(0, width, columns):
                yield slice(top, min(top + height, first + band)), slice(left, left + columns)
