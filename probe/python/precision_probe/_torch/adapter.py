"""Answers the native hook's questions about objects that it cannot read by itself."""

from __future__ import annotations

import dataclasses
import enum
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .._native import Delivery
from .device import DeviceLink

_POOL_BYTES = 256 << 20


class Description(NamedTuple):
    tensor: Any
    """Keeps the memory alive."""
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    storage: int
    storage_bytes: int
    offset: int


class Adapter:
    hide = torch._C.DisableTorchFunction
    """Keeps function modes from seeing what we do with a tensor."""

    def __init__(self, queue_bytes: int, blocks: bool) -> None:
        self.on_failure: Callable[[str], None] | None = None
        self._pool_bytes = min(_POOL_BYTES, queue_bytes)
        self._blocks = blocks
        self._links: dict[str, DeviceLink] = {}
        self._lock = threading.Lock()

    def classify(self, kind: type) -> str:
        if kind in (torch.Tensor, torch.nn.Parameter):
            return "plain tensor"
        if issubclass(kind, (torch.Tensor, np.ndarray)):
            return "tensor"
        convertible = (Mapping, np.generic, float, enum.Enum, torch.dtype)
        return "convert" if issubclass(kind, convertible) or dataclasses.is_dataclass(kind) else "opaque"

    def convert(self, value: Any) -> Any:
        """Gives the value itself where there is nothing plainer."""
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, float):
            return float(value)
        if isinstance(value, (enum.Enum, torch.dtype)):
            return str(value)
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}

    def describe(self, tensor: Any) -> Description | str:
        """A string says why the tensor has no elements to record."""
        if isinstance(tensor, np.ndarray):
            return _describe_array(tensor)
        # A distributed tensor stands for its local shard.
        tensor = getattr(tensor, "_local_tensor", tensor)
        if torch.nn.parameter.is_lazy(tensor):
            return "uninitialised tensor"
        if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
            kind = "meta" if tensor.is_meta else "nested" if tensor.is_nested else str(tensor.layout)
            return f"{kind.removeprefix('torch.')} tensor"
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return type(tensor).__name__
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        try:
            storage = tensor.untyped_storage()
            address, size = storage.data_ptr(), storage.nbytes()
        except (RuntimeError, NotImplementedError):
            return "tensor without storage"
        dtype, shape, strides = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride()
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        offset = tensor.storage_offset()
        return Description(tensor, dtype, tensor.element_size(), shape, strides, device, address, size, offset)

    def send_elements(self, tensor: torch.Tensor, delivery: Delivery) -> bool:
        return self._link(tensor).send_elements(tensor, delivery)

    def send_summary(self, tensor: torch.Tensor, delivery: Delivery) -> bool:
        return self._link(tensor).send_summary(tensor, delivery)

    def synchronize(self) -> None:
        for link in list(self._links.values()):
            link.synchronize()

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self._links.clear()
        self.on_failure = None

    def _link(self, tensor: torch.Tensor) -> DeviceLink:
        kind = tensor.device.type
        with self._lock:
            if kind not in self._links:
                self._links[kind] = DeviceLink(getattr(torch, kind), self._pool_bytes, self._blocks, self._fail)
            return self._links[kind]

    def _fail(self, reason: str) -> None:
        if self.on_failure:
            self.on_failure(reason)


def _describe_array(array: np.ndarray[Any, Any]) -> Description | str:
    if array.dtype.hasobject or not 0 < array.itemsize < 256:
        return f"array of {array.dtype}"
    array = np.require(array, array.dtype.newbyteorder("="), "C")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    name, address = array.dtype.name, array.ctypes.data
    return Description(array, name, array.itemsize, array.shape, strides, "cpu", address, array.nbytes, 0)
