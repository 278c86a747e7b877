"""What the arguments of a model's call say about its batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .backends import has_streams

_ROW_FOR_EACH_TOKEN = ("inputs_embeds", "positions", "input_ids")
"""In this order, since a multimodal model's ids may be shorter than its padded batch."""


def token_rows(args: Sequence[Any], kwargs: Mapping[str, Any], *, is_captured: bool) -> int | None:
    """The rows of a flat batch, or of a batch with one token for each request.

    Outside a graph, floats that go in by position say nothing: they may be the patches of an image.
    """
    for name in _ROW_FOR_EACH_TOKEN:
        if isinstance(given := kwargs.get(name), Tensor):
            return given.shape[-1] if name == "positions" and given.dim() else _rows_of(given)
    if args and isinstance(first := args[0], Tensor) and (is_captured or not first.is_floating_point()):
        return _rows_of(first)
    return None


def _rows_of(tensor: Tensor) -> int | None:
    sizes = tensor.shape[:-1] if tensor.is_floating_point() else tensor.shape
    longer_than_one = [size for size in sizes if size != 1]
    if not sizes or len(longer_than_one) > 1:
        return None
    return longer_than_one[0] if longer_than_one else 1


def tokens(kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The arguments that say which token each row holds, if there are ids among them."""
    names = ("input_ids", "attention_mask", "position_ids", "positions")
    given = {name: value for name in names if isinstance(value := kwargs.get(name), Tensor) and value.dim() <= 2}
    return given if "input_ids" in given else {}


def device_inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    tensors = (value for value in (*args, *kwargs.values()) if type(value) is Tensor and not value.is_cpu)
    return [tensor for tensor in tensors if tensor.layout == torch.strided and has_streams(tensor.device)]
