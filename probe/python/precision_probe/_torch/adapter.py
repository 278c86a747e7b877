"""Reads torch's tensors for the native hook."""

from __future__ import annotations

import threading
from typing import Any

import torch

from .._adapter import Adapter, Description
from .._native import Delivery
from .device import DeviceLink

_POOL_BYTES = 256 << 20


class TorchAdapter(Adapter):
    hide = torch._C.DisableTorchFunction

    def __init__(self, queue_bytes: int, blocks: bool) -> None:
        self._pool_bytes = min(_POOL_BYTES, queue_bytes)
        self._blocks = blocks
        self._links: dict[str, DeviceLink] = {}
        self._lock = threading.Lock()

    def classify(self, kind: type) -> str:
        if kind in (torch.Tensor, torch.nn.Parameter):
            return "plain tensor"
        if issubclass(kind, torch.Tensor):
            return "tensor"
        return "convert" if kind is torch.dtype else super().classify(kind)

    def describe(self, tensor: Any) -> Description | str:
        if not isinstance(tensor, torch.Tensor):
            return super().describe(tensor)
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
        super().close()

    def _link(self, tensor: torch.Tensor) -> DeviceLink:
        kind = tensor.device.type
        with self._lock:
            if kind not in self._links:
                self._links[kind] = DeviceLink(getattr(torch, kind), self._pool_bytes, self._blocks, self._fail)
            return self._links[kind]

    def _fail(self, reason: str) -> None:
        if self.on_failure:
            self.on_failure(reason)
