"""A weight that stays in its checkpoint, and is read for each operation that uses it.

It remembers how it is made from the checkpoint's tensors, so a loader may rename, stack and cast it as it likes.
Autograd saves the recipe too, and not the elements.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default)

_is_loading = False


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Inside, arithmetic on weights alone is put off too, such as the undoing of a quantisation."""
    global _is_loading
    _is_loading = True
    try:
        yield
    finally:
        _is_loading = False


class Deferred(Tensor):
    _make: Callable[..., Any]
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`like` has the shape, the strides and the type of what `make` returns."""
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self._make, self._args, self._kwargs = make, args, kwargs
        return self

    def __init__(self, *_args: Any, **_kwargs: Any) -> None: ...

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.dtype}, {list(self.shape)})"

    def load(self) -> Tensor:
        args, kwargs = tree_map_only(Deferred, Deferred.load, (self._args, self._kwargs))
        return self._make(*args, **kwargs)  # type: ignore[no-any-return]

    def _take(self, index: int | Tensor) -> Tensor:
        """Loads `self[index]` alone, such as one expert, or the embeddings of a few tokens."""
        make, args = self._make, self._args
        if make in _COPIES:
            return make(args[0]._take(index), *args[1:], **self._kwargs)  # type: ignore[no-any-return]
        if isinstance(index, int) and make in (aten.stack.default, aten.cat.default):
            axis = args[1] % self.ndim if len(args) > 1 else 0
            if make is aten.stack.default and axis == 0:
                return args[0][index].load()  # type: ignore[no-any-return]
            if axis > 0:
                return make([part._take(index) for part in args[0]], axis - 1)  # type: ignore[no-any-return]
        if isinstance(index, int) and make is aten.transpose.int and all(axes := [it % self.ndim for it in args[1:]]):
            return args[0]._take(index).transpose(axes[0] - 1, axes[1] - 1)  # type: ignore[no-any-return]
        whole = self.load()
        return whole[index.to(whole.device) if isinstance(index, Tensor) else index]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
        is_of_weights = all(isinstance(tensor, Deferred) for tensor in tensors)
        if isinstance(first, Deferred):
            if not _is_loading and func is aten.select.int and args[1] == 0:
                return first._take(args[2])
            if func is aten.embedding.default:
                return first._take(args[1])
            if func._schema.is_mutable:
                # What is written to has no recipe any more, and stays in memory.
                held = first.load().clone()
                first._make, first._args, first._kwargs = (lambda: held), (), {}
        if is_of_weights and not func._schema.is_mutable and (_is_loading or func.is_view or func in _COPIES):
            # An operation whose result depends on the elements cannot run without them.
            with contextlib.suppress(RuntimeError, NotImplementedError):
                return _put_off(func, args, kwargs, kwargs.get("device") or tensors[0].device)
        loaded_args, loaded_kwargs = tree_map_only(Deferred, Deferred.load, (args, kwargs))
        result = func(*loaded_args, **loaded_kwargs)
        return first if func._schema.is_mutable and isinstance(first, Deferred) else result


def _put_off(func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    plain = {name: value for name, value in kwargs.items() if name != "device"}
    meta_args, meta_kwargs = tree_map_only(Deferred, on_meta, (args, plain))
    like = func(*meta_args, **meta_kwargs)
    if isinstance(like, Tensor):
        deferred = Deferred(like, device, func, *args)
        deferred._kwargs = kwargs
        return deferred
    if not isinstance(like, (list, tuple)):
        raise NotImplementedError
    return [
        Deferred(part, device, lambda *args, at=at: func(*args, **kwargs)[at], *args) for at, part in enumerate(like)
    ]
