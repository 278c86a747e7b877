"""What differs between torch's back ends."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_NPU_ND = 2
_PLAIN_NPU_FORMATS = (0, 1, _NPU_ND, 30)
"""NCHW, NHWC, ND and NCDHW. A cast between these only relabels its source. The others reorder and pad the elements."""


def backend_of(device: torch.device) -> Any:
    """`torch.cuda`, or what has the same names for this device. None for a device without streams."""
    own = getattr(torch, device.type, None)
    if all(hasattr(own, name) for name in ("Event", "current_stream", "set_device", "synchronize")):
        return own
    general: Any = getattr(torch, "accelerator", None)
    if general and getattr(general.current_accelerator(), "type", None) == device.type:
        return SimpleNamespace(
            Event=functools.partial(torch.Event, device),
            current_stream=general.current_stream,
            set_device=general.set_device_index,
            synchronize=general.synchronize,
        )
    return None


def has_streams(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta") and backend_of(device) is not None


def is_capturing(device: torch.device) -> bool:
    backend = backend_of(device)
    test = getattr(backend, "is_current_stream_capturing", None)
    # A call that names no device goes to the thread's own, which may be card 0 and another rank's.
    with getattr(backend, "device", contextlib.nullcontext)(device):
        return bool(test and test())


def stream_identifier(device: torch.device) -> Callable[[], object]:
    """It is asked for each tensor, and torch's public function takes microseconds to build a `Stream`."""
    backend = backend_of(device)
    native = getattr(sys.modules.get(f"torch_{device.type}", torch)._C, f"_{device.type}_getCurrentStream", None)
    return functools.partial(native, device.index) if native else lambda: backend.current_stream(device).stream_id


def has_private_format(tensor: Tensor) -> bool:
    npu = sys.modules.get("torch_npu")
    # torch_npu has no rule for a DTensor.
    local = getattr(tensor, "_local_tensor", tensor)
    return bool(npu and local.device.type == "npu" and int(npu.get_npu_format(local)) not in _PLAIN_NPU_FORMATS)


def to_plain_format(tensor: Tensor) -> Tensor:
    if has_private_format(tensor):
        tensor = sys.modules["torch_npu"].npu_format_cast(tensor, _NPU_ND)
    return tensor
