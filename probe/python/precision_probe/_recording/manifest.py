"""What a new dump says about its run."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

from .._native import FOLLOWS, REPLAY_OF, VERSION, WORKER
from . import process, variables
from .config import Config
from .steps import Driver, Steps
from .target import Target


def describe(config: Config, steps: Steps, target: Target | None, rank: int, world_size: int) -> dict[str, Any]:
    settings = {"probe": VERSION, "python": sys.version.split()[0], "variables": variables.as_setting()}
    if target:
        settings[REPLAY_OF] = target.run
    if steps.golden:
        settings[FOLLOWS] = steps.golden.run
    if steps.driver is Driver.SCRIPT and world_size == 1 and multiprocessing.parent_process():
        settings[WORKER] = "yes"
    return {
        "rank": rank,
        "world_size": world_size,
        "task": config.task,
        "rows": config.rows,
        "level": config.level,
        "steps": config.step,
        "ranks": config.rank,
        "modules": config.modules or config.list or config.scope,
        "keep_last": config.keep_last,
        "watch": config.watch,
        "command": process.command_line([str(word) for word in sys.argv]),
        "settings": settings,
    }
