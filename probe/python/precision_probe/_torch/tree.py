"""A model's modules by path, and which of them a filter selects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn


def as_models(model: Any) -> tuple[nn.Module, ...]:
    if model is None:
        return ()
    models = tuple(model) if isinstance(model, (list, tuple)) else (model,)
    for each in models:
        if not isinstance(each, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module or a list of them, not {type(each).__name__}")
    return models


def named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, under its first path. Several models are told apart by their place in the list."""
    seen: set[nn.Module] = set()
    for index, model in enumerate(models):
        yield from model.named_modules(seen, prefix=str(index) if len(models) > 1 else "")


def is_selected(path: str, patterns: Sequence[str]) -> bool:
    """A pattern may leave out the start of the path, and selects all that lies inside what it matches."""
    return not patterns or any(fnmatchcase(f".{path}.", f"*.{pattern}.*") for pattern in patterns)
