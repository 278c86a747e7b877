"""Replay: once a module's inputs or outputs are recorded, they are replaced by the target's.

So each difference that is recorded was made by one module, or by one stretch of its parent's code, alone.
"""

from __future__ import annotations

import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._native import FedTensor, Feed, OpenDump, StoredTensor, Tap, call_module, keep_quantisation
from .._reading.dump import Tensor as RecordedTensor
from .._recording.config import ConfigError
from .calls import interceptor
from .quantisation import Quantisation
from .replaced import Observer, Replaced

_Values = dict[str, Any]


class _Side(NamedTuple):
    """The inputs of one of the target's calls, or its outputs."""

    path: str
    call: int
    recorded: _Values
    may_overwrite: bool


class Replay:
    def __init__(self, target: OpenDump | Feed, name: str, rank: int, observers: Sequence[Observer] = ()) -> None:
        self._observers = list(observers)
        self._quantisation: Quantisation | None = None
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
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The memory of the weights, and of all that has been recorded already."""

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
        for weight in weights:
            self._meet(weight)
        if not self._quantisation and (precisions := self._target.quantised()):
            self._quantisation = Quantisation(modules, precisions)
            self._observers.append(self._quantisation.see)

    def finish(self, folder: Path) -> None:
        if self._quantisation:
            keep_quantisation(folder, self._quantisation.expected())

    def begin_step(self, step: int) -> None:
        self._calls, self._made = defaultdict(list), Counter()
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
        if path is None:
            return call_module(taps, module, call, args, kwargs)
        # What the program itself hands over is never written to.
        is_inner, results = taps[0].depth() > 0, _Side(path, 0, {}, False)

        # An outermost call may begin a step, so the target's call is looked up only after that.
        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal results
            number = self._made[path]
            if not taps[0].recording or number >= len(self._calls[path]):
                return call(*args, **kwargs)
            self._made[path] += 1
            inputs, outputs = self._calls[path][number]
            given, results = _Side(path, number, inputs, is_inner), _Side(path, number, outputs, False)
            return call(*self._replace("input", args, given), **self._replace("kwargs", kwargs, given))

        result = call_module(taps, module, run, args, kwargs)
        return self._replace("output", result, results)

    def _replace(self, slot: str, value: Any, side: _Side) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(slot, value, side)
        if isinstance(value, float):
            return theirs if isinstance(theirs := side.recorded.get(slot), float) else value
        if isinstance(value, (tuple, list)):
            items = [self._replace(f"{slot}.{at}", item, side) for at, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, dict):
            replaced = value
            for key, item in value.items():
                if (new := self._replace(f"{slot}.{key}", item, side)) is not item:
                    replaced = copy.copy(value) if replaced is value else replaced
                    replaced[key] = new
            return replaced
        return value

    def _tensor(self, slot: str, ours: Tensor, side: _Side) -> Tensor:
        is_new = self._meet(ours)
        stored = side.recorded.get("output.0" if slot == "output" else slot)
        theirs, rows = _load(stored)
        if theirs is None or theirs.is_floating_point() != ours.is_floating_point():
            return ours
        dtype, theirs = theirs.dtype, theirs.to(ours.device, ours.dtype)
        if rows:
            if ours.numel() % (theirs.numel() // len(rows)) or ours.numel() < (rows[-1] + 1) * theirs.numel() // len(
                rows
            ):
                return ours
            # The target did not compute or keep the other rows, so those stay the reference's own.
            patched = ours.detach().reshape(-1, theirs.numel() // len(rows)).clone()
            patched[rows] = theirs.reshape(len(rows), -1)
            theirs = patched.reshape(ours.shape)
        if theirs.numel() != ours.numel() or theirs.shape[-1:] != ours.shape[-1:]:
            return ours
        theirs = theirs.reshape(ours.shape)
        if self._observers:
            maker = side.path if slot.startswith("output") else self._caller_of(side.path)
            if isinstance(stored, FedTensor) and stored.maker is not None:
                maker = stored.maker
            for observer in self._observers:
                observer(Replaced(side.path, side.call, slot, ours, theirs, dtype, maker))
        # The parent may hold on to what it has just made, as to a residual, and must go on from the target's too.
        if side.may_overwrite and is_new and ours.is_floating_point() and ours.is_contiguous():
            ours.detach().copy_(theirs)
            return ours
        self._meet(theirs)
        return theirs

    def _caller_of(self, path: str) -> str:
        """A list of modules is never called."""
        while (path := path.rpartition(".")[0]) and not self._made[path]:
            pass
        return path

    def _meet(self, tensor: Tensor) -> bool:
        """Returns whether its memory is new."""
        if tensor.layout != torch.strided or tensor.untyped_storage() in self._known:
            return False
        self._known.add(tensor.untyped_storage())
        return True


def _load(stored: object) -> tuple[Tensor | None, list[int] | None]:
    """With the rows that it has, unless it has all."""
    if isinstance(stored, StoredTensor) and stored.has_elements:
        return RecordedTensor(stored).torch(), None
    if isinstance(stored, StoredTensor) and (whole := stored.whole_rows()) and whole[0]:
        return torch.frombuffer(whole[1], dtype=getattr(torch, stored.dtype)), whole[0]
    if isinstance(stored, FedTensor) and (data := stored.elements()):
        return torch.frombuffer(data, dtype=getattr(torch, stored.dtype)).reshape(stored.shape), stored.rows
    return None, None
