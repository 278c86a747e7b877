"""The commands that give a report, for notebooks and tests. Each keyword is the flag of the same name."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, Union

from .. import _native

_Path = Union[str, "os.PathLike[str]"]
_Numbers = Union[int, str, Iterable[Union[int, str]]]
"""As in 3, "0,4-6" or [0, "4-6"]."""


class _Answer:
    def __init__(self, as_json: str, text: str) -> None:
        self._json = as_json
        self._text = text

    @property
    def summary(self) -> str:
        return str(self.to_dict()["summary"])

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        return dict(json.loads(self._json))

    def __repr__(self) -> str:
        return self._text.rstrip()


class Report(_Answer):
    """The result of `compare` or `replay`. It prints as the command does."""

    @property
    def verdict(self) -> str:
        """One of "match", "diverged" and "inconclusive"."""
        return str(self.to_dict()["verdict"])

    @property
    def first_divergence(self) -> dict[str, Any] | None:
        divergence: dict[str, Any] | None = self.to_dict()["first_divergence"]
        return divergence

    @property
    def first_difference(self) -> dict[str, Any] | None:
        """The first op whose bits differ from equal inputs."""
        difference: dict[str, Any] | None = self.to_dict()["first_difference"]
        return difference

    @property
    def impact(self) -> dict[str, Any] | None:
        """How far the output moves."""
        impact: dict[str, Any] | None = self.to_dict()["impact"]
        return impact

    @property
    def doubts(self) -> list[dict[str, str]]:
        """What stands against a match, each with its "kind", its "message" and what to do "next"."""
        return list(self.to_dict()["doubts"])

    def __bool__(self) -> bool:
        """True for a match only, so that `assert compare(a, b)` cannot pass on anything less."""
        return self.verdict == "match"


class Checkup(_Answer):
    """The result of `check`. It is true if the dump is whole and nothing is wrong in it."""

    @property
    def findings(self) -> list[dict[str, Any]]:
        return list(self.to_dict()["findings"])

    def __bool__(self) -> bool:
        return bool(self.to_dict()["complete"]) and not self.findings


class Trace(_Answer):
    """The result of `trace`. It is true if the value is in the dump."""

    @property
    def origin(self) -> dict[str, Any] | None:
        origin: dict[str, Any] | None = self.to_dict()["origin"]
        return origin

    def __bool__(self) -> bool:
        return bool(self.to_dict()["path"])


def _ask(command: str, operands: Iterable[Any], options: Mapping[str, Any]) -> tuple[str, str]:
    words = ["probe", command]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name == "thresholds":
            words += [f"--threshold={pattern}={limit}" for pattern, limit in (value or {}).items()]
        elif value is True:
            words.append(flag)
        elif isinstance(value, (list, tuple, set, range)):
            words += [f"{flag}={item}" for item in value]
        elif value is not None and value is not False:
            words.append(f"{flag}={_as_word(value)}")
    return _native.ask([*words, "--", *(_as_word(operand) for operand in operands if operand is not None)])


def _as_word(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def compare(
    target: _Path,
    golden: _Path | None = None,
    *,
    precision: str | None = None,
    noise: _Path | None = None,
    thresholds: Mapping[str, float] | None = None,
    **options: Any,
) -> Report:
    """Compares two dumps. `thresholds` maps patterns of names to relative L2 errors.

    It takes the command's other flags too, as in `exact=True`, `max_kl=0.01`, `step="0-3"` or `html="report.html"`.
    """
    options = {"precision": precision, "noise": noise, "thresholds": thresholds, **options}
    return Report(*_ask("compare", [target, golden], options))


def replay(dump: _Path, model: _Path | None = None, **options: Any) -> Report:
    """Judges each op of one dump on its own. It takes the options of `compare`, and the flags of `probe replay`."""
    return Report(*_ask("replay", [dump], {"model": model, **options}))


def check(dump: _Path, **options: Any) -> Checkup:
    """Says what is wrong in one dump."""
    return Checkup(*_ask("check", [dump], options))


def trace(
    dump: _Path, value: float | str, *, step: _Numbers | None = None, rank: _Numbers | None = None, **options: Any
) -> Trace:
    """Says where a value came from."""
    return Trace(*_ask("trace", [dump, value], {"step": step, "rank": rank, **options}))
