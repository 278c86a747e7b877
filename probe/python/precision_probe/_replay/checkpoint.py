"""Opens a Transformers checkpoint as a float32 model whose matrices stay on the disk."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from .._native import OpenDump
from .._recording.config import ConfigError
from .._recording.hooks import Layers
from .._torch import deferred
from .._torch.deferred import Deferred

_FILES = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")
_WEIGHTS_TRIED = 16
_NORM_TOLERANCE = 2.0**-8
"""A cast to bfloat16 moves no element further than this, and so not their norm either."""


def load(name: str, target: OpenDump, device: str) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        tensors = {key: tensor for file in _shards(name) for key, tensor in _tensors(file).items()}
        # Eager experts take their weights one by one, and fused attention would lose a soft cap.
        kernels = {"experts_implementation": "eager"} if hasattr(config, "_experts_implementation") else {}
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            kernels["attn_implementation"] = "eager"
        with deferred.loading():
            model, loaded = _class_of(config, target).from_pretrained(
                None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True, **kernels
            )
    except ConfigError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{name}: Transformers cannot load it: {str(error).splitlines()[0]}") from None
    ran = {path for path, *_ in target.weights()}
    if lacking := sorted(key for key in loaded["missing_keys"] if key in ran or Layers({}).is_inside_one(key)):
        raise ConfigError(f"{name}: it lacks {len(lacking)} of its model's weights, such as {lacking[0]}")
    # Transformers was handed the weights, and so does not know where they came from.
    model.config._name_or_path = name
    _place(model, device)
    return model.eval()


def _class_of(config: Any, target: OpenDump) -> Any:
    """The class that the target ran, if it is of this family; or else the checkpoint's own."""
    kinds = (getattr(transformers, it or "", None) for it in (target.setting("model"), *(config.architectures or ())))
    fallback = transformers.MODEL_MAPPING.get(type(config), transformers.AutoModel)
    return next((kind for kind in kinds if getattr(kind, "config_class", None) is type(config)), fallback)


def _shards(name: str) -> list[Path]:
    def find(file: str) -> Path | None:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    first = next(filter(None, map(find, _FILES)), None)
    if first is None:
        raise ConfigError(f"{name}: it has no weights, neither in {_FILES[1]} nor in shards")
    if first.suffix != ".json":
        return [first]
    try:
        files = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(f"{first}: it is no list of shards") from None
    shards = {file: find(file) for file in files}
    if lacking := [file for file, path in shards.items() if path is None]:
        raise ConfigError(f"{name}: it lacks {len(lacking)} of its {len(files)} shards: {', '.join(lacking[:3])}")
    return list(filter(None, shards.values()))


def _tensors(file: Path) -> dict[str, Tensor]:
    """Both kinds of file are mapped into memory, so a tensor takes no room until it is cast."""
    try:
        if file.suffix == ".safetensors":
            opened: Any = safetensors.safe_open(file, "pt")
            mapped = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        else:
            mapped = torch.load(file, "cpu", weights_only=True, mmap=True)
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise ConfigError(f"{file}: it is damaged or cut short: {str(error).splitlines()[0]}") from None
    return {key: Deferred(it, it.device, functools.partial(Tensor.detach, it)) for key, it in mapped.items()}


def _place(model: nn.Module, device: str) -> None:
    """Vectors and buffers are small, and models do all sorts of things with them, so those are loaded now."""

    def loaded(tensor: Tensor) -> Tensor:
        return tensor.load() if isinstance(tensor, Deferred) else tensor

    try:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                placed = weight.detach().to(device)
                setattr(module, name, nn.Parameter(placed if weight.ndim > 1 else loaded(placed), requires_grad=False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, loaded(buffer).to(device))
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"--device {device}: {str(error).splitlines()[0]}") from None


def check(model: nn.Module, name: str, target: OpenDump, dump: Path) -> None:
    """Raises if a few small weights show that the target ran another model. No rank splits a norm's."""
    ours = {path: weight for path, weight in model.named_parameters() if weight.ndim == 1 and "bias" not in path}
    shared = [(path, shape, norm) for path, shape, norm in target.weights() if path in ours and norm is not None]
    others = [
        path
        for path, shape, norm in shared[:_WEIGHTS_TRIED]
        if shape != list(ours[path].shape) or abs(norm - float(ours[path].norm())) > _NORM_TOLERANCE * norm
    ]
    if 2 * len(others) > len(shared[:_WEIGHTS_TRIED]):
        raise ConfigError(f"{dump}: it is of another model than {name}, whose weights differ, as {others[0]} does")
