"""Keeps the ledger for the cache that a model of Transformers is handed.

What was written is listed in an attribute of the cache, as plain data. So a copy of the cache knows it too, also in
another process.
"""

from __future__ import annotations

import functools
import secrets
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from . import notes
from .ledger import Access, Ledger, Measured, Pages, alike_layers, joined, measure

_ATTRIBUTE = "_probe_ledger"
_WHOLE_HISTORY = ("DynamicLayer", "LinearAttentionAndFullAttentionLayer")
"""The layers whose keys and values only ever grow."""
_RECURRENT = ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer")
_PASSES_BETWEEN_NOTES = 16
"""While a model decodes, so that the ledger costs a step next to nothing."""


_Marks = tuple[list[int], "list[int] | None"]
"""The addresses of some tensors, and their version counters. Those that were made in inference mode have none."""


class _Entry(TypedDict):
    requests: list[str]
    writes: list[tuple[int, int, int]]
    """The first position of each write, the one after its last, and its first key. Each row has a run of keys."""
    state_key: int | None
    """The first row's key for the recurrent state, unless that has changed since it was noted."""
    passes: int
    """Since the latest write was noted."""
    length: int
    owner: int
    marks: _Marks
    """Of its tensors after the latest pass."""
    state_passes: int | None
    is_plain: bool
    """Each layer has keys and values, and nothing else."""


class _Contents(NamedTuple):
    """By the number of the layer."""

    attention: dict[int, list[Tensor]]
    recurrent: dict[int, list[Tensor]]

    def tensors(self) -> list[Tensor]:
        return [tensor for layers in self for tensors in layers.values() for tensor in tensors]

    def length(self) -> int:
        return min((keys.shape[2] for keys, _ in self.attention.values()), default=0)


def _marks(tensors: Sequence[Tensor]) -> _Marks:
    try:
        return list(map(id, tensors)), [tensor._version for tensor in tensors]
    except RuntimeError:
        return list(map(id, tensors)), None


