"""Brings bytes from a device to the writer, and never makes the engine's thread wait unless it is asked to.

A copy into pinned memory is queued on the engine's stream, with an event behind it. A thread polls the events.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._native import Delivery
from . import graphs
from .pinned import PinnedRing, pinned_bytes

EVENT_LIMIT_SECONDS = 60.0
"""How long `close` waits for a copy. Until then there is no limit: a collective may wait for a peer that compiles."""
_POLL_SECONDS = 0.002
_CLOSING_SECONDS = 1.0


class _Transfer(NamedTuple):
    delivery: Delivery
    memory: torch.Tensor
    is_in_ring: bool
    event: Any


class Poller:
    """`backend` is `torch.cuda`, `torch.npu` or their like."""

    def __init__(
        self, backend: Any, device: torch.device, pinned_size: int, blocks: bool, fail: Callable[[str], None]
    ) -> None:
        self._backend = backend
        self._device = device
        self._blocks = blocks
        self._fail = fail
        self._ring = PinnedRing(pinned_size)
        self._transfers: deque[_Transfer] = deque()
        self._changed = threading.Condition()
        self._closed = self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="probe-poller", daemon=True)
        self._thread.start()

    def room(self) -> int:
        with self._changed:
            return self._ring.room()

    def send(self, delivery: Delivery, source: torch.Tensor, stream: Any) -> Any:
        """Returns the event behind the copy. Unless it may wait, the caller has made sure of the room."""
        size = source.numel() * source.element_size()
        with self._changed:
            if self._blocks:
                self._changed.wait_for(lambda: size <= self._ring.room() or not self._transfers or self._closed)
            if self._closed:
                delivery.abandon()
                return None
            is_in_ring = 0 < size <= self._ring.room()
            memory = self._ring.next_part(size) if is_in_ring else pinned_bytes(size)
            memory.view(source.dtype).view(source.shape).copy_(source, non_blocking=True)
            event = self._backend.Event()
            event.record(stream)
            if is_in_ring:
                self._ring.take(size)
            delivery.mark_as_sent()
            self._transfers.append(_Transfer(delivery, memory, is_in_ring, event))
            self._changed.notify_all()
        return event

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._transfers or self._closed)

    def expect_close(self) -> None:
        self._is_closing = True

    def close(self) -> None:
        self._refuse_more()
        # A thread that frees a tensor while Python is shutting down aborts the process.
        self._thread.join(_CLOSING_SECONDS)

    def _refuse_more(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            # A thread starts out on card 0, where its first call would open a context and take memory.
            with graphs.between_captures():
                self._backend.set_device(self._device)
            while transfer := self._next_transfer():
                self._await(transfer.event)
                transfer.delivery.complete(transfer.memory.data_ptr(), transfer.memory.numel())
                with self._changed:
                    self._transfers.popleft()
                    if transfer.is_in_ring:
                        self._ring.give_back_oldest()
                    self._changed.notify_all()
        except Exception as error:
            self._fail(f"a copy from the device did not arrive: {error}")
            self._refuse_more()
            # The transfers stay, and their memory with them: the device may yet write to it.
            for transfer in list(self._transfers):
                transfer.delivery.abandon()

    def _next_transfer(self) -> _Transfer | None:
        with self._changed:
            self._changed.wait_for(lambda: self._transfers or self._closed)
            return self._transfers[0] if self._transfers else None

    def _await(self, event: Any) -> None:
        deadline = time.monotonic() + EVENT_LIMIT_SECONDS
        while True:
            with graphs.between_captures():
                if event.query():
                    return
            if not self._is_closing:
                deadline = time.monotonic() + EVENT_LIMIT_SECONDS
            elif time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {EVENT_LIMIT_SECONDS:g} s")
            time.sleep(_POLL_SECONDS)
