"""Replay: once a module's inputs or outputs are recorded, they are replaced by the target's.

So each difference that is recorded was made by one module, or by one stretch of its parent's code, alone.
"""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._native import FedTensor, Feed, OpenDump, StoredTensor, Tap, call_module
from .._reading.dump import Tensor as RecordedTensor
from .._recording.config import ConfigError
from .calls import interceptor

_Values = dict[str, Any]


class Replay:
    def __init__(self, target: OpenDump | Feed, name: str, rank: int) -> None:
        self._target = target
        self._name = name
        ranks = dict(target.steps())
        self._rank = rank if rank in ranks or len(ranks) > 1 else next(iter(ranks))
        if not ranks.get(self._rank):
            raise ConfigError(f"{name}: it holds no step of rank {rank} to replay")
        self._first_step = ranks[self._rank][0]
        self._paths: dict[int, str] = {}
        self._calls: dict[str, list[tuple[_Values, _Values]]] = {}
        self._made: Counter[str] = Counter()
        self._weights: set[int] = set()
        self._handed_out: dict[int, Tensor] = {}
        """By the address of their storage, which holding them keeps theirs."""

    def check(self, modules: Mapping[str, nn.Module]) -> None:
        """Raises unless the target ran these modules."""
        calls = self._target.calls(self._first_step, self._rank)
        ran = {site[1] for site, _, _, outputs in calls if site[0] == "module" and site[1] and outputs}
        if not ran:
            raise ConfigError(
                f'{self._name}: it holds no tensors of modules to replay; record with level="L0" or "mix"'
            )
        if 2 * len(ran & set(modules)) < len(ran):
            example = min(ran - set(modules))
            raise ConfigError(f"{self._name}: it is of another model, which has modules such as {example}")

    def follow(self, modules: Mapping[str, nn.Module]) -> None:
        self._paths = {id(module): path for path, module in modules.items()}
        weights = (
            weight for module in modules.values() for weight in (*module.parameters(False), *module.buffers(False))
        )
        self._weights = set(map(_storage, weights))

    def begin_step(self, step: int) -> None:
        self._calls, self._made, self._handed_out = defaultdict(list), Counter(), {}
        for (kind, path, _, _), _, inputs, outputs in self._target.calls(step, self._rank):
            if kind == "module":
                self._calls[path].append((dict(inputs), dict(outputs)))

    def listen(self, on: bool) -> None:
        interceptor.call = self._call if on else call_module

    def _call(
        self,
        taps: tuple[Tap, ...],
        module: Any,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        path = self._paths.get(id(module))
        if path is None or self._made[path] >= len(self._calls[path]):
            return call_module(taps, module, call, args, kwargs)
        inputs, outputs = self._calls[path][self._made[path]]
        self._made[path] += 1
        # What the program itself hands over is never written to.
        is_inner = taps[0].depth() > 0

        def run(*args: Any, **kwargs: Any) -> Any:
            return call(
                *self._replace("input", args, inputs, is_inner), **self._replace("kwargs", kwargs, inputs, is_inner)
            )

        return self._replace("output", call_module(taps, module, run, args, kwargs), outputs, False)

    def _replace(self, slot: str, value: Any, recorded: _Values, may_overwrite: bool) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, recorded.get("output.0" if slot == "output" else slot), may_overwrite)
        if isinstance(value, float):
            return theirs if isinstance(theirs := recorded.get(slot), float) else value
        if isinstance(value, (tuple, list)):
            items = [self._replace(f"{slot}.{at}", item, recorded, may_overwrite) for at, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, dict):
            replaced = value
            for key, item in value.items():
                if (new := self._replace(f"{slot}.{key}", item, recorded, may_overwrite)) is not item:
                    replaced = copy.copy(value) if replaced is value else replaced
                    replaced[key] = new
            return replaced
        return value

    def _tensor(self, ours: Tensor, stored: Any, may_overwrite: bool) -> Tensor:
        is_known = _storage(ours) in self._handed_out or _storage(ours) in self._weights
        self._handed_out[_storage(ours)] = ours
        theirs = _load(stored)
        if theirs is None or theirs.is_floating_point() != ours.is_floating_point():
            return ours
        theirs = theirs.to(ours.device, ours.dtype)
        if isinstance(stored, FedTensor) and (rows := stored.rows):
            # The target did not compute the other rows, so those stay the reference's own.
            patched = ours.detach().reshape(-1, theirs.numel() // len(rows)).clone()
            patched[rows] = theirs.reshape(len(rows), -1)
            theirs = patched.reshape(ours.shape)
        if theirs.numel() != ours.numel() or theirs.shape[-1:] != ours.shape[-1:]:
            return ours
        theirs = theirs.reshape(ours.shape)
        # The parent may hold on to what it has just made, as to a residual, and must go on from the target's too.
        if may_overwrite and not is_known and ours.is_floating_point() and ours.is_contiguous():
            ours.detach().copy_(theirs)
            return ours
        self._handed_out[_storage(theirs)] = theirs
        return theirs


def _load(stored: object) -> Tensor | None:
    if isinstance(stored, StoredTensor) and stored.has_elements:
        return RecordedTensor(stored).torch()
    if isinstance(stored, FedTensor) and (data := stored.elements()):
        return torch.frombuffer(data, dtype=getattr(torch, stored.dtype)).reshape(stored.shape)
    return None


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
