"""Summarises a model's weights when it is attached.

That is done before the program goes on. Loaders and optimisers write through `.data`, which no version counter sees, so
a reader on another thread could summarise half of the old weight and half of the new.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from .._native import Tap, record_small_weights, record_weight
from .._recording.hooks import Weight
from . import tree
from .backends import has_private_format
from .deferred import Deferred
from .rows import row_blocks

_QUEUED_BYTES = 32 << 20
"""This much of a model on the host is copied into the queue, for the writer to summarise."""
_BLOCK_BYTES = 1 << 20
"""The GIL is held while a block is copied, which takes about 0.1 ms."""


def record_weights(tap: Tap, weights: Sequence[tree.NamedWeight]) -> None:
    with torch._C.DisableTorchFunction():
        others, allowance = record_small_weights(tap, weights, _QUEUED_BYTES)
        for weight in (part for other in others for part in _stored_parts(Weight(*other))):
            if isinstance(weight.tensor, Deferred):
                # A stack of experts is left out, since only those that are chosen are to be read.
                if weight.tensor.ndim != 3 or weight.tensor.nbytes <= _BLOCK_BYTES:
                    _record_in_blocks(tap, weight._replace(tensor=weight.tensor.load().cpu()))
            elif not _is_plain_host_tensor(weight.tensor):
                # To read a weight in a private format, the device would need room for all of it again.
                record_weight(tap, weight, () if has_private_format(weight.tensor) else None)
            elif weight.tensor.nbytes <= allowance:
                allowance -= weight.tensor.nbytes
                record_weight(tap, weight)
            elif tap.live:
                _record_in_blocks(tap, weight)
    tap.ship()


def _record_in_blocks(tap: Tap, weight: Weight) -> None:
    record_weight(tap, weight, row_blocks(weight.tensor.detach(), _BLOCK_BYTES // weight.tensor.element_size()))


def _stored_parts(weight: Weight) -> Iterator[Weight]:
    """A quantised weight of torchao's passes for a float tensor, and holds its integers and their scales inside."""
    tensor = weight.tensor
    if not hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "_local_tensor"):
        yield weight
        return
    names, _ = tensor.__tensor_flatten__()
    for name in names:
        yield from _stored_parts(weight._replace(name=f"{weight.name}.{name}", tensor=getattr(tensor, name)))


def _is_plain_host_tensor(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or not weight.is_cpu or weight.layout != torch.strided or weight.is_nested:
        return False
    is_broadcast = 0 in weight.stride()
    return type(weight.detach()) is Tensor and not is_broadcast
