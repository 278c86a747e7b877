"""Summarises a model's weights when it is attached, and keeps the slow part of that off the engine's thread."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from .._native import Tap, record_small_weights, record_weight
from .._recording.hooks import Weight
from . import tree
from .arena import has_private_format
from .deferred import Deferred
from .forward import version_of
from .rows import row_blocks

_AT_ONCE_BYTES = 32 << 20
"""This much of a model on the host is summarised on the spot, in some 20 ms."""
_BLOCK_BYTES = 1 << 20
"""The GIL is held while a block is copied, which takes about 0.1 ms."""


class WeightRecorder:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._threads: deque[threading.Thread] = deque()

    def add(self, weights: Sequence[tree.NamedWeight]) -> None:
        later: list[tuple[Weight, int]] = []
        with torch._C.DisableTorchFunction():
            others, allowance = record_small_weights(self._tap, weights, _AT_ONCE_BYTES)
            for weight in (part for other in others for part in _stored_parts(Weight(*other))):
                if isinstance(weight.tensor, Deferred):
                    self._add_deferred(weight)
                    continue
                host_tensor = _plain_host_tensor(weight.tensor)
                if host_tensor is None:
                    # To read a weight in a private format, the device would need room for all of it again.
                    record_weight(self._tap, weight, () if has_private_format(weight.tensor) else None)
                elif host_tensor.nbytes <= allowance:
                    allowance -= host_tensor.nbytes
                    record_weight(self._tap, weight)
                else:
                    later.append((weight._replace(tensor=host_tensor), version_of(host_tensor)))
        self._tap.ship()
        if later:
            thread = threading.Thread(target=self._record, args=(deque(later),), name="probe-weights", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _add_deferred(self, weight: Weight) -> None:
        """A stack of experts is left out, since only those that are chosen are to be read."""
        if weight.tensor.ndim != 3 or weight.tensor.nbytes <= _BLOCK_BYTES:
            loaded = weight.tensor.load().cpu()
            record_weight(
                self._tap, weight._replace(tensor=loaded), row_blocks(loaded, _BLOCK_BYTES // loaded.itemsize)
            )

    def wait(self) -> None:
        while self._threads:
            self._threads.popleft().join()

    def _record(self, weights: deque[tuple[Weight, int]]) -> None:
        while weights and self._tap.live:
            weight, version = weights.popleft()
            record_weight(self._tap, weight, _rows_while_unchanged(weight.tensor, version))


def _stored_parts(weight: Weight) -> Iterator[Weight]:
    """A quantised weight of torchao's passes for a float tensor, and holds its integers and their scales inside."""
    tensor = weight.tensor
    if not hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "_local_tensor"):
        yield weight
        return
    names, _ = tensor.__tensor_flatten__()
    for name in names:
        yield from _stored_parts(weight._replace(name=f"{weight.name}.{name}", tensor=getattr(tensor, name)))


def _plain_host_tensor(weight: Tensor) -> Tensor | None:
    """An alias, which keeps the weight's present memory whatever is assigned to it later."""
    if nn.parameter.is_lazy(weight) or not weight.is_cpu or weight.layout != torch.strided or weight.is_nested:
        return None
    alias = weight.detach()
    is_broadcast = 0 in alias.stride()
    return alias if type(alias) is Tensor and not is_broadcast else None


def _rows_while_unchanged(tensor: Tensor, version: int) -> Iterator[Tensor]:
    """A summary of half the old weight and half the new would differ from any other run's."""
    for block in row_blocks(tensor, _BLOCK_BYTES // tensor.element_size()):
        if version_of(tensor) != version:
            return
        yield block
