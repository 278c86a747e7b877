"""Cuts a tensor into blocks of whole rows without copying it, however it is strided."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor


def row_blocks(tensor: Tensor, most_elements: int) -> Iterator[Tensor]:
    """Views, in row-major order. Only a lone row can be larger than `most_elements`."""
    if tensor.dim() <= 1 or tensor.numel() <= most_elements:
        yield tensor
        return
    at_once = most_elements // (tensor.numel() // len(tensor))
    for start in range(0, len(tensor), max(at_once, 1)):
        if at_once:
            yield tensor[start : start + at_once]
        else:
            yield from row_blocks(tensor[start], most_elements)
