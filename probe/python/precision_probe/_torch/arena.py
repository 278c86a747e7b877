"""The memory on a device that hooks and graphs copy tensors into. The native hook decides what goes where."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._messages import say, size_in_words
from .._native import Delivery
from .._recording.config import Config
from .backends import backend_of, is_capturing, stream_identifier, to_plain_format
from .poller import Poller
from .reduce import Reducer

_DEFAULT_BYTES = 256 << 20
_LARGEST_SHARE_OF_FREE_MEMORY = 0.25
"""By default the arena takes no more than this, so that an engine which is short of memory still starts."""


class Arena:
    def __init__(self, device: torch.device, config: Config, fail: Callable[[str], None]) -> None:
        """It sets the calling thread's device, so it is to be called on a thread of ours."""
        self._device = device
        self._backend = backend_of(device)
        self._backend.set_device(device)
        with torch.inference_mode(False):
            self._memory = _allocate(config.arena_bytes or self._default_size(config), device)
            self._reducer = Reducer(device)
            self.size = len(self._memory)
            # With twice the arena, one step can arrive while the next is being sent.
            self.pinned_size = 2 * max(self.size, min(_DEFAULT_BYTES, config.queue_bytes))
            self._poller = Poller(self._backend, device, self.pinned_size, config.on_full == "block", fail)
        self.spare = self.pinned_size // 4
        """The pinned memory that only summaries may take."""
        self.current_stream_id = stream_identifier(device)
        self.to_plain_format = to_plain_format if device.type == "npu" and "torch_npu" in sys.modules else None
        stream = self._backend.current_stream(device)
        # Hashing a stream makes torch_npu drain its task queue, so streams go by their ids.
        self._writers: dict[int, Any] = {}
        """The streams that may have written to the arena since it was last sent."""
        self._last_send = (stream.stream_id, self._backend.Event())
        self._last_send[1].record(stream)

    def used_by_graphs(self) -> object:
        """What a graph goes on writing to and reading from, also when the recording has ended."""
        return self._memory, self._reducer

    def typed_like(self, tensor: Tensor) -> Tensor:
        return self._memory.view(tensor.dtype)

    def join(self, tensors: tuple[Tensor, Tensor], view: Tensor) -> None:
        torch.cat(tensors, out=view)

    def summarize(self, tensor: Tensor, groups: int, mask_limit: float) -> Tensor:
        return self._reducer.summarize(tensor, groups, mask_limit)

    def pinned_room(self) -> int:
        return self._poller.room()

    def use_current_stream(self) -> bool:
        """Keeps this stream from overwriting what another has yet to send. False if the stream is being captured."""
        if is_capturing(self._device):
            return False
        stream = self._backend.current_stream(self._device)
        if stream.stream_id not in self._writers:
            sender, sent = self._last_send
            if sender != stream.stream_id:
                stream.wait_event(sent)
            self._writers[stream.stream_id] = stream
        return True

    def send(self, delivery: Delivery, start: int, end: int) -> None:
        if not self.use_current_stream():
            delivery.abandon()
            return
        stream = self._backend.current_stream(self._device)
        for stream_id, writer in self._writers.items():
            if stream_id != stream.stream_id:
                stream.wait_stream(writer)
        self._writers.clear()
        if event := self._poller.send(delivery, self._memory[start:end], stream):
            self._last_send = (stream.stream_id, event)

    def send_tensor(self, delivery: Delivery, tensor: Tensor) -> None:
        self._poller.send(delivery, tensor, self._backend.current_stream(self._device))

    def synchronize(self) -> None:
        """For synchronous mode: raises any error that the device has pending, and waits until all copies are here."""
        if not is_capturing(self._device):
            self._backend.synchronize(self._device)
            self._poller.wait_until_idle()

    def expect_close(self) -> None:
        self._poller.expect_close()

    def close(self) -> None:
        self._poller.close()

    def _default_size(self, config: Config) -> int:
        size = min(_DEFAULT_BYTES, config.queue_bytes)
        if hasattr(self._backend, "mem_get_info"):
            free, _ = self._backend.mem_get_info(self._device)
            while size > free * _LARGEST_SHARE_OF_FREE_MEMORY:
                size //= 2
        return size


def _allocate(size: int, device: torch.device) -> Tensor:
    try:
        return torch.empty(size - size % 64, dtype=torch.uint8, device=device)
    except RuntimeError:
        say(
            f"WARNING: {device} has no {size_in_words(size)} for an arena, so each tensor is copied to the host by "
            "itself, and graphs are NOT RECORDED. Lower arena_bytes, or leave the device more memory"
        )
        return torch.empty(0, dtype=torch.uint8, device="cpu")
