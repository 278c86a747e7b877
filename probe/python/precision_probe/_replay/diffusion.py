"""Replays a dump through models of diffusers in float32: one model, or those of a pipeline."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils.hub import cached_file

from .._native import OpenDump
from .._recording.config import ConfigError
from .._torch.schedulers import NAME as SCHEDULER


def description(name: str) -> dict[str, Any] | None:
    """A pipeline's list of components, or a model's config. `None` for a checkpoint that is not of diffusers."""
    for file in ("model_index.json", "config.json"):
        try:
            path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
            described = json.loads(Path(path).read_bytes()) if path else None
        except (OSError, ValueError) as error:
            raise ConfigError(f"{name}: its {file} cannot be read: {str(error).splitlines()[0]}") from None
        if isinstance(described, dict) and "_diffusers_version" in described:
            return described
    return None


def load(name: str, described: dict[str, Any], target: OpenDump, device: str) -> dict[str, nn.Module]:
    """Each model that the target ran, by the prefix of its modules' paths."""
    components = [(folder, *entry) for folder, entry in sorted(described.items()) if _is_component(entry)]
    components = components or [("", "diffusers", described.get("_class_name"))]
    models = {}
    for prefix, class_name in _models_of(target).items():
        # Two text encoders of one class run in the order of their names.
        found = next((it for it in components if it[2] == class_name), None)
        if found is None:
            raise ConfigError(f"{name}: it has no {class_name}, which the dump has run; name the whole pipeline")
        components.remove(found)
        models[prefix] = _load(name, *found).to(device).eval()
    return models


def _is_component(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and entry[0] in ("diffusers", "transformers")


def _models_of(target: OpenDump) -> dict[str, str | None]:
    """The first model's paths have no prefix, and those of a later one begin with its class and a number."""
    rank, steps = target.steps()[0]
    classes = {"": target.setting("model")}
    for step in steps:
        for (kind, path, _, _), parent, _, _ in target.calls(step, rank):
            prefix = path.partition(".")[0]
            if kind == "module" and parent is None and path != SCHEDULER and "#" in prefix:
                classes[prefix] = prefix.partition("#")[0]
    return classes


def _load(name: str, folder: str, library: str, class_name: str) -> nn.Module:
    package = importlib.import_module(library)
    package.utils.logging.set_verbosity_error()
    package.utils.logging.disable_progress_bar()
    kind = getattr(package, class_name, None)
    if kind is None:
        raise ConfigError(f"{name}: this version of {library} has no {class_name}")
    # Some older pipelines keep their only model beside their list of components.
    has_folder = cached_file(name, "config.json", subfolder=folder, _raise_exceptions_for_missing_entries=False)
    try:
        model: nn.Module = kind.from_pretrained(name, subfolder=folder if has_folder else "", torch_dtype=torch.float32)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{name}: {library} cannot load its {class_name}: {str(error).splitlines()[0]}") from None
    return model.requires_grad_(False)
