"""What `probe replay` asks for."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from .._recording.parsers import Ranges


@dataclass(frozen=True)
class Job:
    dump: Path
    out: Path
    scratch: Path
    model: str | None
    steps: Ranges
    layers: Ranges
    requests: list[str]
    device: str
    harm: bool
    adapter: str | None = None

    @classmethod
    def of(cls, dump: str, out: str, scratch: str, options: str, model: str | None = None) -> Job:
        """Paths come as arguments of their own, since they need not be text."""
        given = json.loads(options)
        steps, layers = (tuple(map(tuple, given.pop(name))) for name in ("steps", "layers"))
        return cls(Path(dump), Path(out), Path(scratch), model, steps, layers, **given)
