"""`probe compare`, for notebooks and tests."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from .. import _native


class Report:
    """The result of `compare`. It prints as the command does."""

    def __init__(self, as_json: str, text: str) -> None:
        self._json = as_json
        self._text = text

    @property
    def verdict(self) -> str:
        """One of "match", "diverged" and "inconclusive"."""
        return str(self.to_dict()["verdict"])

    @property
    def first_divergence(self) -> dict[str, Any] | None:
        divergence: dict[str, Any] | None = self.to_dict()["first_divergence"]
        return divergence

    @property
    def doubts(self) -> list[dict[str, str]]:
        """What stands against a match, each with its "kind", its "message" and what to do "next"."""
        return list(self.to_dict()["doubts"])

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        return dict(json.loads(self._json))

    def __bool__(self) -> bool:
        """True for a match only, so that `assert compare(a, b)` cannot pass on anything less."""
        return self.verdict == "match"

    def __repr__(self) -> str:
        return self._text.rstrip()


def compare(
    target: str | os.PathLike[str],
    golden: str | os.PathLike[str],
    *,
    precision: str | None = None,
    noise: str | os.PathLike[str] | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Report:
    """Compares two dumps. `thresholds` maps patterns of names to relative L2 errors."""
    limits = [f"{pattern}={limit}" for pattern, limit in (thresholds or {}).items()]
    return Report(*_native.compare((target, golden), precision, noise, limits))
