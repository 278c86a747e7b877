"""python -m precision_probe._replay DUMP OUT SCRATCH OPTIONS [MODEL]

It leaves the replay's folder, or else what went wrong, in SCRATCH/answer.
"""

from __future__ import annotations

import sys
from pathlib import Path

from .._native import DumpError, OpenDump
from .._recording.config import Config, ConfigError
from .job import Job

_QUEUE_BYTES = 256 << 20


def replay(job: Job) -> Path:
    target = OpenDump(job.dump)
    config = Config(job.out.absolute(), "tensor", "L0", on_full="block", queue_bytes=_QUEUE_BYTES, replay=job.dump)
    if not target.run()[1]:
        raise ConfigError(f'{job.dump}: it holds summaries, and a replay needs tensors; record with task="tensor"')
    if job.model is None:
        from . import operators

        return operators.replay(target, config, job.steps)
    from . import models

    return models.replay(target, config, job, job.model)


if __name__ == "__main__":
    job = Job.of(*sys.argv[1:])
    answer = job.scratch / "answer"
    try:
        answer.write_text(str(replay(job)))
    except (ConfigError, DumpError, LookupError, ImportError) as error:
        answer.write_text(f"a replay needs {error.name}: install it" if isinstance(error, ImportError) else str(error))
        sys.exit(2)
