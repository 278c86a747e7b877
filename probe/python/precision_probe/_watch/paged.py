"""Decides when the pages of a serving engine's cache are noted: once written, when reused, and now and then after."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from . import notes
from .ledger import Access, Ledger, Measured, Pages, alike_layers, joined, measure

_TOKENS_BETWEEN_CHECKS = 256
_FIRST_EARLY_CHECK = 8
_MOST_TENANTS = 1 << 14
"""In case an engine does not tell us of a request's end."""
_FEWEST_TOKENS_NOTED = 16
"""Smaller pages are noted several at a time while a request decodes."""

Places = Callable[[slice], "Sequence[int] | Tensor"]
"""Where some of a request's pages lie."""


class Progress(NamedTuple):
    """How far a request is after the step that has just run."""

    name: str
    tokens: Sequence[int]
    """They may be fewer than it has computed, while the latest are still on the device."""
    first: int
    """The position at which this step began."""
    end: int
    """The cache is final up to here, which leaves out drafts."""
    places: Places
    salts: Sequence[tuple[int, str]] = ()
    """What else the cache depends on, each from a position on: an adapter, or a picture."""


@dataclass
class _Tenant:
    places: Places
    interval: int
    """The tokens from one check of all its pages to the next."""
    checked_at: int = 0
    keys: list[int] = field(default_factory=list)
    """Of the pages that have been noted."""
    settled: int = 0
    """How many of those were noted before its latest step, which may still be running."""
    step: int = 0


class PagedLedger:
    """For layers that share one table of pages."""

    def __init__(
        self, ledger: Ledger, layers: Mapping[int, Sequence[Tensor]], page_size: int, *, loads: bool, checks_early: bool
    ) -> None:
        """Each layer's tensors have a page in each row. `loads` says that pages may come from elsewhere.

        `checks_early` is for an engine whose requests cannot be checked when they end.
        """
        self._ledger = ledger
        self._page_size = page_size
        self._first_read = Access.LOADED if loads else Access.READ
        self._checks_early = checks_early
        self._tenants: dict[str, _Tenant] = {}
        self._alike = alike_layers({number: list(map(_pickable, tensors)) for number, tensors in layers.items()})
        self._layers = [number for group in self._alike for number in group]
        self._device = layers[self._layers[0]][0].device

    def forget(self) -> None:
        """For a step that is not recorded."""
        self._tenants.clear()
        self._ledger.note_unseen_step()

    def after_pass(self, step: int, requests: Sequence[Progress]) -> None:
        listed: list[tuple[Pages, Places]] = []
        for request in requests:
            listed += [(pages, request.places) for pages in self._advance(step, request) if pages.keys]
        self._note(step, listed)

    def release(self, step: int, names: Sequence[str], *, checks: bool, is_running: bool = False) -> None:
        """Before the pages of these requests are freed. `is_running` says that `step` may not have ended yet."""
        listed = []
        for name in names:
            if (tenant := self._tenants.pop(name, None)) and checks:
                keys = tenant.keys[: tenant.settled] if is_running and tenant.step == step else tenant.keys
                listed += [(Pages(Access.READ, name, 0, self._page_size, keys), tenant.places)] if keys else []
        self._note(step, listed)

    def _advance(self, step: int, request: Progress) -> list[Pages]:
        """The pages that the request has been seen to read, and those that it has written."""
        size, known = self._page_size, self._tenants.get(request.name)
        # An engine goes back where a page could not be loaded.
        is_new = known is None or request.first < len(known.keys) * size
        tenant = self._admit(request) if known is None or is_new else known
        noted, full = len(tenant.keys), min(request.end, len(request.tokens)) // size
        tenant.places, tenant.settled, tenant.step = request.places, noted, step
        is_prompt = is_new or request.end - request.first > 1
        if is_prompt or (full - noted) * size >= _FEWEST_TOKENS_NOTED:
            self._add_keys(tenant.keys, request, full)
        read = min(request.first // size, full) if is_new else 0
        if is_prompt:
            tenant.checked_at = request.end
        elif request.end >= tenant.checked_at + tenant.interval:
            read, tenant.checked_at = noted, request.end
            tenant.interval = min(_FIRST_EARLY_CHECK * tenant.interval, _TOKENS_BETWEEN_CHECKS)
        written = max(read, noted)
        return [
            Pages(self._first_read if is_new else Access.READ, request.name, 0, size, tenant.keys[:read]),
            Pages(Access.WRITTEN, request.name, written * size, size, tenant.keys[written:]),
        ]

    def _admit(self, request: Progress) -> _Tenant:
        if len(self._tenants) >= _MOST_TENANTS:
            del self._tenants[next(iter(self._tenants))]
        tenant = _Tenant(request.places, _FIRST_EARLY_CHECK if self._checks_early else _TOKENS_BETWEEN_CHECKS)
        self._tenants[request.name] = tenant
        return tenant

    def _add_keys(self, keys: list[int], request: Progress, count: int) -> None:
        """A key is a hash of the tokens up to the page's end, with that of the salts in its upper half.

        Python's hash of integers is the same in every process, so two engines' keys agree.
        """
        size = self._page_size

        def salt(page: int) -> int:
            texts = [text for position, text in request.salts if position < (page + 1) * size]
            return zlib.crc32("".join(texts).encode(errors="replace")) >> 1 << 32 if texts else 0

        text = keys[-1] ^ salt(len(keys) - 1) if keys else self._layers[0]
        for page in range(len(keys), count):
            text = hash((text, *request.tokens[page * size : (page + 1) * size]))
            keys.append(text ^ salt(page) if request.salts else text)

    def _note(self, step: int, listed: Sequence[tuple[Pages, Places]]) -> None:
        if not listed:
            return
        size = self._page_size
        firsts = [pages.first_position // size for pages, _ in listed]
        parts = [places(slice(first, first + len(pages.keys))) for (pages, places), first in zip(listed, firsts)]
        with torch._C.DisableTorchFunction():
            on_device = [part for part in parts if isinstance(part, Tensor)]
            on_host = [place for part in parts if not isinstance(part, Tensor) for place in part]
            places = torch.cat(on_device).long() if on_device else notes.indexes_on(self._device, on_host)
            measured = joined([_measure_pages(list(group.values()), places) for group in self._alike], 1)
            # Two caches of one engine count their pages apart.
            unique_places = places + (self._layers[0] << 40)
        self._ledger.note(step, [pages for pages, _ in listed], self._layers, measured, unique_places)


def _pickable(tensor: Tensor) -> Tensor:
    """Not every device can pick rows of eight-bit floats."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _measure_pages(layers: Sequence[Sequence[Tensor]], places: Tensor) -> Measured:
    def pick(chunk: slice) -> list[Tensor]:
        chosen = places[chunk]
        return [torch.stack([tensor.index_select(0, chosen) for tensor in alike]) for alike in zip(*layers)]

    page_bytes = len(layers) * sum(tensor.nbytes // len(tensor) for tensor in layers[0])
    return measure(len(places), page_bytes, pick)
