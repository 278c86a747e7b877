"""Keeps a tap attached to MindSpore's cells."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mindspore
from mindspore import mint, nn

from .._messages import say
from .._native import BACKWARD_LEFT_OUT, LAYERS_ONLY, Tap, Unread, WatchedClass, call_module, record_weight
from .._recording.adapter import Adapter, Description
from .._recording.calls import Interceptor
from .._recording.gradients import GradientRecorder
from .._recording.hooks import Hooks, Layers, Opening, Weight, is_selected
from .._recording.roles import Roles
from .autograd import MindSporeAutograd, around_backward_passes
from .runtime import CELLS

_ROLES = Roles(
    [nn, mint.nn],
    {
        "product": "Dense Linear",
        "lookup": "Embedding",
        "norm": "LayerNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d",
        "convolution": "Conv1d Conv2d Conv3d",
        "softmax": "Softmax LogSoftmax",
        "elementwise": "ELU GELU LeakyReLU Mish ReLU SiLU Sigmoid Tanh",
    },
    "construct",
)


class MindSporeAdapter(Adapter):
    def classify(self, kind: type) -> str:
        return "tensor" if issubclass(kind, (mindspore.Tensor, mindspore.Parameter)) else super().classify(kind)

    def describe(self, tensor: Any) -> Description | Unread | str:
        """It copies to the host, which on a device waits for the tensor."""
        is_of_mindspore = isinstance(tensor, (mindspore.Tensor, mindspore.Parameter))
        return super().describe(tensor.asnumpy() if is_of_mindspore else tensor)


class MindSporeHooks(Hooks):
    def __init__(self, opening: Opening) -> None:
        interceptor = Interceptor(CELLS.base, CELLS.is_compiling)
        interceptor.call = self._call
        super().__init__(opening, MindSporeAdapter(), interceptor, None)
        self._autograd, config = MindSporeAutograd(), opening.config
        self._gradients = GradientRecorder(self.tap, config, opening.steps, self._autograd) if config.backward else None
        self._patch = around_backward_passes(self._backward_pass)
        self._note({"mindspore": mindspore.__version__, "devices": mindspore.get_context("device_target").lower()})
        if config.layers_only:
            self._note({LAYERS_ONLY: "in every step"})
        if config.level != "L0":
            say("MindSpore's cells are recorded, and its operators are not")
        if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
            say("in graph mode only the outermost cell is recorded; set PYNATIVE_MODE to see inside it")

    def release(self) -> None:
        self._patch.undo()
        super().release()

    def _call(
        self, taps: tuple[Tap, ...], cell: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._gradients:
            call = functools.partial(self._gradients.run, cell, call)
        is_recomputed = self._autograd.is_in_backward_pass()
        return call(*args, **kwargs) if is_recomputed else call_module(taps, cell, call, args, kwargs)

    @contextlib.contextmanager
    def _backward_pass(self) -> Iterator[None]:
        self._autograd.backward_passes += 1
        try:
            with self._gradients.backward_pass() if self._gradients else contextlib.nullcontext():
                yield
        finally:
            self._autograd.backward_passes -= 1
        if self.tap.recording and not (self._gradients and self._gradients.has_recorded):
            self._note({BACKWARD_LEFT_OUT: "not recorded"})

    def _attach(self) -> None:
        cells = {
            path: cell for prefix, model in self._models.items() for path, cell in model.cells_and_names(None, prefix)
        }
        selected = {path: cell for path, cell in cells.items() if is_selected(path, self._config.modules)}
        layers = Layers(self._models)
        watching = [
            (cell, path if path in selected else None, WatchedClass(type(cell).__name__), layers.place_of(path))
            for path, cell in cells.items()
        ]
        self.tap.watch(watching, [])
        for name, role in _ROLES.by_class_name(map(type, cells.values())).items():
            self.tap.class_role(name, role)
        for path, cell in cells.items():
            weights = self._autograd.parameters(cell)
            for name, weight in weights.items() if path in selected else ():
                record_weight(self.tap, Weight(path, name, name.startswith("running_"), weight))
            if _ROLES.of(type(cell)) == "lookup":
                self.tap.table(path, weights["weight"].shape[0], None)
        if self._gradients:
            self._gradients.follow(selected)
