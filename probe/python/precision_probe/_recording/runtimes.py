"""The frameworks whose models can be recorded. Each has one file, which defines a `Runtime` named `RUNTIME`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .hooks import Hooks, Models, Opening
    from .session import Session

RUNTIMES = {
    "torch": ".._torch.runtime",
    "paddle": ".._paddle",
    "mindspore": ".._mindspore.runtime",
    "flax": ".._flax.runtime",
    "onnxruntime": ".._onnx.runtime",
}
"""Our file for each framework's package. The file imports that package, so it is loaded only after the program has."""
_DEFAULT = "torch"
"""For a recording that opens before the program has handed over a model or imported a framework."""


def _has_parameters(module: Any) -> bool:
    return any(parameter is not None for _, parameter in module._parameters.items())


class Modules(NamedTuple):
    """How a framework builds a model from modules."""

    base: type
    """Each call of a module goes through this class's `__call__`."""
    children: Callable[[Any], Iterable[Any]]
    is_compiling: Callable[[], bool]
    has_weights: Callable[[Any], bool] = _has_parameters
    """Of its own."""


class Runtime(NamedTuple):
    model_classes: tuple[type, ...]
    open_hooks: Callable[[Opening], Hooks]
    modules: Modules | None = None
    """Without modules there are no calls to intercept, so a file in `_engines` must report each run."""
    predictor_class: type | None = None
    """Its `run` method runs an exported model. Under `probe run`, each call of that method is a step."""
    expect_model: Callable[[Session], None] | None = None
    """Told of each new debugger, which gets its model only when it is first started."""
    takes_models: bool = True
    """Whether a program can hand its models to a recording."""


@functools.cache
def of_framework(package: str) -> Runtime:
    runtime: Runtime = importlib.import_module(RUNTIMES[package], __package__).RUNTIME
    return runtime


def in_use() -> Iterator[Runtime]:
    """Those whose frameworks the program has imported, in the order of the list."""
    return (of_framework(package) for package in RUNTIMES if sys.modules.get(package))


def of_models(models: Models) -> Runtime:
    for runtime in in_use():
        if any(isinstance(model, runtime.model_classes) for model in models.values()):
            return runtime
    return next((runtime for runtime in in_use() if runtime.modules), None) or of_framework(_DEFAULT)


def as_models(model: Any) -> Models:
    """Checks what a program hands over. Several models are told apart by their place in the list."""
    listed = model if isinstance(model, (list, tuple)) else [] if model is None else [model]
    for each in listed:
        if not _can_be_handed_over(each):
            kinds = "a torch.nn.Module, its like in Paddle, MindSpore or Flax, or a list of them"
            raise TypeError(f"the model must be {kinds}, not {type(each).__name__}")
    return {str(index) if len(listed) > 1 else "": each for index, each in enumerate(listed)}


def _can_be_handed_over(model: Any) -> bool:
    """It is asked in every step, where a plain loop is quicker than generators."""
    for package in RUNTIMES:
        if sys.modules.get(package) and isinstance(model, of_framework(package).model_classes):
            return of_framework(package).takes_models
    return False
