"""A model's modules by path, and what they hold."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

_START_FOLDER = os.path.join(os.environ.get("PWD", ""), "")
_LARGEST_STATE_BYTES = 1 << 20
"""A buffer up to this size may be running state, and operators' reads of it are recorded in full."""


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` has wrapped, or else the module itself."""
    # The children of a scripted module are in no dict.
    inner = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401
    return module if inner is None else inner


def is_compiled_by_vllm(module: nn.Module) -> bool:
    return vars(module).get("do_not_compile") is False


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile` of the module or of its `forward`, by `module.compile()` or by vLLM's decorator."""
    attributes = vars(module)
    return (
        attributes.get("_compiled_call_impl") is not None
        or "_orig_mod" in module._modules
        or ("forward" in attributes and hasattr(attributes["forward"], "_torchdynamo_orig_callable"))
        or is_compiled_by_vllm(module)
    )


NamedWeight = tuple[str, str, bool, Tensor]
"""The fields of a `Weight`."""


class Survey:
    """What attaching needs to know of a model. One walk finds it all, since a model may have 100,000 modules."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.modules: dict[str, nn.Module] = {}
        """Each once, under its first path. The wrapper that `torch.compile` adds stands for what it wraps."""
        self.classes: list[type[nn.Module]] = []
        self.compiled: list[str] = []
        self.tables: list[tuple[str, int, int | None]] = []
        """Each embedding's path, number of rows and padding index."""
        self.buffers: list[NamedWeight] = []
        self.parameters: list[NamedWeight] = []
        self.devices: set[torch.device] = set()
        self._seen: set[int] = set()
        for prefix, model in models.items():
            if id(model) not in self._seen:
                self._visit(prefix, model)

    # torch's own walk passes each module up through a generator for every level, which is slow for a large model.
    def _visit(self, path: str, module: nn.Module) -> None:
        self._seen.add(id(module))
        children = module._modules
        if path not in self.modules:
            self._add(path, module, uncompiled(module) if children else module)
        for name, child in children.items():
            if child is not None and id(child) not in self._seen:
                self._visit(path if name == "_orig_mod" else f"{path}.{name}" if path else name, child)

    def _add(self, path: str, module: nn.Module, plain: nn.Module) -> None:
        self.modules[path] = module
        self.classes.append(type(plain))
        attributes = vars(module)
        if is_compiled(module):
            self.compiled.append(path)
        if isinstance(rows := attributes.get("num_embeddings"), int) and rows > 0:
            padding = attributes.get("padding_idx")
            self.tables.append((path, rows, padding if isinstance(padding, int) and padding >= 0 else None))
        for name, buffer in plain._buffers.items():
            if buffer is not None:
                self.buffers.append((path, name, True, buffer))
        for name, parameter in plain._parameters.items():
            if parameter is not None:
                self.parameters.append((path, name, False, parameter))
                self.devices.add(parameter.device)


def source_line(file: str, line: int | None) -> str:
    """Relative to its package, or to where the program started."""
    return f"{file.rpartition('-packages/')[2].removeprefix(_START_FOLDER)}:{line}".encode(errors="replace").decode()


@functools.lru_cache(maxsize=4096)
def source_of(kind: type[nn.Module]) -> str:
    """Where the class defines `forward`."""
    forward = inspect.getattr_static(kind, "forward")
    code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
    return source_line(code.co_filename, code.co_firstlineno) if code and forward is not nn.Module.forward else ""


def weight_storages(model: nn.Module) -> Iterator[tuple[int, Tensor]]:
    survey = Survey({"": model})
    for *_, weight in (*survey.parameters, *survey.buffers):
        # Sparse, lazy and wrapped tensors have no storage to ask for.
        with contextlib.suppress(RuntimeError, NotImplementedError, ValueError):
            storage = weight.untyped_storage()
            if storage.data_ptr() and (isinstance(weight, nn.Parameter) or storage.nbytes() > _LARGEST_STATE_BYTES):
                yield storage.data_ptr(), weight
