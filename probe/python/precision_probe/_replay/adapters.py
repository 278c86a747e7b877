"""Gives the reference the LoRA adapter that the target ran with, and refuses to replay without it."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from .._engines.adapters import ADAPTERS, NO_ADAPTER, SEPARATOR
from .._native import OpenDump
from .._recording.config import ConfigError
from .job import Job

_PEFT_PREFIX = "base_model.model."
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
_OTHER_ARITHMETIC = ("use_dora", "alpha_pattern", "alora_invocation_tokens", "layer_replication")


def check(target: OpenDump, job: Job) -> None:
    """Without its adapter, each adapted product of a healthy run would be called a fault."""
    used = _used_by(target)
    if len(used) > 1 and not (job.requests and job.adapter):
        raise ConfigError(
            f"{job.dump}: its requests have different adapters ({', '.join(used)}); "
            f"choose those of one with --request, and give that adapter or `{NO_ADAPTER}` with --adapter"
        )
    if used and not job.adapter:
        raise ConfigError(f"{job.dump}: it ran with a LoRA adapter ({used[0]}); give its folder with --adapter")


def _used_by(target: OpenDump) -> list[str]:
    """An engine lists them. PEFT calls a module that is named after the adapter, unless that is merged or off."""
    if listed := target.setting(ADAPTERS):
        return listed.split(SEPARATOR)
    rank, steps = target.steps()[0]
    calls = target.calls(steps[0], rank) if steps else []
    return sorted({path.partition(".lora_A.")[2] for (_, path, _, _), *_ in calls if ".lora_A." in path})


def add(model: nn.Module, name: str, device: str) -> None:
    """`name` is a checkpoint of PEFT's."""
    if name == NO_ADAPTER:
        return
    config, tensors = _read(name)
    paths = [key.removesuffix(_DOWN) for key in tensors if key.endswith(_DOWN)]
    if strange := sorted(set(tensors) ^ {path + part for path in paths for part in (_DOWN, _UP)}):
        raise ConfigError(f"{name}: only the two matrices of a LoRA are applied, and {strange[0]} does not fit that")
    if not paths:
        raise ConfigError(f"{name}: it holds no matrices")
    modules = dict(model.named_modules())
    for path in paths:
        down, up = (tensors[path + part].float().to(device) for part in (_DOWN, _UP))
        product = modules.get(path.removeprefix(_PEFT_PREFIX))
        shape = getattr(getattr(product, "weight", None), "shape", ())
        if product is None or down.ndim != 2 or sorted(shape) != sorted((len(up), down.shape[1])):
            raise ConfigError(f"{name}: it is of another model, which has a product {path} of its widths")
        scale = config["lora_alpha"] / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
        product.register_forward_hook(functools.partial(_with_adapter, down, scale * up))


def _with_adapter(down: Tensor, up: Tensor, _product: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> Tensor:
    return result + args[0] @ down.T @ up.T


def _read_file(name: str, file: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(str(cached_file(name, file)))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{name}: its {file} cannot be read: {str(error).splitlines()[0]}") from None


def _read(name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = _read_file(name, "adapter_config.json", lambda path: json.loads(Path(path).read_bytes()))
    tensors = _read_file(name, "adapter_model.safetensors", safetensors.torch.load_file)
    if not isinstance(config, dict) or not isinstance(config.get("lora_alpha"), (int, float)):
        raise ConfigError(f"{name}: it is no LoRA, since its adapter_config.json has no number for lora_alpha")
    if other := next((key for key in _OTHER_ARITHMETIC if config.get(key)), None):
        raise ConfigError(f"{name}: its {other} cannot be replayed; merge the adapter, and give that as --model")
    return config, tensors
