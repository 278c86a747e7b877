"""The format's statistics and sketch, computed on the tensor's device, in float32 and without a sync."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._native import negated_columns, negated_folds
from . import graphs
from .pinned import pinned_bytes
from .rows import row_blocks

SCRATCH_ELEMENTS = 1 << 22
"""Tensors are reduced in tiles of at most this many elements, which caps the device memory that we take."""
_BUCKETS = 64
_FEWEST_SIGNS = 1 << 18
_FLOAT8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_COUNTS, _SUM, _SQUARES, _SKETCH = slice(0, 5), slice(5, 6), slice(6, 7), slice(7, None)
"""The columns of the totals that are kept for each group of rows."""
_PEAKS = 3


class Reducer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._signs: dict[Callable[[int], bytes], list[Tensor]] = {negated_columns: [], negated_folds: []}
        """The longest table comes last. A graph may still read the shorter ones."""
        self._float8_values: dict[torch.dtype, Tensor] = {}
        # Nothing can be uploaded during a capture, so it is done now. A device without the memory makes no summaries.
        with contextlib.suppress(RuntimeError):
            for dtype in _FLOAT8_TYPES:
                every_value = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
                self._float8_values[dtype] = self._upload(every_value)
            for negated in self._signs:
                self._signs_of(negated, _FEWEST_SIGNS)

    def summarize(self, tensor: Tensor, groups: int, mask_limit: float) -> Tensor:
        """For each group of rows: five counts, the minimum, the maximum, the lowest bit, the sum, norm and buckets."""
        width = tensor.shape[-1] if tensor.dim() else 1
        totals = torch.zeros(groups, _SKETCH.start + min(width, _BUCKETS), dtype=torch.float32, device=self._device)
        peaks = totals.new_full((groups, _PEAKS), -math.inf)
        first_row = 0
        for block in row_blocks(tensor, SCRATCH_ELEMENTS):
            rows = block.reshape(-1, width)
            for left in range(0, width, SCRATCH_ELEMENTS):
                tile = self._as_float32(rows[:, left : left + SCRATCH_ELEMENTS])
                signs = self._signs_of(negated_columns, width)[left : left + SCRATCH_ELEMENTS]
                of_rows = _reduce_rows(tile, signs, min(width, _BUCKETS), mask_limit)
                self._add_to_groups(totals, peaks, *of_rows, first_row)
            first_row += len(rows)
        # The minimum and the lowest bit were negated.
        peaks[:, ::2].neg_()
        figures = [totals[:, _COUNTS], peaks, totals[:, _SUM], totals[:, _SQUARES].sqrt()]
        largest = torch.finfo(torch.float32).max
        return torch.cat([*figures, totals[:, _SKETCH]], 1).clamp(-largest, largest).flatten()

    def _add_to_groups(self, totals: Tensor, peaks: Tensor, row_totals: Tensor, row_peaks: Tensor, first: int) -> None:
        groups, count = len(totals), len(row_totals)
        fold, group = divmod(first, groups)
        if first + count > groups:
            margins = (0, 0, group, -(group + count) % groups)
            row_totals = pad(row_totals, margins).view(-1, groups, totals.shape[1])
            end = fold + len(row_totals)
            row_totals[:, :, _SKETCH].mul_(self._signs_of(negated_folds, end)[fold:end, None, None])
            row_totals = row_totals.sum(0)
            row_peaks = pad(row_peaks, margins, value=-math.inf).view(-1, groups, _PEAKS).amax(0)
        else:
            totals, peaks = totals[first : first + count], peaks[first : first + count]
        totals.add_(row_totals)
        torch.maximum(peaks, row_peaks, out=peaks)

    def _as_float32(self, tile: Tensor) -> Tensor:
        # Ascend refuses to cast float8.
        if tile.dtype in _FLOAT8_TYPES:
            return self._float8_values[tile.dtype][tile.view(torch.uint8).long()]
        return tile.float()

    def _signs_of(self, negated: Callable[[int], bytes], count: int) -> Tensor:
        tables = self._signs[negated]
        if not tables or len(tables[-1]) < count:
            flags = torch.frombuffer(bytearray(negated(1 << (count - 1).bit_length())), dtype=torch.uint8)
            tables.append(self._upload(1 - 2 * flags.float()))
        return tables[-1][:count]

    def _upload(self, values: Tensor) -> Tensor:
        if graphs.is_any_being_captured():
            raise RuntimeError("the tensor is too large to be summarised inside a graph")
        pinned = pinned_bytes(4 * len(values)).view(torch.float32).copy_(values)
        return pinned.to(self._device, non_blocking=True)


def _reduce_rows(tile: Tensor, signs: Tensor, buckets: int, mask_limit: float) -> tuple[Tensor, Tensor]:
    """Each row's totals; and its peaks, which are its negated minimum, its maximum and its negated lowest bit."""
    masked = tile <= mask_limit
    kinds = torch.stack([tile != tile, tile == math.inf, tile == -math.inf, masked, tile == 0], 1)
    special = kinds[:, :-1].any(1)
    ordinary = tile.masked_fill(special, 0.0)
    # No bit of the mantissa of 1 is set, so it stands for the elements that do not count.
    bits = tile.masked_fill(kinds.any(1), 1.0).view(torch.int32)
    peaks = [
        -tile.masked_fill(special, math.inf).amin(1),
        tile.masked_fill(special, -math.inf).amax(1),
        -(bits & -bits).float().amin(1),
    ]
    # A product with a matrix of signs would be one op, but TF32 and HF32 would round its factors.
    signed = ordinary.masked_fill(masked, -1.0) * signs
    if short := -tile.shape[1] % buckets:
        signed = pad(signed, (0, short))
    totals = [
        kinds.sum(2, dtype=torch.float32),
        ordinary.sum(1, keepdim=True),
        ordinary.square().sum(1, keepdim=True),
        signed.reshape(len(tile), -1, buckets).sum(1),
    ]
    return torch.cat(totals, 1), torch.stack(peaks, 1)
