"""python -m precision_probe._replay DUMP OUT SCRATCH STEPS [MODEL]

It leaves the replay's folder, or else what went wrong, in SCRATCH/answer.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from .._native import DumpError, OpenDump
from .._recording.config import Config, ConfigError


def replay(dump: str, out: Path, scratch: Path, steps: str, model: str | None = None) -> Path:
    target, ranges = OpenDump(dump), tuple((first, last) for first, last in json.loads(steps))
    config = Config(dump_path=out.absolute(), task="tensor", level="L0", on_full="block", replay=Path(dump))
    if not target.run()[1]:
        raise ConfigError(f'{dump}: it holds summaries, and a replay needs tensors; record with task="tensor"')
    if model is None:
        from . import operators

        return operators.replay(target, config, ranges)
    from . import models

    return models.replay(target, config, ranges, model, scratch)


if __name__ == "__main__":
    answer = Path(sys.argv[3], "answer")
    try:
        answer.write_text(str(replay(sys.argv[1], Path(sys.argv[2]), answer.parent, *sys.argv[4:])))
    except (ConfigError, DumpError, LookupError, ImportError) as error:
        answer.write_text(f"a replay needs {error.name}: install it" if isinstance(error, ImportError) else str(error))
        sys.exit(2)
