"""Saves how Transformers' beam search reorders its cache, which no module's arguments show."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

listeners: list[Callable[[Any], None]] = []
_originals: dict[type, Callable[..., Any]] = {}


def add_listener(listener: Callable[[Any], None]) -> None:
    """It is called with the beam that each new beam goes on from."""
    listeners.append(listener)
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    if cache is None or cache in _originals or not hasattr(cache, "reorder_cache"):
        return
    reorder = _originals[cache] = cache.reorder_cache

    @functools.wraps(reorder)
    def reorder_cache(self: Any, beam_idx: Any) -> Any:
        for each in listeners:
            each(beam_idx)
        return reorder(self, beam_idx)

    cache.reorder_cache = reorder_cache


def remove_listener(listener: Callable[[Any], None]) -> None:
    if listener in listeners:
        listeners.remove(listener)
    while _originals and not listeners:
        cache, reorder = _originals.popitem()
        cache.reorder_cache = reorder  # type: ignore[attr-defined]
