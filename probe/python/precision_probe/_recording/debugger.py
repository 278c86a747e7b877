"""The two ways to record: msprobe's debugger class, and a context manager that steps by itself."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from .._messages import say
from . import runtimes
from .config import TENSORS_OF_MODULES, ConfigError, load
from .custom_apis import CustomApi
from .session import Session
from .steps import Driver, Rows

_Method = TypeVar("_Method")

POSITIONAL_OPTIONS = ("task", "dump_path", "level", "step")
"""Those that msprobe's debugger takes by position, after `config_path`."""

if TYPE_CHECKING:

    def _also_on_the_class(method: _Method) -> _Method: ...

else:

    class _also_on_the_class:
        """msprobe's methods are called on the class too, which then stands for the latest debugger."""

        def __init__(self, method: Callable[..., Any]) -> None:
            self._method = method

        def __get__(self, instance: Any, owner: Any) -> Any:
            @functools.wraps(self._method)
            def on_latest(*args: Any, **kwargs: Any) -> Any:
                if args and isinstance(args[0], PrecisionDebugger):
                    return self._method(*args, **kwargs)
                if PrecisionDebugger._latest is None:
                    raise RuntimeError("make a PrecisionDebugger before calling its methods on the class")
                return self._method(PrecisionDebugger._latest, *args, **kwargs)

            return on_latest if instance is None else MethodType(self._method, instance)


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

    docs/recording.md lists the further options.
    """

    _latest: PrecisionDebugger | None = None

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
        super().__init__(Session(load(config_path, arguments)))
        self._custom_apis: dict[tuple[Any, str], CustomApi] = {}
        PrecisionDebugger._latest = self
        for path in self._session.config.custom_api:
            module, _, function = path.rpartition(".")
            try:
                self.register_custom_api(importlib.import_module(module), function)
            except (ImportError, AttributeError, ValueError) as error:
                say(f"the custom_api {path} is not recorded: {error}")
        runtime = next(runtimes.in_use(), None)
        if runtime and runtime.expect_model and self._session.config.level != "debug":
            runtime.expect_model(self._session)

    @_also_on_the_class
    def start(
        self,
        model: Any = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[Any, int] | None = None,
    ) -> None:
        """Starts or resumes. `model` is a module or a list of them, and may be left out after the first time.

        `token_range` is the first and the last forward pass of the step to record, counted from 0.
        `rank_id` is this process's rank, where torch.distributed does not know it.
        `scheduled_tokens` gives the step's requests in the order of the batch, each with its number of token rows.
        """
        session, requests = self._session, scheduled_tokens or {}
        if token_range is not None and not (len(token_range) == 2 and 0 <= token_range[0] <= token_range[1]):
            raise ConfigError(f"token_range cannot be {token_range!r}: give the first and the last, as [0, 3]")
        session.steps.passes = (token_range[0], token_range[1]) if token_range else None
        if rank_id is not None:
            session.rank = (rank_id, 0)
        session.start(runtimes.as_models(model), [str(name) for name in requests], sum(requests.values()))
        self._note_requests(requests)

    def _note_requests(self, tokens: Mapping[Any, int]) -> None:
        if tokens:
            self._session.rows([Rows(str(name), rows) for name, rows in tokens.items()])

    @_also_on_the_class
    def stop(self) -> None:
        """Pauses until the next `start`."""
        self._session.stop()

    @_also_on_the_class
    def step(self, dump: bool = True) -> None:
        """Moves on to the next step. With `dump=False` it takes this one back instead, as after a dummy run."""
        self._session.next_step(keep=dump)

    @_also_on_the_class
    def set_init_step(self, step: int) -> None:
        """Gives the current step this number."""
        if type(step) is not int or step < 0:
            raise ConfigError(f"the step cannot be {step!r}: give a number from 0")
        self._session.steps.number = step

    @_also_on_the_class
    def save(self, variable: Any, name: str, save_backward: bool = True) -> None:
        """Records any value under a name, in the current step. Its gradient is not."""
        super().save(variable, name)

    @_also_on_the_class
    def register_custom_api(self, module: Any, api: str, api_prefix: str | None = None) -> None:
        """Records calls of the function `module.api` as an operator named `<api_prefix>.<api>`."""
        self.restore_custom_api(module, api)
        self._custom_apis[module, api] = CustomApi(self._session, module, api, api_prefix)

    @_also_on_the_class
    def restore_custom_api(self, module: Any, api: str) -> None:
        if custom_api := self._custom_apis.pop((module, api), None):
            custom_api.restore()

    @_also_on_the_class
    def close(self) -> None:
        """Waits until all is written, and lets go of the model. It also runs at exit."""
        try:
            self._session.close()
        finally:
            for module, api in list(self._custom_apis):
                self.restore_custom_api(module, api)


@contextlib.contextmanager
def record(model: Any, dump_path: str | os.PathLike[str], **options: Any) -> Iterator[Recording]:
    """Records `model` within a `with` block, each forward pass as one step.

    It takes `PrecisionDebugger`'s options, but `task` is "tensor" and `level` is "L0" unless given.
    """
    config = load(None, {**options, "dump_path": dump_path}, TENSORS_OF_MODULES)
    session = Session(config, Driver.WITH_BLOCK)
    try:
        session.start(runtimes.as_models(model))
        yield Recording(session)
    finally:
        session.close()


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seeds Python, NumPy, and torch or MindSpore.

    `mode` asks for deterministic kernels, and `rm_dropout` turns dropout off.
    """
    import numpy

    os.environ["PYTHONHASHSEED"] = str(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    framework = "_mindspore" if sys.modules.get("mindspore") and not sys.modules.get("torch") else "_torch"
    importlib.import_module(f"..{framework}.seeding", __package__).seed(seed, mode, rm_dropout)
    if is_enhanced:
        say("seed_all's is_enhanced has no effect")
