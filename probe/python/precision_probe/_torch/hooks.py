"""Keeps a tap attached to a PyTorch model: its modules, its weights and the settings that it runs under."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._messages import say
from .._native import BACKWARD_LEFT_OUT, LAYERS_ONLY, WatchedClass
from .._recording.gradients import GradientRecorder
from .._recording.hooks import ForwardPass, Hooks, Layers, Opening, Watching, is_selected
from .._recording.steps import Driver
from .._watch.ledger import Ledger
from .._watch.transformers_cache import CacheLedger, cache_among, is_decoding
from . import backward, beams, forward, generation, graphs, methods, noise, roles, schedulers, settings, tree, updates
from .adapter import TorchAdapter
from .autograd import TorchAutograd, is_in_backward_pass
from .backends import has_streams, is_capturing
from .calls import interceptor
from .captures import GraphRecorder
from .compiled import CompiledTaps
from .net import Net
from .operators import OperatorMode
from .weights import record_weights

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
"""These take another path, with other rounding, when they see a function mode."""


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A short-lived tuple for each module would set off collections, and a full one walks the whole model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class TorchHooks(Hooks):
    def __init__(self, opening: Opening) -> None:
        config = opening.config
        self._mode = OperatorMode() if config.level in ("L1", "mix") else None
        self._torch_adapter = TorchAdapter(config)
        super().__init__(opening, self._torch_adapter, None if config.only_watches else interceptor, self._mode)
        if self._mode:
            self._mode.tap = self.tap
        self._replay = opening.target.replay if opening.target else None
        self._net = Net(self.tap)
        self._compiled = CompiledTaps(self.tap, config, opening.steps, self._net)
        self._graphs = GraphRecorder(self.tap, self._torch_adapter, opening.steps, self._net)
        self._expects_compilation = False
        self._methods = methods.MethodRecorder(self.tap, opening.steps, self._is_selected)
        self._finalizers: list[weakref.finalize[..., nn.Module]] = []
        self._tables: set[tuple[str, int, int | None]] = set()
        self._classes_with_roles: set[str] = set()
        self._selected: dict[str, weakref.ref[nn.Module]] = {}
        self._unweighed: list[tree.NamedWeight] = []
        self._devices: set[torch.device] = set()
        self._steps_between_scans = self._steps_until_scan = 1
        self._note(settings.of_libraries())
        graphs.watch()
        graphs.listeners.append(self._graphs)
        self._steps = opening.steps
        beams.add_listener(self._save_beam_parents)
        self._sampler = generation.SamplerRecorder(self.tap, config, opening.steps, self._is_recorded)
        generation.recorders.append(self._sampler)
        self._noise = noise.NoiseRecorder(self.tap, opening.steps)
        self._scheduler = schedulers.SchedulerRecorder(self.tap, opening.steps)
        if not self._replay:
            noise.recorders.append(self._noise)
            if is_selected(schedulers.NAME, config.modules) and not (config.list or config.scope):
                schedulers.recorders.append(self._scheduler)
        self._gradients = (
            GradientRecorder(self.tap, config, opening.steps, TorchAutograd()) if config.backward else None
        )
        if self._gradients:
            backward.add_recorder(self._gradients)
        self._cache = None if self._replay else CacheLedger(Ledger(self.tap, config.watch))
        self._was_idle = True
        self._updates = updates.UpdateRecorder(self.tap, opening.steps, self._is_capturing)
        # A flight recorder must not write something at each of an optimiser's steps.
        self._follows_updates = not (self._replay or config.keep_last)
        if self._follows_updates:
            updates.recorders.append(self._updates)
            updates.watch()
        backward.watch()
        backward.listeners.append(self._backward_pass)

    def prepare_step(self, step: int) -> None:
        super().prepare_step(step)
        if self.tap.take_strangers():
            self._look_for_new_modules()
        self._record_new_weights()
        if self._was_idle:
            self._was_idle = False
            self._updates.look_for_writes()
        self._updates.read_changed()
        schedulers.watch()
        noise.watch()
        self._note(settings.of_numerics({device.type for device in self._devices}))

    def listen(self, on: bool) -> None:
        super().listen(on)
        if self._replay:
            self._replay.listen(on and self.tap.recording)
        # With a filter, the mode is pushed only inside the selected modules, and the rest runs at full speed.
        if not self._config.modules:
            self.tap.follow_operators(on)

    def finish_step(self, *, needs_a_pass: bool, has_tokens: bool) -> None:
        self._compiled.finish_step()
        self._net.finish_step(needs_a_pass=needs_a_pass, has_tokens=has_tokens)

    def expect_compilation(self) -> None:
        if not self._expects_compilation:
            self._expects_compilation = True
            self._hook_compiled_code(tree.Survey(self._models))

    def join_capture(self) -> Callable[[], None] | None:
        return self._graphs.join(self._accelerators())

    def meet_pass(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ForwardPass:
        methods.stop_waiting()
        # With a static cache, `generate` runs the prefill eagerly, and the other steps through this compiled function.
        if "_compiled_call" in vars(module):
            self.expect_compilation()
        rows = forward.token_rows(args, kwargs, is_captured=self.tap.capturing)
        described = ForwardPass(id(module), rows, forward.device_inputs(args, kwargs))
        self._graphs.note_pass(described)
        return described

    def begin_pass(self, forward: ForwardPass, *, begins_step: bool) -> None:
        self._net.note_pass()
        self._noise.save_early_draws()
        if begins_step:
            self._graphs.note_step(forward)

    def follow_method(self, module: nn.Module) -> Callable[[], None] | None:
        is_a_model = any(module is model for model in self._models.values())
        return None if is_a_model or is_in_backward_pass() else self._methods.around_this_call()

    def follow_state(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], None] | None:
        cache = cache_among((*args, *kwargs.values()))
        if self._steps.driver is not Driver.ENGINE and not is_decoding(cache):
            self._updates.look_for_writes()
            self._updates.read_changed()
        self._updates.note_pass(module)
        if cache is None or not self._cache or self._expects_compilation or is_in_backward_pass():
            return None
        return self._cache.around_pass(self._steps.number, cache)

    def use_idle_time(self) -> None:
        self._was_idle = True
        self._updates.read_changed()

    def save_tokens(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if module is self._models.get("") and "" not in self._selected and (tokens := forward.tokens(kwargs)):
            self._steps.save(tokens, "model_inputs")

    def take_captured_steps(self) -> int:
        return self._graphs.take_captured_steps()

    def device_bytes(self) -> int:
        return sum(arena.size for arena in self._torch_adapter.arenas())

    def release(self) -> None:
        if self._graphs in graphs.listeners:
            graphs.listeners.remove(self._graphs)
        beams.remove_listener(self._save_beam_parents)
        if self._sampler in generation.recorders:
            generation.recorders.remove(self._sampler)
            backward.listeners.remove(self._backward_pass)
        if self._updates in updates.recorders:
            updates.recorders.remove(self._updates)
        if self._noise in noise.recorders:
            noise.recorders.remove(self._noise)
        if self._scheduler in schedulers.recorders:
            schedulers.recorders.remove(self._scheduler)
        if self._gradients:
            backward.remove_recorder(self._gradients)
        self._compiled.release()
        self._release_weights_with([])
        methods.stop_waiting()
        super().release()
        # The tap holds the mode, and the garbage collector cannot see into the tap.
        if self._mode:
            self._mode.tap = None

    def _is_selected(self, module: nn.Module) -> bool:
        selected = (reference() for reference in self._selected.values())
        return any(it is not None and tree.uncompiled(it) is module for it in selected)

    def _release_weights_with(self, models: Sequence[tuple[nn.Module, list[int]]]) -> None:
        """The tap holds the weights at these addresses, until their model is deleted."""
        for finalizer in self._finalizers:
            finalizer.detach()
        self._finalizers = [weakref.finalize(model, self.tap.unwatch_weights, held) for model, held in models]

    def _is_recorded(self, model: nn.Module) -> bool:
        """A wrapper may be recorded in the place of the model that generates, and so may a part of that."""
        roots = self._models.values()
        return any(model in root.modules() or root in model.modules() for root in roots)

    @contextlib.contextmanager
    def _backward_pass(self) -> Iterator[None]:
        with self._gradients.backward_pass() if self._gradients else contextlib.nullcontext():
            yield
        if self.tap.recording and self._models and not (self._gradients and self._gradients.has_recorded):
            self._note({BACKWARD_LEFT_OUT: "not recorded"})

    def _save_beam_parents(self, parents: torch.Tensor) -> None:
        if self.tap.recording and self._models:
            self._steps.save(parents, "beam_parents")

    @_without_garbage_collection()
    def _attach(self) -> None:
        survey = tree.Survey(self._models)
        self._scan(survey)
        generation.watch()
        schedulers.watch()
        noise.watch()
        if not self._selected:
            examples = [path for path in survey.modules if path][:4]
            say(f"no module matches {list(self._config.modules)}, so none is recorded; paths look like {examples}")
        self._devices |= survey.devices
        self._hook_compiled_code(survey)
        self._compiled.follow_into_functions(self._models, self._main_device())
        if self._replay:
            self._replay.follow(survey.modules)
        self._note(settings.of_model(next(iter(self._models.values())), survey.devices))
        if self._config.layers_only:
            self._note({LAYERS_ONLY: "in every step"})
        graphs.watch()
        # An engine sizes its cache by the memory that is left, and no arena can be made during a capture.
        for device in self._accelerators():
            self._torch_adapter.arena(str(device))

    def _hook_compiled_code(self, survey: tree.Survey) -> None:
        compiled = {path: survey.modules[path] for path in survey.compiled}
        if self._expects_compilation:
            compiled.update(self._models)
        layers, config = Layers(self._models), self._config
        # In compiled code only the modules that are recorded can be seen.
        shows_layers = not (compiled and (config.skip_compiled or config.modules))
        self._net.expects_layers = shows_layers and any(layers.place_of(path)[1] for path in survey.modules)
        if compiled and not config.skip_compiled:
            hooked = {path: survey.modules[path] for path in self._selected if path in survey.modules}
            if config.layers_only:
                hooked = {path: module for path, module in hooked.items() if not layers.is_inside_one(path)}
            self._compiled.attach(compiled, hooked, self._main_device())

    def _main_device(self) -> torch.device:
        return next(iter(self._accelerators()), torch.device("cpu"))

    def _accelerators(self) -> list[torch.device]:
        return [device for device in self._devices if has_streams(device)]

    def _is_capturing(self) -> bool:
        return any(map(is_capturing, self._accelerators()))

    def _begin_step(self, step: int) -> None:
        super()._begin_step(step)
        self._net.begin_step()
        if self._mode:
            self._mode.collective_calls.clear()
        if self._replay:
            self._replay.begin_step(step)

    def _scan(self, survey: tree.Survey) -> bool:
        """Returns whether a selected module is new."""
        selected = modules = survey.modules
        if patterns := self._config.modules:
            selected = {path: module for path, module in modules.items() if is_selected(path, patterns)}
        new = selected
        if known := self._selected:
            new = {
                path: module for path, module in selected.items() if path not in known or known[path]() is not module
            }
        self._selected = {path: weakref.ref(module) for path, module in selected.items()}
        # Buffers may hold running state, so they come first, and are read before the model runs.
        weights = survey.buffers + survey.parameters
        self._unweighed += weights if new is modules else [weight for weight in weights if weight[0] in new]
        if self._follows_updates:
            self._updates.follow(new)
        if self._gradients:
            self._gradients.follow(selected)
        layers = Layers(self._models)
        classes = {kind: self._watched_class(kind) for kind in set(survey.classes)}
        watching: list[Watching] = [
            (module, path if not patterns or path in selected else None, classes[kind], layers.place_of(path))
            for (path, module), kind in zip(modules.items(), survey.classes)
        ]
        sparing = self._models.values() if self._mode and not self._config.keep_weights else ()
        spared = [(model, dict(tree.weight_storages(model))) for model in sparing]
        self.tap.watch(watching, [held for _, storages in spared for held in storages.items()])
        self._release_weights_with([(model, list(storages)) for model, storages in spared])
        for table in survey.tables:
            if table not in self._tables:
                self._tables.add(table)
                self.tap.table(*table)
        for name, role in roles.ROLES.by_class_name(classes).items():
            if name not in self._classes_with_roles:
                self._classes_with_roles.add(name)
                self.tap.class_role(name, role)
        # From these a summary knows which axis of a tensor holds its channels.
        if any(issubclass(kind, nn.modules.conv._ConvNd) for kind in classes):
            made = (it for _, name, _, it in survey.parameters if name == "weight" and not nn.parameter.is_lazy(it))
            self.tap.note_weight_shapes([list(weight.shape) for weight in made])
        return bool(new)

    def _watched_class(self, kind: type) -> WatchedClass:
        has_values = self._config.level != "L1" or self._config.layers_only
        is_fused = self._mode is not None and issubclass(kind, _FUSED)
        return WatchedClass(kind.__name__, tree.source_of(kind), has_values, is_fused)

    def _look_for_new_modules(self) -> None:
        """Some models build throwaway modules in every pass, so a scan that finds nothing delays the next."""
        self._steps_until_scan -= 1
        if self._steps_until_scan == 0:
            has_news = self._scan(tree.Survey(self._models))
            self._steps_between_scans = 1 if has_news else 2 * self._steps_between_scans
            self._steps_until_scan = self._steps_between_scans

    def _record_new_weights(self) -> None:
        # The ops that summarise a weight must not become a part of a graph.
        if self._unweighed and not self._is_capturing():
            unweighed, self._unweighed = self._unweighed, []
            if self._updates.has_recorded:
                self.tap.weights_from(self._steps.number)
            with _without_garbage_collection():
                record_weights(self.tap, unweighed)
