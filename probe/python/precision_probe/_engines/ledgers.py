"""Holds the ledger of a serving engine, which can only be made once the cache exists."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from .._recording.session import Session
from .._watch.ledger import Ledger

_Kept = TypeVar("_Kept")


class Keeper(Generic[_Kept]):
    def __init__(self, session: Session, make: Callable[[Ledger], _Kept]) -> None:
        self._session = session
        self._make = make
        self._ledger: Ledger | None = None
        self._kept: _Kept | None = None
        self.last_step: int | None = None
        """The latest step whose pages were noted, unless one has run unrecorded since."""

    def use(self, work: Callable[[_Kept], None]) -> None:
        if not (tap := self._session.tap):
            return
        if self._ledger is None:
            self._ledger = Ledger(tap, self._session.config.watch)
            self._kept = self._ledger.attempt(functools.partial(self._make, self._ledger))
        if self._kept is not None:
            self._ledger.attempt(functools.partial(work, self._kept))
