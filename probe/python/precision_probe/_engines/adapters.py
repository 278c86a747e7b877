"""Notes which LoRA adapters an engine's requests have asked for."""

from __future__ import annotations

from .._native import Tap

ADAPTERS = "adapters"
NO_ADAPTER = "none"
SEPARATOR = ", "


class AdapterList:
    def __init__(self) -> None:
        self._names: set[str] = set()

    def note(self, tap: Tap, name: str | None) -> None:
        """For each new request. A server whose requests have no adapter gets no setting."""
        name = name or NO_ADAPTER
        if name not in self._names:
            self._names.add(name)
            if self._names != {NO_ADAPTER}:
                tap.setting(ADAPTERS, SEPARATOR.join(sorted(self._names)))
