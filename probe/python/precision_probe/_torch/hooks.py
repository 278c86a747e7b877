"""Keeps a tap attached to a PyTorch model: its modules, its weights and the settings that it runs under."""

from __future__ import annotations

from torch import nn

from .._hooks import Hooks, Opening, Watching, is_selected
from .._messages import say
from . import graphs, settings, tree
from .adapter import TorchAdapter
from .calls import interceptor
from .compiled import CompiledTaps
from .operators import OperatorMode
from .replay import Replay

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
"""These take another path, with other rounding, when they see a function mode."""


class TorchHooks(Hooks):
    def __init__(self, opening: Opening, replay: Replay | None) -> None:
        config = opening.config
        self._mode = OperatorMode() if config.level in ("L1", "mix") else None
        super().__init__(opening, TorchAdapter(config.queue_bytes, config.on_full == "block"), interceptor, self._mode)
        if self._mode:
            self._mode.tap = self.tap
        self._replay = replay
        self._compiled = CompiledTaps(self.tap)
        self._tables: set[tuple[str, int, int | None]] = set()
        self._selected: dict[str, nn.Module] = {}
        self._unweighed: dict[str, nn.Module] = {}
        self._device_types: set[str] = set()
        self._steps_between_scans = self._steps_until_scan = 1
        self._note(settings.of_libraries())
        graphs.watch()

    def prepare_step(self, step: int) -> None:
        super().prepare_step(step)
        if self.tap.take_strangers():
            self._look_for_new_modules()
        while self._unweighed:
            self._weigh(*self._unweighed.popitem())
        self._note(settings.of_numerics(self._device_types))

    def listen(self, on: bool) -> None:
        super().listen(on)
        if self._replay:
            self._replay.listen(on and self.tap.recording)
        # With a filter, the mode is pushed only inside the selected modules, and the rest runs at full speed.
        if not self._config.modules:
            self.tap.follow_operators(on)

    def finish_step(self) -> None:
        self._compiled.finish_step()

    def release(self) -> None:
        self._compiled.release()
        super().release()

    def _attach(self) -> None:
        self._scan()
        modules = dict(tree.named_modules(self._models))
        if not self._selected:
            examples = [path for path in modules if path][:4]
            say(f"no module matches {list(self._config.modules)}, so none is recorded; paths look like {examples}")
        if not self._config.skip_compiled:
            self._compiled.attach(modules, self._selected)
        if self._replay:
            self._replay.follow(self._selected)
        devices = {parameter.device for model in self._models.values() for parameter in model.parameters()}
        self._device_types |= {device.type for device in devices}
        self._note(settings.of_model(next(iter(self._models.values())), devices))

    def _begin_step(self, step: int) -> None:
        super()._begin_step(step)
        if self._mode:
            self._mode.collective_calls.clear()
        if self._replay:
            self._replay.begin_step(step)

    def _scan(self) -> bool:
        """Returns whether a selected module is new."""
        modules = dict(tree.named_modules(self._models))
        selected = {path: module for path, module in modules.items() if is_selected(path, self._config.modules)}
        new = {path: module for path, module in selected.items() if self._selected.get(path) is not module}
        self._selected = selected
        self._unweighed.update(reversed(new.items()))
        watching = [
            Watching(
                module,
                path if path in selected else None,
                type(tree.uncompiled(module)).__name__,
                tree.source_of(type(tree.uncompiled(module))),
                has_values=self._config.level != "L1",
                is_fused=self._mode is not None and isinstance(module, _FUSED),
            )
            for path, module in modules.items()
        ]
        spares_weights = self._mode and not self._config.keep_weights
        self.tap.watch(watching, list(tree.weight_storages(self._models.values())) if spares_weights else [])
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
        for name, parameter in tree.uncompiled(module).named_parameters(recurse=False):
            self.tap.weight(path, name, False, parameter)
        for name, buffer in tree.uncompiled(module).named_buffers(recurse=False):
            self.tap.weight(path, name, True, buffer)
