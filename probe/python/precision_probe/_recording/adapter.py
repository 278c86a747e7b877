"""Answers the native hook's questions about objects that it cannot read by itself. Each framework extends it."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np


class Storage(Protocol):
    """It keeps a tensor's memory alive, and says where that is now."""

    def data_ptr(self) -> int: ...

    def nbytes(self) -> int: ...


class _ArrayStorage(NamedTuple):
    array: Any

    def data_ptr(self) -> int:
        return int(self.array.ctypes.data)

    def nbytes(self) -> int:
        return int(self.array.nbytes)


class Description(NamedTuple):
    tensor: Any
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    storage: Storage
    offset: int


class Adapter:
    hide: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Keeps operator hooks from seeing what we do with a tensor."""
    on_failure: Callable[[str], None] | None = None
    never_opened: ClassVar[set[type]] = set()
    """Containers of an engine's own bookkeeping."""

    def classify(self, kind: type) -> str:
        if issubclass(kind, np.ndarray):
            return "tensor"
        is_convertible = issubclass(kind, (Mapping, np.generic, float, enum.Enum)) or dataclasses.is_dataclass(kind)
        return "convert" if is_convertible and kind not in self.never_opened else "opaque"

    def convert(self, value: Any) -> Any:
        """Gives the value itself where there is nothing plainer."""
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, float):
            return float(value)
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return str(value)

    def attributes(self, value: Any) -> dict[str, Any] | None:
        """What a plain object holds, if there are tensors among that. No property of the object is run."""
        held = dict(getattr(value, "__dict__", {}))
        for kind in type(value).__mro__:
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    held[name] = getattr(value, name)
        return held if any(map(self._has_tensors, held.values())) else None

    def _has_tensors(self, value: Any) -> bool:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        return any(self.classify(type(item)).endswith("tensor") for item in items)

    def describe(self, tensor: Any) -> Description | str:
        """A string says why the tensor has no elements to record."""
        if tensor.dtype.hasobject or not 0 < tensor.itemsize < 256:
            return f"array of {tensor.dtype}"
        array = np.require(tensor, tensor.dtype.newbyteorder("="), "C")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        storage = _ArrayStorage(array)
        return Description(array, array.dtype.name, array.itemsize, array.shape, strides, "cpu", storage, 0)

    def synchronize(self) -> None:
        """Waits for the devices."""

    def close(self) -> None:
        self.on_failure = None
