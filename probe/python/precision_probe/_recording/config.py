"""The recorder's options, from arguments, a JSON file and the environment, checked once."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._messages import say
from .._native import DEFAULT_QUEUE_BYTES
from . import msprobe_keys

Ranges = tuple[tuple[int, int], ...]
"""Inclusive ranges. None at all means every number."""

_FEWEST_BYTES = 1 << 16
_LARGEST_NUMBER = (1 << 63) - 1


class ConfigError(ValueError):
    """An option or a config file is wrong. The message says which, and how."""


@dataclass(frozen=True)
class Config:
    dump_path: Path = Path("dump_path")
    task: str = "statistics"
    level: str = "L1"
    step: Ranges = ()
    rank: Ranges = ()
    modules: tuple[str, ...] = ()
    on_full: str = "drop"
    queue_bytes: int = DEFAULT_QUEUE_BYTES
    arena_bytes: int | None = None
    layers_only: bool = False
    keep_last: int | None = None
    synchronous: bool = False
    max_bytes: int | None = None
    request: str | None = None
    dump_enable: bool = True
    keep_weights: bool = False
    kv_cache: bool = False
    skip_compiled: bool = False
    inside_fusions: bool = False
    replay: Path | None = None
    follow: Path | None = None
    backward: bool = False
    if_exists: str = "sibling"
    list: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    tensor_list: tuple[str, ...] = ()
    data_mode: tuple[str, ...] = ()
    custom_api: tuple[str, ...] = ()
    switch_file: Path | None = None
    """The config file, if it has `dump_enable`, which is then read again when the file changes."""

    def keeps(self, direction: str, side: str) -> bool:
        """Whether `data_mode` lets through the "input" or the "output" of a "forward" or a "backward" call."""
        return not self.data_mode or (direction in self.data_mode and side in self.data_mode)


def selects(ranges: Ranges, number: int) -> bool:
    return not ranges or any(first <= number <= last for first, last in ranges)


def load(
    config_path: str | os.PathLike[str] | None, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Config:
    """Arguments that are not None win over the file."""
    options, given = dict(defaults or {}), _checked(arguments, "")
    if config_path is not None:
        path = Path(config_path)
        in_file, idle = msprobe_keys.translate(read_file(path), given.get("task"))
        options.update(_checked(in_file, f"{path}: "))
        if idle:
            say(f"in {path}, these have no effect: {', '.join(idle)}")
        if "dump_enable" in in_file:
            options["switch_file"] = path.absolute()
    options.update(given)
    # Made absolute now, since the engine may change directory before the first step.
    options["dump_path"] = options.get("dump_path", Config.dump_path).absolute()
    if "replay" in options:
        options.update(task="tensor", level="L0", on_full="block")
    if modes := options.get("data_mode"):
        options.setdefault("backward", "backward" in modes)
    if "replay" in options and options.get("backward"):
        raise ConfigError("a replay has no backward pass; leave out one of replay and backward")
    read = [options[name].resolve() for name in ("replay", "follow") if name in options]
    if options.get("if_exists") == "replace" and options["dump_path"].resolve() in read:
        raise ConfigError(f"{options['dump_path']}: this run reads it, so it cannot replace it")
    return Config(**options)


def from_environment() -> dict[str, Any]:
    """Each option from `PROBE_<OPTION>`. Lists are JSON, or separated by commas."""
    options: dict[str, Any] = {}
    for key, parser in _PARSERS.items():
        if not (text := os.environ.get(f"PROBE_{key.upper()}")):
            continue
        try:
            options[key] = text if parser in (_path, _text) else json.loads(text.lower() if parser is _flag else text)
        except ValueError:
            options[key] = text.split(",") if "," in text else text
    return options


def read_file(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        for key in keys:
            if keys.count(key) > 1:
                raise ConfigError(f"{path}: the key {key!r} is given twice")
        return dict(pairs)

    try:
        options = json.loads(path.read_bytes(), object_pairs_hook=unique)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not valid text; save the file as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(options, dict):
        raise ConfigError(f'{path}: expected an object such as {{"task": "tensor"}}')
    return options


def _checked(options: Mapping[str, Any], origin: str) -> dict[str, Any]:
    checked = {}
    for key, value in options.items():
        if key not in _PARSERS:
            raise ConfigError(f"{origin}unknown key {key!r}; {_suggestion(key, _PARSERS)}")
        if value is not None:
            try:
                checked[key] = _PARSERS[key](value)
            except ValueError as error:
                raise ConfigError(f"{origin}{key} cannot be {value!r}: {error}") from None
    return checked


def _suggestion(word: str, known: Collection[str]) -> str:
    by_lower = {choice.lower(): choice for choice in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"did you mean {by_lower[close[0]]!r}?" if close else f"choose from {', '.join(known)}"


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        for choice in choices:
            if str(value).strip().lower() == choice.lower():
                return choice
        raise ValueError(_suggestion(str(value), choices))

    return parse


def _path(value: Any) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value) or "\0" in str(value):
        raise ValueError("give the name of a folder")
    return Path(os.path.expanduser(value))


def _ranges(value: Any) -> Ranges:
    if isinstance(value, range) and not value:
        raise ValueError("the range is empty")
    if isinstance(value, range) and value.step == 1:
        value = f"{value.start}-{value.stop - 1}"
    ranges = []
    for item in value if isinstance(value, (list, tuple, set, range)) else [value]:
        found = re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", str(item))
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= _LARGEST_NUMBER:
            raise ValueError('give numbers from 0 and rising ranges, such as [0, "4-6"]')
        ranges.append((int(found[1]), int(found[2] or found[1])))
    return tuple(ranges)


def _patterns(value: Any) -> tuple[str, ...]:
    patterns = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    if not all(isinstance(pattern, str) and pattern.strip() for pattern in patterns):
        raise ValueError('give names or patterns, such as ["model.layers.7", "*.mlp"]')
    return tuple(pattern.strip() for pattern in patterns)


def _bytes(value: Any) -> int:
    if not isinstance(value, (int, float)) or not _FEWEST_BYTES <= value <= _LARGEST_NUMBER:
        raise ValueError(f"give a number of bytes, at least {_FEWEST_BYTES}")
    return int(value)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 < value <= _LARGEST_NUMBER:
        raise ValueError("give a number of steps, at least 1")
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError("give true or false")
    return bool(value)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("give some text")
    return value


def _scope(value: Any) -> tuple[str, ...]:
    if len(names := _patterns(value)) not in (0, 2):
        raise ValueError("give the full names of two ops, the first and the last")
    return names


def _data_mode(value: Any) -> tuple[str, ...]:
    """As in msprobe, a list that names no direction means both, and so does one that names no side."""
    named = set(map(_one_of("all", "forward", "backward", "input", "output"), _patterns(value)))
    modes: tuple[str, ...] = ()
    for pair in (("forward", "backward"), ("input", "output")) if named else ():
        modes += pair if "all" in named or named.isdisjoint(pair) else tuple(mode for mode in pair if mode in named)
    return modes


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "dump_path": _path,
    "task": _one_of("tensor", "statistics"),
    "level": _one_of("L0", "L1", "mix", "debug"),
    "step": _ranges,
    "rank": _ranges,
    "modules": _patterns,
    "on_full": _one_of("drop", "block"),
    "queue_bytes": _bytes,
    "arena_bytes": _bytes,
    "layers_only": _flag,
    "keep_last": _count,
    "synchronous": _flag,
    "max_bytes": _bytes,
    "request": _text,
    "dump_enable": _flag,
    "keep_weights": _flag,
    "kv_cache": _flag,
    "skip_compiled": _flag,
    "inside_fusions": _flag,
    "replay": _path,
    "follow": _path,
    "backward": _flag,
    "if_exists": _one_of("sibling", "error", "replace"),
    "list": _patterns,
    "scope": _scope,
    "tensor_list": _patterns,
    "custom_api": _patterns,
    "data_mode": _data_mode,
}
