"""What the reference is called with, step by step."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling

from .._native import OpenDump, StoredTensor
from .._reading.dump import Tensor as RecordedTensor
from .._recording.config import ConfigError
from .._recording.hooks import Models
from .._torch.schedulers import NAME as SCHEDULER

Pass = Callable[[], Any]
"""Runs the model once, and returns its output."""

_OF_TOKENS = ("input_ids", "attention_mask", "position_ids", "cache_position", "labels")
"""The inputs that a list of tokens stands for."""


def of_tokens(model: Any, tokens: list[int]) -> Pass:
    """One pass with no cache, however the target batched the request."""
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return lambda: model(input_ids=torch.tensor([tokens], device=model.device), **options)


def are_more_than_tokens(model: Any, target: OpenDump, name: str) -> bool:
    """Whether the target was also given pictures, segments or a text to encode."""
    rank, steps = target.steps()[0]
    calls = target.calls(steps[0], rank) if steps else []
    outermost = [(site[1], inputs) for site, parent, inputs, _ in calls if parent is None and site[0] == "module"]
    given = {
        slot.split(".")[1]: stored
        for path, inputs in outermost
        for slot, stored in inputs
        if not path and slot.startswith("kwargs.") and isinstance(stored, StoredTensor)
    }
    known = inspect.signature(model.forward).parameters
    first = [stored for path, inputs in outermost for slot, stored in inputs if not path and slot == "input.0"]
    if first and isinstance(first[0], StoredTensor) and "float" in first[0].dtype:
        given[next(iter(known))] = first[0]
    extras = [
        key
        for key, stored in given.items()
        if key in known and key not in _OF_TOKENS and stored.has_elements and RecordedTensor(stored).numpy().any()
    ]
    # An engine's class may have the name of Transformers' own, and take other arguments.
    is_this_class = target.setting("model") == type(model).__name__ and "positions" not in given
    if extras and not is_this_class:
        raise ConfigError(
            f"{name}: its model was also given {extras[0]}; replay it from your own program, with replay="
        )
    return is_this_class and bool(extras or model.config.is_encoder_decoder)


class RecordedCalls:
    """Makes the target's own outermost calls again. A dump holds no cache, so the reference keeps its own."""

    def __init__(self, models: Models, target: OpenDump, name: str) -> None:
        self._models, self._target, self._name = models, target, name
        self._rank, self.steps = target.steps()[0]
        self._cache: Any = None

    def run(self, step: int) -> Any:
        result, has_encoded = None, False
        for (kind, path, _, _), parent, inputs, outputs in self._target.calls(step, self._rank):
            if path == "beam_parents" and self._cache is not None:
                self._cache.reorder_cache(self._value(dict(inputs + outputs).popitem()[1]))
            if kind != "module" or parent is not None or path == SCHEDULER:
                continue
            args, kwargs = self._arguments(inputs)
            if self._cache is not None and not has_encoded and _continues(args, kwargs):
                kwargs["past_key_values"] = self._cache
            prefix, _, inner = path.partition(".")
            module = (
                self._models[prefix].get_submodule(inner) if "#" in prefix else self._models[""].get_submodule(path)
            )
            result = module(*args, **kwargs)
            self._cache, has_encoded = getattr(result, "past_key_values", None), bool(path)
        return result

    def _arguments(self, inputs: list[tuple[str, Any]]) -> tuple[list[Any], dict[str, Any]]:
        arguments: dict[str, Any] = {"input": {}, "kwargs": {}}
        for slot, value in inputs:
            # An object that a dump cannot hold is there as the name of its class.
            if not (isinstance(value, str) and value.startswith("<")):
                *outer, last = slot.split(".")
                container = arguments
                for key in outer:
                    container = container.setdefault(key, {})
                container[last] = self._value(value)
        return list(map(_rebuilt, arguments["input"].values())), {
            name: _rebuilt(value) for name, value in arguments["kwargs"].items()
        }

    def _value(self, value: Any) -> Any:
        if not isinstance(value, StoredTensor):
            return value
        if not value.has_elements:
            raise ConfigError(f'{self._name}: it lacks an input of its model; record with on_full="block"')
        tensor = RecordedTensor(value).torch().to(self._models[""].device)
        return tensor.float() if tensor.is_floating_point() else tensor


def _rebuilt(value: Any) -> Any:
    """A dump keeps the keys of a container, and not its class. Those of an encoder's result tell what that was."""
    if not isinstance(value, dict):
        return value
    items = {key: _rebuilt(item) for key, item in value.items()}
    if all(key.isdigit() for key in items):
        return tuple(items.values())
    for kind in (BaseModelOutput, BaseModelOutputWithPooling):
        if items.keys() <= {field.name for field in dataclasses.fields(kind)}:
            return kind(**items)
    return items


def _continues(args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call has only the end of its text."""
    if "encoder_outputs" in kwargs:
        return True
    ids, mask = args[0] if args else kwargs.get("input_ids"), kwargs.get("attention_mask")
    if not isinstance(ids, Tensor):
        return False
    return mask.shape[-1] > ids.shape[-1] if isinstance(mask, Tensor) else ids.shape[-1] == 1
