"""What keeps a tap attached to a model, in any framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ._adapter import Adapter
from ._calls import Interceptor
from ._chooser import Chooser
from ._config import Config
from ._messages import say
from ._native import Tap

Models = Mapping[str, Any]
"""Each model, by the prefix of its modules' paths."""


class Opening(NamedTuple):
    config: Config
    manifest: str
    peers: str
    max_bytes: int | None
    before_root: Callable[[int], None]


class Wiring(NamedTuple):
    queue_bytes: int
    blocks: bool
    synchronous: bool
    adapter: Adapter
    before_root: Callable[[int], None]
    operator_mode: object | None
    chooser: Chooser | None
    max_bytes: int | None


class Watching(NamedTuple):
    module: Any
    path: str | None
    """None if the filter leaves it out."""
    class_name: str
    source: str = ""
    has_values: bool = True
    is_fused: bool = False


def as_models(model: Any) -> Models:
    """Several models are told apart by their place in the list."""
    listed = model if isinstance(model, (list, tuple)) else [] if model is None else [model]
    for each in listed:
        if not (is_of_paddle(each) or isinstance(each, getattr(sys.modules.get("torch.nn"), "Module", ()))):
            raise TypeError(f"the model must be a torch.nn.Module or a list of them, not {type(each).__name__}")
    return {str(index) if len(listed) > 1 else "": each for index, each in enumerate(listed)}


def is_of_paddle(model: Any) -> bool:
    paddle = sys.modules.get("paddle")
    return bool(paddle) and isinstance(model, (paddle.nn.Layer, paddle.inference.Predictor))  # type: ignore[union-attr]


def is_selected(path: str, patterns: Sequence[str]) -> bool:
    """A pattern may leave out the start of the path, and selects all that lies inside what it matches."""
    return not patterns or any(fnmatchcase(f".{path}.", f"*.{pattern}.*") for pattern in patterns)


class Hooks:
    def __init__(
        self, opening: Opening, adapter: Adapter, interceptor: Interceptor, operator_mode: object | None
    ) -> None:
        self._config = config = opening.config
        self._adapter = adapter
        self._interceptor = interceptor
        self._chooser = (
            Chooser(config) if config.list or config.scope or config.tensor_list or config.data_mode else None
        )
        wiring = Wiring(
            config.queue_bytes,
            config.on_full == "block",
            config.synchronous,
            adapter,
            opening.before_root,
            operator_mode,
            self._chooser,
            opening.max_bytes,
        )
        self.tap = Tap(config.dump_path, opening.manifest, opening.peers, wiring)
        adapter.on_failure = self.tap.fail
        self._step: int | None = None
        self._models: Models = {}
        self._settings: dict[str, str] = {}
        interceptor.install()

    def follow(self, models: Models) -> None:
        if list(map(id, models.values())) != list(map(id, self._models.values())):
            self._models = models
            self._attach()

    def prepare_step(self, step: int) -> None:
        """Before each stretch of recording."""
        if step != self._step:
            self._step = step
            self._begin_step(step)

    def listen(self, on: bool) -> None:
        self._interceptor.listen(self.tap, on)

    def finish_step(self) -> None:
        """After a step that was recorded."""

    def discard_step(self, step: int) -> None:
        self._step = None
        self.tap.discard_step(step)

    def release(self) -> None:
        if self._chooser and not self._chooser.has_chosen and self._step is not None:
            say("no op matched the config's list and scope, so none was recorded")
        self._interceptor.uninstall()
        self.tap.watch([], [])
        self._adapter.close()

    def _attach(self) -> None:
        raise NotImplementedError

    def _begin_step(self, step: int) -> None:
        if self._chooser:
            self._chooser.begin_step()

    def _note(self, current: Mapping[str, str]) -> None:
        for name, value in current.items():
            if self._settings.get(name) != value:
                self._settings[name] = value
                self.tap.setting(name, value)