def _keys_and_values(cache: Any) -> list[Tensor]:
    """A decode step has no time for more than this look at a plain cache."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values) if tensor is not None]


def _state_passes(cache: Any, contents: _Contents, is_copy: bool = False) -> int | None:
    """It changes with each pass, also with one that we do not see. None if only the device could tell."""
    counter = getattr(cache.layers[min(contents.recurrent, default=0)], "cumulative_length_linear", None)
    if counter is not None and counter.is_cpu:
        return int(counter)
    return None if counter is None or is_copy or counter.is_inference() else int(counter._version)


def cache_among(arguments: Iterable[Any]) -> Any:
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    cache = next((argument for argument in arguments if isinstance(argument, kind)), None)
    cache = getattr(cache, "self_attention_cache", cache)
    return cache if hasattr(cache, "layers") else None


def is_decoding(cache: Any) -> bool:
    """Whether the cache has been through a pass of one token since its prompt."""
    entry = vars(cache).get(_ATTRIBUTE) if cache is not None else None
    return bool(entry and (entry["passes"] or len(entry["writes"]) > 1))


class CacheLedger:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def around_pass(self, step: int, cache: Any) -> Callable[[], None]:
        """The result is to be called after the pass."""
        self._attempt(self._before_pass, step, cache)
        return functools.partial(self._attempt, self._after_pass, step, cache)

    def _attempt(self, work: Callable[[int, Any], None], step: int, cache: Any) -> None:
        with torch._C.DisableTorchFunction():
            self._ledger.attempt(functools.partial(work, step, cache))

    def _contents(self, cache: Any) -> _Contents:
        contents = _Contents({}, {})
        for number, layer in enumerate(cache.layers):
            kind = type(layer).__name__
            if kind in _WHOLE_HISTORY and _is_plain(layer.keys) and layer.keys.dim() == 4:
                contents.attention[number] = [layer.keys, layer.values]
            if kind in _RECURRENT and _has_lasting_state(layer):
                states = [*layer.conv_states.values(), *layer.recurrent_states.values()]
                contents.recurrent[number] = [state for state in states if _is_plain(state)]
            if kind not in (*_WHOLE_HISTORY, *_RECURRENT, "DummyLayer"):
                self._ledger.leave_out(f"the cache's {kind}")
        if len({tensor.device for tensor in contents.tensors()}) > 1 or getattr(cache, "offloading", False):
            self._ledger.leave_out("a cache of Transformers that lies on several devices")
            return _Contents({}, {})
        return _Contents(
            contents.attention, {number: states for number, states in contents.recurrent.items() if states}
        )

    def _before_pass(self, step: int, cache: Any) -> None:
        entry = vars(cache).get(_ATTRIBUTE)
        if entry and entry["is_plain"] and not _may_have_changed(entry, cache, _marks(_keys_and_values(cache))):
            return
        contents = self._contents(cache)
        tensors = contents.tensors()
        if not tensors:
            vars(cache).pop(_ATTRIBUTE, None)
        if not tensors or not entry:
            return
        marks, is_copy = _marks(tensors), entry["owner"] != id(cache)
        # A beam search and a drafter rearrange the cache, and we do not follow them.
        is_reordered = marks[0] != entry["marks"][0] and not is_copy and len(entry["requests"]) > 1
        if is_reordered or (len(tensors[0]), contents.length()) != (len(entry["requests"]), entry["length"]):
            vars(cache)[_ATTRIBUTE] = None
        elif _may_have_changed(entry, cache, marks):
            if entry["writes"]:
                self._note_attention(step, Access.READ, entry["requests"], entry["writes"], contents)
            passes = _state_passes(cache, contents, is_copy)
            if entry["state_key"] is not None and passes is not None and passes == entry["state_passes"]:
                self._note_state(step, Access.READ, entry["requests"], entry["state_key"], contents)

    def _after_pass(self, step: int, cache: Any) -> None:
        entry = vars(cache).get(_ATTRIBUTE)
        if entry and entry["is_plain"] and entry["passes"] + 1 < _PASSES_BETWEEN_NOTES:
            tensors = _keys_and_values(cache)
            if tensors and tensors[0].shape[2] == entry["length"] + 1:
                entry["passes"] += 1
                entry.update({"length": entry["length"] + 1, "owner": id(cache), "marks": _marks(tensors)})
                return
        contents = self._contents(cache)
        tensors, length = contents.tensors(), contents.length()
        if not tensors or any(len(tensor) != len(tensors[0]) for tensor in tensors):
            return
        new = _new_entry(notes.row_names(step, len(tensors[0])))
        if not (entry := vars(cache).setdefault(_ATTRIBUTE, new)):
            return
        entry["passes"] += 1
        entry["state_key"] = None
        if entry is new or length > entry["length"] + 1 or entry["passes"] >= _PASSES_BETWEEN_NOTES:
            entry["passes"] = 0
            self._note_writes(step, entry, contents)
        entry["is_plain"] = len(contents.attention) == len(cache.layers) and not contents.recurrent
        entry["state_passes"] = _state_passes(cache, contents)
        entry.update({"length": length, "owner": id(cache), "marks": _marks(tensors)})

    def _note_writes(self, step: int, entry: _Entry, contents: _Contents) -> None:
        first = entry["writes"][-1][1] if entry["writes"] else 0
        if first < contents.length():
            entry["writes"].append((first, contents.length(), secrets.randbits(62)))
            self._note_attention(step, Access.WRITTEN, entry["requests"], entry["writes"][-1:], contents)
        if contents.recurrent:
            entry["state_key"] = key = secrets.randbits(62)
            self._note_state(step, Access.WRITTEN, entry["requests"], key, contents)

    def _note_attention(
        self, step: int, access: Access, requests: list[str], writes: list[tuple[int, int, int]], contents: _Contents
    ) -> None:
        first, end, groups = writes[0][0], writes[-1][1], alike_layers(contents.attention)

        def keys_of(row: int) -> list[int]:
            return [key + row * (stop - start) + at for start, stop, key in writes for at in range(stop - start)]

        listed = [Pages(access, request, first, 1, keys_of(row)) for row, request in enumerate(requests)]
        measured = joined([_measure_positions(list(group.values()), first, end) for group in groups], 1)
        self._ledger.note(step, listed, [number for group in groups for number in group], measured)

    def _note_state(self, step: int, access: Access, requests: list[str], key: int, contents: _Contents) -> None:
        groups = alike_layers(contents.recurrent)
        listed = [Pages(access, request, 0, 1, [key + row]) for row, request in enumerate(requests)]
        measured = joined([_measure_rows(list(group.values())) for group in groups], 1)
        self._ledger.note(step, listed, [number for group in groups for number in group], measured, is_recurrent=True)


def _new_entry(requests: list[str]) -> _Entry:
    return _Entry(
        requests=requests,
        writes=[],
        state_key=None,
        passes=0,
        length=0,
        owner=0,
        marks=([], None),
        state_passes=None,
        is_plain=False,
    )


def _may_have_changed(entry: _Entry, cache: Any, marks: _Marks) -> bool:
    """Without version counters nothing shows a write, so the cache is looked at once after each note."""
    return entry["owner"] != id(cache) or marks != entry["marks"] or (marks[1] is None and entry["passes"] == 0)


def _has_lasting_state(layer: Any) -> bool:
    """A layer that records its past is rolled back when a draft is rejected."""
    return any(layer.has_previous_state.values()) and not getattr(layer, "record_past", False)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.dim() > 1 and tensor.numel() > 0 and not tensor.is_meta


def _measure_rows(layers: Sequence[Sequence[Tensor]]) -> Measured:
    def pick(rows: slice) -> list[Tensor]:
        return [torch.stack([tensor[rows] for tensor in alike]) for alike in zip(*layers)]

    rows = len(layers[0][0])
    return measure(rows, len(layers) * sum(tensor.nbytes for tensor in layers[0]) // rows, pick)


def _measure_positions(layers: Sequence[Sequence[Tensor]], first: int, end: int) -> Measured:
    """The tensors are `[batch, heads, positions, width]`. The result has the positions of one row after another."""
    batch, _, length, _ = layers[0][0].shape

    def pick(chunk: slice) -> list[Tensor]:
        positions = slice(first + chunk.start, first + chunk.stop)
        stacked = (torch.stack([tensor[:, :, positions] for tensor in alike]) for alike in zip(*layers))
        return [tensor.permute(0, 3, 1, 2, 4).flatten(1, 2) for tensor in stacked]

    by_position = measure(end - first, len(layers) * sum(tensor.nbytes for tensor in layers[0]) // length, pick)
    return Measured(*(torch.unflatten(tensor, 0, (-1, batch)).transpose(0, 1).flatten(0, 1) for tensor in by_position))
