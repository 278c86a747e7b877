"""Brings tensors from a device to the writer, and never synchronizes.

The hook queues a copy into pinned memory on the tensor's own stream, so that it runs before any later op can overwrite
the tensor, and records an event behind it. A courier thread polls the events and hands the bytes on.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._native import Delivery
from .pinned import PinnedRing, pinned_bytes
from .reduce import Signs, summarize

EVENT_LIMIT_SECONDS = 60.0
"""A copy that takes longer means a faulted device, which must not hang `close`."""
_POLL_SECONDS = 0.002
_PLAIN_NPU_FORMATS = (0, 2)
"""NCHW and ND. The others, such as FRACTAL_NZ, reorder and pad the elements."""


class _Parcel(NamedTuple):
    delivery: Delivery
    memory: torch.Tensor
    reduced: bool
    pooled: bool
    event: Any


class DeviceLink:
    """`backend` is `torch.cuda`, `torch.npu` or their like."""

    def __init__(self, backend: Any, pool_bytes: int, blocks: bool, fail: Callable[[str], None]) -> None:
        self._backend = backend
        self._blocks = blocks
        self._fail = fail
        self._ring = PinnedRing(pool_bytes)
        self._signs = Signs()
        self._parcels: deque[_Parcel] = deque()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._run_courier, name="probe-courier", daemon=True).start()

    def send_elements(self, tensor: torch.Tensor, delivery: Delivery) -> bool:
        return not self._is_capturing() and self._send(_plain(tensor), delivery, reduced=False)

    def send_summary(self, tensor: torch.Tensor, delivery: Delivery) -> bool:
        if self._is_capturing():
            return False
        stream = self._backend.current_stream(tensor.device)
        summary = summarize(_plain(tensor), delivery.groups, delivery.mask_limit, self._signs, stream)
        return self._send(summary, delivery, reduced=True)

    def synchronize(self) -> None:
        """For synchronous mode: raises any error that the device has pending, and waits until all copies are here."""
        if not self._is_capturing():
            self._backend.synchronize()
            with self._changed:
                self._changed.wait_for(lambda: not self._parcels or self._closed)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _is_capturing(self) -> bool:
        """Work queued during a graph capture would become part of the engine's graph."""
        test = getattr(self._backend, "is_current_stream_capturing", None)
        return bool(test and test())

    def _send(self, source: torch.Tensor, delivery: Delivery, *, reduced: bool) -> bool:
        size = source.numel() * source.element_size()
        with self._changed:
            memory = self._ring.take(size)
            while memory is None and self._blocks and self._parcels and not self._closed:
                self._changed.wait()
                memory = self._ring.take(size)
            pooled = memory is not None
            if self._closed or not (pooled or self._blocks or delivery.is_weight):
                return False
            if memory is None:
                memory = pinned_bytes(size)
            memory.view(source.dtype).view(source.shape).copy_(source, non_blocking=True)
            event = self._backend.Event()
            event.record(self._backend.current_stream(source.device))
            self._parcels.append(_Parcel(delivery, memory, reduced, pooled, event))
            if len(self._parcels) == 1:
                self._changed.notify_all()
        return True

    def _run_courier(self) -> None:
        try:
            while parcel := self._next_parcel():
                self._await(parcel.event)
                parcel.delivery.complete(parcel.memory.data_ptr(), parcel.memory.numel(), parcel.reduced)
                with self._changed:
                    self._parcels.popleft()
                    if parcel.pooled:
                        self._ring.give_back_oldest()
                    self._changed.notify_all()
        except Exception as error:
            self._fail(f"a copy from the device did not arrive: {error}")
            self.close()
            # The parcels stay, and their memory with them: the device may yet write to it.
            for parcel in list(self._parcels):
                parcel.delivery.abandon()

    def _next_parcel(self) -> _Parcel | None:
        with self._changed:
            if self._parcels:
                return self._parcels[0]
            self._changed.wait_for(lambda: self._parcels or self._closed)
        # Lets a few gather, so that the engine's thread does not hand over the GIL for each.
        time.sleep(_POLL_SECONDS)
        return self._parcels[0] if self._parcels else None

    def _await(self, event: Any) -> None:
        deadline = time.monotonic() + EVENT_LIMIT_SECONDS
        while not event.query():
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {EVENT_LIMIT_SECONDS:g} s")
            time.sleep(_POLL_SECONDS)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    npu = sys.modules.get("torch_npu")
    if npu and tensor.device.type == "npu" and int(npu.get_npu_format(tensor)) not in _PLAIN_NPU_FORMATS:
        tensor = npu.npu_format_cast(tensor, _PLAIN_NPU_FORMATS[1])
    return tensor
