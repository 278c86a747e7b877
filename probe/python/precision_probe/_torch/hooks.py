"""Keeps a tap attached to a model: its modules, its weights and the settings that it runs under."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from .._config import Config
from .._native import Tap
from .._session import say
from . import calls, settings, tree
from .adapter import Adapter


class Hooks:
    def __init__(self, tap: Tap, adapter: Adapter, config: Config) -> None:
        self._tap = tap
        self._adapter = adapter
        self._patterns = config.modules
        self._models: Sequence[nn.Module] = ()
        self._selected: dict[str, nn.Module] = {}
        self._unweighed: dict[str, nn.Module] = {}
        self._settings: dict[str, str] = {}
        self._device_types: set[str] = set()
        self._steps_between_scans = self._steps_until_scan = 1
        adapter.on_failure = tap.fail
        self._note(settings.of_libraries())
        calls.install()

    @property
    def has_model(self) -> bool:
        return bool(self._models)

    def follow(self, models: Sequence[nn.Module]) -> None:
        if list(map(id, models)) == list(map(id, self._models)):
            return
        self._models = models
        self._scan()
        if not self._selected:
            examples = [path for path, _ in tree.named_modules(models) if path][:4]
            say(f"no module matches {list(self._patterns)}, so none is recorded; paths look like {examples}")
        devices = {parameter.device for model in models for parameter in model.parameters()}
        self._device_types |= {device.type for device in devices}
        self._note(settings.of_model(models[0], devices))

    def prepare_step(self) -> None:
        if self._tap.take_strangers():
            self._look_for_new_modules()
        while self._unweighed:
            self._weigh(*self._unweighed.popitem())
        self._note(settings.of_numerics(self._device_types))

    def listen(self, on: bool) -> None:
        calls.listen(self._tap, on)

    def release(self) -> None:
        calls.uninstall()
        self._tap.watch([])
        self._adapter.close()

    def _scan(self) -> bool:
        """Returns whether a selected module is new."""
        modules = dict(tree.named_modules(self._models))
        selected = {path: module for path, module in modules.items() if tree.is_selected(path, self._patterns)}
        new = {path: module for path, module in selected.items() if self._selected.get(path) is not module}
        self._selected = selected
        self._unweighed.update(reversed(new.items()))
        self._tap.watch(
            [(each, path if path in selected else None, type(each).__name__) for path, each in modules.items()]
        )
        return bool(new)

    def _look_for_new_modules(self) -> None:
        """Some models build throwaway modules in every pass, so a scan that finds nothing delays the next."""
        self._steps_until_scan -= 1
        if self._steps_until_scan == 0:
            self._steps_between_scans = 1 if self._scan() else 2 * self._steps_between_scans
            self._steps_until_scan = self._steps_between_scans

    def _weigh(self, path: str, module: nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            self._tap.weight(path, name, False, parameter)
        for name, buffer in module.named_buffers(recurse=False):
            self._tap.weight(path, name, True, buffer)

    def _note(self, current: dict[str, str]) -> None:
        for name, value in current.items():
            if self._settings.get(name) != value:
                self._settings[name] = value
                self._tap.setting(name, value)
