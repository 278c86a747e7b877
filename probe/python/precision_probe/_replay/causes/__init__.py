"""Looks for the mistake that turns the reference's result into the target's."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..._torch.replaced import Replaced
from . import attention, modules
from .kernel import Attention

_MOST_SEARCHES = 6
"""A search takes seconds. After this many in vain, errors that are not much larger get only the last cause tried."""


class Causes:
    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._paths = {module: path for path, module in self._modules.items()}
        self._inputs: dict[str, Tensor] = {}
        self._tables: dict[str, Tensor] = {}
        """The rope's cosines and sines at position 1, by the module that was handed them."""
        self._attention: tuple[str, Attention] | None = None
        self._search = attention.Search(_MOST_SEARCHES)
        self.found: dict[str, dict[str, Any]] = {}
        """By the target's module."""

    def see(self, value: Replaced) -> None:
        if not value.ours.is_floating_point():
            return
        if value.slot == "input.0":
            self._inputs = {value.path: value.theirs}
        cause = None
        is_attention = bool(self._attention and value.path.startswith(self._attention[0]) and value.slot == "input.0")
        if is_attention and self._attention:
            kernel, self._attention = self._attention[1], None
            if value.maker not in self.found and kernel.gives(value.ours):
                cause = self._search.cause(kernel, value)
        elif value.maker not in self.found:
            cause = modules.cause(self._modules, self._inputs.get(value.path), value)
        if cause:
            self.found[value.maker] = {"module": value.maker, "in_attention": is_attention, **cause._asdict()}

    @contextlib.contextmanager
    def watching_attention(self) -> Iterator[None]:
        """Transformers looks its attention up by name, and that is the one place where q, k and v all show."""
        fused = transformers.AttentionInterface()["sdpa"]  # type: ignore[no-untyped-call]

        def eager(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)

        def watched(kernel: Any) -> Any:
            def run(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
                result = kernel(module, q, k, v, *args, **kwargs)
                if (path := self._paths.get(module)) and len(q) == 1:
                    mask = args[0] if args else kwargs.get("attention_mask")
                    self._attention = path, Attention.of(module, q, k, v, mask, kwargs, self._tables.get(path))
                return result

            return run

        def note_tables(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            given = inspect.signature(module.forward).bind_partial(*args).arguments | kwargs
            tables = given.get("position_embeddings")
            if isinstance(tables, tuple) and tables[0].ndim == 3 and tables[0].shape[1] > 1:
                self._tables[self._paths[module]] = torch.stack([tables[0][0, 1], tables[1][0, 1]])

        kernels = {"sdpa": fused, "eager": eager}
        with contextlib.ExitStack() as hooks:
            for module in self._paths:
                if "position_embeddings" in inspect.signature(module.forward).parameters:
                    hooks.enter_context(module.register_forward_pre_hook(note_tables, with_kwargs=True))
            for name, kernel in kernels.items():
                transformers.AttentionInterface.register(name, watched(kernel))
                hooks.callback(transformers.AttentionInterface.register, name, kernel)
            yield
