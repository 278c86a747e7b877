"""The two ways to record: msprobe's debugger class, and a context manager that steps by itself."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import _config
from ._session import Session


class Recording:
    """A recording in progress."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def dump_path(self) -> Path:
        """Where the dump really is: beside the folder asked for, if that held another run."""
        return self._session.root

    def save(self, variable: Any, name: str) -> None:
        """Records any value under a name, in the current step."""
        if not isinstance(name, str):
            raise TypeError(f"save(variable, name) needs a str as the name, not {type(name).__name__}")
        self._session.save(variable, name)

    def flush(self) -> None:
        """With `keep_last`, has the steps that are held in memory written. It does not wait for that."""
        self._session.flush()


class PrecisionDebugger(Recording):
    """Records what runs between `start` and `stop`. Arguments win over the file at `config_path`.

    Further options are `rank`, `modules`, `on_full`, `queue_bytes`, `keep_last` and `synchronous`: see
    docs/recording.md.
    """

    def __init__(
        self,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        step: Any = None,
        **options: Any,
    ) -> None:
        arguments = {"task": task, "dump_path": dump_path, "level": level, "step": step, **options}
        super().__init__(Session(_config.load(config_path, arguments)))

    def start(self, model: Any = None, *, scheduled_tokens: Mapping[Any, int] | None = None) -> None:
        """Starts or resumes. `model` is a module or a list of them, and may be left out after the first time.

        `scheduled_tokens` gives the step's requests in the order of the batch, each with its number of token rows.
        """
        self._session.start(model, scheduled_tokens)

    def stop(self) -> None:
        """Pauses until the next `start`."""
        self._session.stop()

    def step(self) -> None:
        """Moves on to the next step."""
        self._session.next_step()

    def close(self) -> None:
        """Waits until all is written, and lets go of the model. It also runs at exit."""
        self._session.close()


@contextlib.contextmanager
def record(model: Any, dump_path: str | os.PathLike[str], **options: Any) -> Iterator[Recording]:
    """Records `model` within a `with` block, each forward pass as one step.

    It takes `PrecisionDebugger`'s options, but `task` is "tensor" unless given.
    """
    config = _config.load(None, {"task": "tensor", "level": "L0", **options, "dump_path": dump_path})
    session = Session(config, steps_by_itself=True)
    try:
        session.start(model)
        yield Recording(session)
    finally:
        session.close()
