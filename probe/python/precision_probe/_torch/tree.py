"""A model's modules by path, which of them a filter selects, and what they hold."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

_START_FOLDER = os.path.join(os.environ.get("PWD", ""), "")
_LARGEST_STATE_BYTES = 1 << 20
"""A buffer up to this size may be running state, and operators' reads of it are recorded in full."""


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


def source_line(file: str, line: int | None) -> str:
    """Relative to its package, or to where the program started."""
    return f"{file.rpartition('-packages/')[2].removeprefix(_START_FOLDER)}:{line}".encode(errors="replace").decode()


def source_of(kind: type[nn.Module]) -> str:
    """Where the class defines `forward`."""
    forward = inspect.getattr_static(kind, "forward")
    code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
    return source_line(code.co_filename, code.co_firstlineno) if code and forward is not nn.Module.forward else ""


def tables(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, int, int | None]]:
    """Each embedding's path, number of rows and padding index."""
    for path, module in modules.items():
        rows, padding = vars(module).get("num_embeddings"), vars(module).get("padding_idx")
        if isinstance(rows, int) and rows > 0:
            yield path, rows, padding if isinstance(padding, int) and padding >= 0 else None


def weight_storages(models: Sequence[nn.Module]) -> Iterator[tuple[int, Tensor]]:
    for model in models:
        for weight in (*model.parameters(), *model.buffers()):
            # Sparse, lazy and wrapped tensors have no storage to ask for.
            with contextlib.suppress(RuntimeError, NotImplementedError, ValueError):
                storage = weight.untyped_storage()
                if storage.data_ptr() and (isinstance(weight, nn.Parameter) or storage.nbytes() > _LARGEST_STATE_BYTES):
                    yield storage.data_ptr(), weight


def is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or vars(module).get("_compiled_call_impl") is not None
