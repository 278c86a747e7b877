"""The recorder's options, from arguments, a JSON file and the environment, checked once."""

# `_option` makes a field, and not a default that instances would share.
# ruff: noqa: RUF009

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from .._messages import say
from .._native import DEFAULT_QUEUE_BYTES
from . import msprobe_keys, parsers
from .parsers import Ranges

_Value = TypeVar("_Value")

TENSORS_OF_MODULES = {"task": "tensor", "level": "L0"}
"""The defaults of `record`. Those of `Config` are msprobe's."""
UNDER_PROBE_RUN = {**TENSORS_OF_MODULES, "rows": "some"}
_CLOSE_LOOKS = ("modules", "keep_weights", "backward", "kv_cache", "replay")
"""Whoever gives one of these wants every row."""
_WATCHING = {"task": "statistics", "level": "debug", "keep_last": 256, "arena_bytes": 32 << 20}
"""The defaults under `watch`, which records no module unless it is asked to."""


class ConfigError(ValueError):
    """An option or a config file is wrong. The message says which, and how."""


def _option(parse: Callable[[Any], _Value], default: _Value) -> _Value:
    return dataclasses.field(default=default, metadata={"parse": parse})


@dataclasses.dataclass(frozen=True)
class Config:
    """Each `_option` is an argument, a key of the config file and a `PROBE_*` variable."""

    dump_path: Path = _option(parsers.folder, Path("dump_path"))
    task: str = _option(parsers.one_of("tensor", "statistics"), "statistics")
    level: str = _option(parsers.one_of("L0", "L1", "mix", "debug"), "L1")
    rows: str = _option(parsers.one_of("all", "some"), "all")
    step: Ranges = _option(parsers.ranges, ())
    rank: Ranges = _option(parsers.ranges, ())
    modules: tuple[str, ...] = _option(parsers.patterns, ())
    on_full: str = _option(parsers.one_of("drop", "block"), "drop")
    queue_bytes: int = _option(parsers.size, DEFAULT_QUEUE_BYTES)
    arena_bytes: int | None = _option(parsers.size, None)
    layers_only: bool = _option(parsers.flag, False)
    keep_last: int | None = _option(parsers.count, None)
    watch: bool = _option(parsers.flag, False)
    synchronous: bool = _option(parsers.flag, False)
    max_bytes: int | None = _option(parsers.size, None)
    request: str | None = _option(parsers.text, None)
    dump_enable: bool = _option(parsers.flag, True)
    keep_weights: bool = _option(parsers.flag, False)
    kv_cache: bool = _option(parsers.flag, False)
    skip_compiled: bool = _option(parsers.flag, False)
    inside_fusions: bool = _option(parsers.flag, False)
    replay: Path | None = _option(parsers.folder, None)
    follow: Path | None = _option(parsers.folder, None)
    golden: Path | None = _option(parsers.folder, None)
    backward: bool = _option(parsers.flag, False)
    if_exists: str = _option(parsers.one_of("sibling", "error", "replace"), "sibling")
    list: tuple[str, ...] = _option(parsers.patterns, ())
    scope: tuple[str, ...] = _option(parsers.scope, ())
    tensor_list: tuple[str, ...] = _option(parsers.patterns, ())
    data_mode: tuple[str, ...] = _option(parsers.data_mode, ())
    custom_api: tuple[str, ...] = _option(parsers.patterns, ())
    switch_file: Path | None = None
    """The config file, if it has `dump_enable`, which is then read again when the file changes."""

    @property
    def only_watches(self) -> bool:
        return self.watch and self.level == "debug"

    def keeps(self, direction: str, side: str) -> bool:
        """Whether `data_mode` lets through the "input" or the "output" of a "forward" or a "backward" call."""
        return not self.data_mode or (direction in self.data_mode and side in self.data_mode)


OPTIONS = {field.name: field.metadata["parse"] for field in dataclasses.fields(Config) if field.metadata}
"""The parser of each option."""


def selects(ranges: Ranges, number: int) -> bool:
    return not ranges or any(first <= number <= last for first, last in ranges)


def load(
    config_path: str | os.PathLike[str] | None, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Config:
    """Arguments that are not None win over the file."""
    options: dict[str, Any] = {}
    given = _checked(arguments, "")
    if config_path is not None:
        path = Path(config_path)
        in_file, idle = msprobe_keys.translate(read_file(path), given.get("task"))
        options.update(_checked(in_file, f"{path}: "))
        if idle:
            say(f"in {path}, these have no effect: {', '.join(idle)}")
        if "dump_enable" in in_file:
            options["switch_file"] = path.absolute()
    options.update(given)
    if options.get("level", "L0") != "L0" or any(options.get(name) for name in _CLOSE_LOOKS):
        options.setdefault("rows", "all")
    options = {**(defaults or {}), **(_WATCHING if options.get("watch") else {}), **options}
    # Made absolute now, since the engine may change directory before the first step.
    options["dump_path"] = options.get("dump_path", Config.dump_path).absolute()
    if "golden" in options:
        options["golden"] = options["golden"].absolute()
    if "replay" in options:
        options.update(task="tensor", level="L0", on_full="block")
    if modes := options.get("data_mode"):
        options.setdefault("backward", "backward" in modes)
    if "replay" in options and options.get("backward"):
        raise ConfigError("a replay has no backward pass; leave out one of replay and backward")
    if "golden" in options and (other := next(filter(options.get, ("replay", "watch", "keep_last")), None)):
        raise ConfigError(f"golden and {other} each choose which steps are kept; leave out one of them")
    read = [options[name].resolve() for name in ("replay", "follow", "golden") if name in options]
    if options.get("if_exists") == "replace" and options["dump_path"].resolve() in read:
        raise ConfigError(f"{options['dump_path']}: this run reads it, so it cannot replace it")
    return Config(**options)


def from_environment() -> dict[str, Any]:
    """Each option from `PROBE_<OPTION>`. Lists are JSON, or separated by commas."""
    options: dict[str, Any] = {}
    for key, parser in OPTIONS.items():
        if not (text := os.environ.get(f"PROBE_{key.upper()}")):
            continue
        if parser in (parsers.folder, parsers.text):
            options[key] = text
            continue
        try:
            options[key] = json.loads(text.lower() if parser is parsers.flag else text)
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
        if key not in OPTIONS:
            raise ConfigError(f"{origin}unknown key {key!r}; {parsers.suggestion(key, OPTIONS)}")
        if value is not None:
            try:
                checked[key] = OPTIONS[key](value)
            except ValueError as error:
                raise ConfigError(f"{origin}{key} cannot be {value!r}: {error}") from None
    return checked
