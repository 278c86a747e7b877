"""Notes which LoRA adapters an engine's requests have asked for."""

from __future__ import annotations

from collections.abc import Mapping

from .._native import Tap
from .._watch import notes

ADAPTERS = "adapters"
NO_ADAPTER = "none"
SEPARATOR = ", "
_MOST_LISTED = 64
"""A server may go through any number of adapters, and each new one repeats the setting."""


class AdapterList:
    def __init__(self) -> None:
        self._names: set[str] = set()

    def note(self, tap: Tap, step: int, requests: Mapping[str, str | None]) -> None:
        """For the requests whose first rows are in this step. A server that uses no adapter gets no setting."""
        if adapted := {request: adapter for request, adapter in requests.items() if adapter}:
            tap.note(step, ADAPTERS, {"requests": notes.names(adapted), "adapters": notes.names(adapted.values())})
        new = {adapter or NO_ADAPTER for adapter in requests.values()} - self._names
        if new and len(self._names) < _MOST_LISTED:
            self._names |= new
            if self._names != {NO_ADAPTER}:
                tap.setting(ADAPTERS, SEPARATOR.join(sorted(self._names)))
