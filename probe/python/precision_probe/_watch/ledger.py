"""Notes a checksum for each layer of each page of a cache that is written or read."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._messages import say
from .._native import NOT_IN_LEDGER, Tap
from . import notes

_Result = TypeVar("_Result")

_CHUNK_BYTES = 32 << 20
"""Pages are copied before they are added up. This bounds the device memory that it takes."""
_PARTS = 16
"""A page is added up in parts, each with its own factor, so that heads or tokens in another order show too."""


class Access(enum.IntEnum):
    WRITTEN = 0
    READ = 1
    LOADED = 2
    """Read for the first time by this request, in an engine that may have fetched it from elsewhere."""


class Pages(NamedTuple):
    """Consecutive pages of one request."""

    access: Access
    request: str
    first_position: int
    size: int
    """The tokens in each."""
    keys: Sequence[int]
    """Each stands for what its page should hold."""


class Measured(NamedTuple):
    """Both have a row for each page, and a column for each layer."""

    checksums: Tensor
    sums: Tensor


def alike_layers(layers: Mapping[int, Sequence[Tensor]]) -> list[dict[int, Sequence[Tensor]]]:
    """Groups of layers whose pages can be stacked."""
    groups: dict[object, dict[int, Sequence[Tensor]]] = {}
    for number, tensors in layers.items():
        groups.setdefault(tuple((it.shape[1:], it.dtype) for it in tensors), {})[number] = tensors
    return list(groups.values())


def measure(count: int, page_bytes: int, pick: Callable[[slice], Sequence[Tensor]]) -> Measured:
    """`pick` copies some of the pages: their keys and their values, say, each as `[layers, pages, ...]`."""
    length = max(1, _CHUNK_BYTES // page_bytes)
    with torch.no_grad():
        chunks = [_measure_chunk(pick(slice(first, min(first + length, count)))) for first in range(0, count, length)]
    return joined(chunks, 0)


def joined(parts: Sequence[Measured], axis: int) -> Measured:
    return parts[0] if len(parts) == 1 else Measured(*(torch.cat(tensors, axis) for tensors in zip(*parts)))


def _measure_chunk(picked: Sequence[Tensor]) -> Measured:
    flat = [tensor.flatten(2).contiguous() for tensor in picked]
    parts = torch.cat([_sums_of_parts(tensor) for tensor in flat], -1)
    checksums = (parts * _factors(parts.shape[-1], parts.device)).sum(-1, dtype=torch.int32)
    numbers = flat[-1].view(torch.uint8) if flat[-1].element_size() == 1 else flat[-1]
    return Measured(checksums.T.contiguous(), numbers.sum(-1, dtype=torch.float32).T.contiguous())


def _sums_of_parts(flat: Tensor) -> Tensor:
    words = flat.view(torch.int32 if flat.shape[-1] * flat.element_size() % 4 == 0 else torch.uint8)
    words = torch.unflatten(words, -1, (math.gcd(_PARTS, words.shape[-1]), -1))
    sums = words.sum(-1, dtype=torch.int32)
    if flat.element_size() < 4:
        return sums
    # A sign or an exponent lies in a word's top bits, so the same change to many of them overflows and is lost.
    return torch.cat([sums, (words >> 16).sum(-1, dtype=torch.int32)], -1)


@functools.cache
def _factors(count: int, device: torch.device) -> Tensor:
    """They are odd, so that no change in one part is lost when the product overflows."""
    with torch.inference_mode(False):
        return notes.indexes_on(device, [pow(40503, part + 1, 1 << 31) for part in range(count)]).to(torch.int32)


class Ledger:
    def __init__(self, tap: Tap, is_aloud: bool) -> None:
        self._tap = tap
        self._is_aloud = is_aloud
        self._serial = 0
        self._has_failed = False
        self._left_out: list[str] = []

    def leave_out(self, what: str) -> None:
        """For state that is kept in a way that we do not know."""
        if what not in self._left_out:
            self._left_out.append(what)
            self._tap.setting(NOT_IN_LEDGER, ", or ".join(self._left_out))
            if self._is_aloud:
                say(f"the ledger does not cover {what}; the rest of the watch goes on")

    def attempt(self, work: Callable[[], _Result]) -> _Result | None:
        """A cache may hold anything, and an engine's insides change. The first failure ends the ledger and no more."""
        try:
            return None if self._has_failed else work()
        except Exception as error:
            self._has_failed = True
            self.leave_out(f"this cache, which we could not read ({type(error).__name__}: {error})")
            return None

    def note_unseen_step(self) -> None:
        self._serial += 1

    def note(
        self,
        step: int,
        listed: Sequence[Pages],
        layers: Sequence[int],
        measured: Measured,
        places: Tensor | None = None,
        is_recurrent: bool = False,
    ) -> None:
        """`places` say where each page lies. Without them, a key stands for one write."""
        self._serial += 1
        fields = {
            "serial": self._serial,
            "is_recurrent": is_recurrent or None,
            "layers": list(layers),
            "requests": notes.names(pages.request for pages in listed),
            "pages": np.concatenate([_rows(index, pages) for index, pages in enumerate(listed)]),
            "has_places": int(places is not None),
            "places": places,
            **measured._asdict(),
        }
        self._tap.note(step, "ledger", fields)


def _rows(index: int, pages: Pages) -> np.ndarray[Any, Any]:
    rows = np.empty((len(pages.keys), 5), np.int64)
    rows[:, 0], rows[:, 1], rows[:, 4] = pages.access, index, pages.keys
    rows[:, 2] = pages.first_position + pages.size * np.arange(len(pages.keys))
    rows[:, 3] = rows[:, 2] + pages.size
    return rows
