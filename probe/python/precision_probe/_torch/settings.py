"""What a run says about itself: versions, devices, and the switches that change numerics."""

from __future__ import annotations

import functools
import os
import platform
import sys
from collections.abc import Collection
from typing import Any

import torch

from .._recording import checkpoints

_LIBRARIES = (
    "torch", "torch_npu", "transformers", "diffusers", "vllm", "vllm_ascend", "sglang",
    "triton", "flash_attn", "flashinfer", "deep_gemm", "sgl_kernel", "xformers", "compressed_tensors", "bitsandbytes",
)  # fmt: skip

_PRODUCT_SWITCHES = {
    "cpu": [("fp32_matmul", "backends.mkldnn.matmul"), ("fp32_conv", "backends.mkldnn.conv")],
    "cuda": [
        ("fp32_matmul", "backends.cuda.matmul"),
        ("fp32_conv", "backends.cudnn.conv"),
        ("fp32_conv", "backends.cudnn"),
    ],
    "npu": [("fp32_matmul", "npu.matmul"), ("fp32_conv", "npu.conv")],
}
"""Where each back end says whether it rounds the factors of float32 products. The first that answers counts."""


def of_libraries() -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {**{name: str(version) for name, version in versions.items() if version}, "machine": platform.machine()}


def of_model(model: torch.nn.Module, devices: Collection[torch.device]) -> dict[str, str]:
    config = getattr(model, "config", None)
    quantization = getattr(config, "quantization_config", None)
    method = (
        quantization.get("quant_method") if isinstance(quantization, dict) else _lookup(quantization, "quant_method")
    )
    found = {
        "model": type(model).__name__,
        "checkpoint": _whole_pipeline(_lookup(config, "_name_or_path")),
        "devices": ", ".join(sorted({_device_name(device) for device in devices})),
        "attention": _lookup(config, "_attn_implementation"),
        "quantization": method,
    }
    found.update(checkpoints.of_config(config))
    if found["checkpoint"]:
        found.update(checkpoints.of_tokenizer(str(found["checkpoint"])))
    return {name: str(value) for name, value in found.items() if value}


def _whole_pipeline(checkpoint: object) -> object:
    """A pipeline of diffusers loads each of its models from a folder inside its own."""
    around = os.path.dirname(str(checkpoint))
    return around if around and os.path.isfile(os.path.join(around, "model_index.json")) else checkpoint


def of_numerics(device_types: Collection[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    # A model that is spread over the host and a device does its products on the device.
    for device_type in sorted(device_types, key=lambda name: name == "cpu"):
        for name, path in _PRODUCT_SWITCHES.get(device_type, ()):
            if name not in found and (precision := _product_precision(_lookup(torch, path))):
                found[name] = precision
        found.setdefault("autocast", _autocast(device_type))
    return found


def _product_precision(switches: Any) -> str | None:
    if precision := _lookup(switches, "fp32_precision"):
        return "fp32" if precision in ("none", "ieee") else str(precision)
    for precision in ("tf32", "hf32"):
        if (allowed := _lookup(switches, f"allow_{precision}")) is not None:
            return precision if allowed else "fp32"
    return None


def _autocast(device_type: str) -> str:
    try:
        enabled, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    except (TypeError, RuntimeError):
        return "unknown"
    return str(dtype).removeprefix("torch.") if enabled else "off"


def _device_name(device: torch.device) -> str:
    name_of = _lookup(torch, f"{device.type}.get_device_name")
    return f"{device.type} ({name_of(device)})" if name_of else device.type


def _lookup(start: Any, path: str) -> Any:
    """None where this version lacks the attribute; some back ends then raise other errors than AttributeError."""
    try:
        return functools.reduce(getattr, path.split("."), start)
    except (AttributeError, AssertionError, RuntimeError):
        return None
