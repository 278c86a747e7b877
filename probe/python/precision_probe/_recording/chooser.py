"""msprobe's filters, which go by its names for calls: `list`, `scope`, `tensor_list` and `data_mode`."""

from __future__ import annotations

import threading
from collections import Counter
from typing import NamedTuple

from .._native import msprobe_spellings
from .config import Config


class Choice(NamedTuple):
    inputs: bool
    outputs: bool
    elements: bool


class _Open(NamedTuple):
    is_listed: bool
    ends_scope: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[_Open] = []


class Chooser:
    """The native hook calls `enter` before each call, and `leave` after it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._thread = _Thread()
        self._calls: Counter[tuple[bool, str]] = Counter()
        self._in_scope = not config.scope
        self.has_chosen = False

    def begin_step(self) -> None:
        self._calls.clear()
        self._in_scope = not self._config.scope

    def enter(self, is_module: bool, name: str, class_name: str) -> Choice:
        config, open_calls = self._config, self._thread.open
        names = self._names(is_module, name, class_name)
        is_inside_listed = config.level != "L0" and bool(open_calls) and open_calls[-1].is_listed
        is_listed = not config.list or is_inside_listed or _mentions(names, config.list)
        self._in_scope |= bool(config.scope) and config.scope[0] in names
        open_calls.append(_Open(is_listed, bool(config.scope) and config.scope[1] in names))
        chosen = is_listed and self._in_scope
        self.has_chosen |= chosen
        inputs, outputs = (chosen and config.keeps("forward", side) for side in ("input", "output"))
        return Choice(inputs, outputs, _mentions(names, config.tensor_list))

    def leave(self) -> None:
        if self._thread.open.pop().ends_scope:
            self._in_scope = False

    def _names(self, is_module: bool, name: str, class_name: str) -> list[str]:
        number = self._calls[is_module, name]
        self._calls[is_module, name] += 1
        if is_module and not name:
            return []
        return msprobe_spellings(is_module, name, class_name, number)


def _mentions(names: list[str], parts: tuple[str, ...]) -> bool:
    return any(part in name for name in names for part in parts)
