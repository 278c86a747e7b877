"""The registry of patches: every change that we make to another library's classes, modules or objects.

It keeps only their names, so it holds no model alive. Recordings copy those names into their dumps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from types import ModuleType
from typing import Any, NamedTuple

from .._native import HOOKED, NOT_HOOKED

_in_place: Counter[str] = Counter()
_missing: set[str] = set()
_settings: dict[str, str] = {}


class Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    wrapper: Any

    def undo(self) -> bool:
        """Returns False if another tool has wrapped our wrapper since. Ours then stays, and must pass calls on."""
        if getattr(self.owner, self.name, None) is not self.wrapper:
            return False
        setattr(self.owner, self.name, self.original)
        _count(_label(self.owner, self.name), -1)
        return True


def wrap(owner: Any, name: str, make_wrapper: Callable[[Any], Any]) -> Patch:
    """Puts `make_wrapper(original)` in the place of an attribute. One that is missing is noted, and raises."""
    try:
        original = getattr(owner, name)
    except AttributeError:
        note_missing(_label(owner, name))
        raise
    wrapper = make_wrapper(original)
    replace(owner, name, wrapper)
    return Patch(owner, name, original, wrapper)


def wrap_if_present(owner: Any, name: str, make_wrapper: Callable[[Any], Any]) -> Patch | None:
    """For an attribute that only some versions of a library have."""
    if getattr(owner, name, None) is None:
        note_missing(_label(owner, name))
        return None
    return wrap(owner, name, make_wrapper)


def replace(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute for as long as its owner lives."""
    setattr(owner, name, value)
    _count(_label(owner, name), 1)


def replace_entries(table: MutableMapping[str, Any], entries: Mapping[str, Any], label: str) -> None:
    """The same for a dictionary, such as `sys.modules`. A dictionary has no name, so `label` stands for it."""
    table.update(entries)
    _count(label, 1)


def note_hook(label: str) -> None:
    """For a hook that was added in the library's own way."""
    _count(label, 1)


def note_missing(label: str) -> None:
    """For something that we looked for and could not patch."""
    _missing.add(label)
    _update_settings()


def settings() -> Mapping[str, str]:
    """What is patched now, and what could not be, as settings of a dump."""
    return _settings


def _label(owner: Any, name: str) -> str:
    named = owner if isinstance(owner, (type, ModuleType)) else type(owner)
    return f"{named.__name__}.{name}"


def _count(label: str, change: int) -> None:
    was_in_place = label in _in_place
    _in_place[label] += change
    if _in_place[label] <= 0:
        del _in_place[label]
    if was_in_place != (label in _in_place):
        _update_settings()


def _update_settings() -> None:
    """It makes a new dictionary, since a recording on another thread may be reading the old one."""
    global _settings
    listed = {HOOKED: sorted(_in_place), NOT_HOOKED: sorted(_missing)}
    _settings = {name: ", ".join(labels) for name, labels in listed.items() if labels}
