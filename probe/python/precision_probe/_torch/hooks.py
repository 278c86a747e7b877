"""Keeps a tap attached to a model: its modules, its weights and the settings that it runs under."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from .._config import Config
from .._native import Tap
from .._session import say
from . import calls, settings, tree
from .adapter import Adapter
from .operators import OperatorMode

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
"""These take another path, with other rounding, when they see a function mode."""


class Wiring(NamedTuple):
    queue_bytes: int
    blocks: bool
    synchronous: bool
    adapter: Adapter
    before_root: Callable[[int], None] | None
    operator_mode: OperatorMode | None


class Watching(NamedTuple):
    module: nn.Module
    path: str | None
    """None if the filter leaves it out."""
    class_name: str
    source: str
    has_values: bool
    is_fused: bool


class Hooks:
    def __init__(self, config: Config, manifest: str, peers: str, before_root: Callable[[int], None] | None) -> None:
        blocks = config.on_full == "block"
        self._adapter = Adapter(config.queue_bytes, blocks)
        self._mode = OperatorMode() if config.level in ("L1", "mix") else None
        wiring = Wiring(config.queue_bytes, blocks, config.synchronous, self._adapter, before_root, self._mode)
        self.tap = Tap(config.dump_path, manifest, peers, wiring)
        self._adapter.on_failure = self.tap.fail
        if self._mode:
            self._mode.tap = self.tap
        self._level = config.level
        self._patterns = config.modules
        self._step: int | None = None
        self._tables: set[tuple[str, int, int | None]] = set()
        self._models: Sequence[nn.Module] = ()
        self._selected: dict[str, nn.Module] = {}
        self._unweighed: dict[str, nn.Module] = {}
        self._settings: dict[str, str] = {}
        self._device_types: set[str] = set()
        self._steps_between_scans = self._steps_until_scan = 1
        self._note(settings.of_libraries())
        calls.install()

    def follow(self, models: Sequence[nn.Module]) -> None:
        if list(map(id, models)) == list(map(id, self._models)):
            return
        self._models = models
        self._scan()
        if not self._selected:
            examples = [path for path, _ in tree.named_modules(models) if path][:4]
            say(f"no module matches {list(self._patterns)}, so none is recorded; paths look like {examples}")
        if any(tree.is_compiled(module) for _, module in tree.named_modules(models)):
            say("modules inside torch.compile are not recorded; run the model in eager mode to see them")
        devices = {parameter.device for model in models for parameter in model.parameters()}
        self._device_types |= {device.type for device in devices}
        self._note(settings.of_model(models[0], devices))

    def prepare_step(self, step: int) -> None:
        if self._mode and step != self._step:
            self._mode.collective_calls.clear()
        self._step = step
        if self.tap.take_strangers():
            self._look_for_new_modules()
        while self._unweighed:
            self._weigh(*self._unweighed.popitem())
        self._note(settings.of_numerics(self._device_types))

    def listen(self, on: bool) -> None:
        calls.listen(self.tap, on)
        # With a filter, the mode is pushed only inside the selected modules, and the rest runs at full speed.
        if not self._patterns:
            self.tap.follow_operators(on)

    def release(self) -> None:
        calls.uninstall()
        self.tap.watch([], [])
        self._adapter.close()

    def _scan(self) -> bool:
        """Returns whether a selected module is new."""
        modules = dict(tree.named_modules(self._models))
        selected = {path: module for path, module in modules.items() if tree.is_selected(path, self._patterns)}
        new = {path: module for path, module in selected.items() if self._selected.get(path) is not module}
        self._selected = selected
        self._unweighed.update(reversed(new.items()))
        watching = [
            Watching(
                module,
                path if path in selected else None,
                type(module).__name__,
                tree.source_of(type(module)),
                has_values=self._level != "L1",
                is_fused=self._mode is not None and isinstance(module, _FUSED),
            )
            for path, module in modules.items()
        ]
        self.tap.watch(watching, list(tree.weight_storages(self._models)) if self._mode else [])
        for table in tree.tables(modules):
            if table not in self._tables:
                self._tables.add(table)
                self.tap.table(*table)
        return bool(new)

    def _look_for_new_modules(self) -> None:
        """Some models build throwaway modules in every pass, so a scan that finds nothing delays the next."""
        self._steps_until_scan -= 1
        if self._steps_until_scan == 0:
            self._steps_between_scans = 1 if self._scan() else 2 * self._steps_between_scans
            self._steps_until_scan = self._steps_between_scans

    def _weigh(self, path: str, module: nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            self.tap.weight(path, name, False, parameter)
        for name, buffer in module.named_buffers(recurse=False):
            self.tap.weight(path, name, True, buffer)

    def _note(self, current: dict[str, str]) -> None:
        for name, value in current.items():
            if self._settings.get(name) != value:
                self._settings[name] = value
                self.tap.setting(name, value)
