"""MindSpore's graph of gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import mindspore
from mindspore.nn.cell import _pynative_executor as executor

from .._recording import patches


def around_backward_passes(context: Callable[[], contextlib.AbstractContextManager[None]]) -> patches.Patch:
    def wrap(grad: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            with context():
                return grad(*args, **kwargs)

        return run_backward

    return patches.wrap(type(executor), "grad", wrap)


class MindSporeAutograd:
    tensor_class: type = mindspore.Tensor

    def __init__(self) -> None:
        self.backward_passes = 0
        """How many are running."""
        self._leaf = mindspore.Parameter(0.0, name="probe")

    def needs_gradient(self, tensor: Any) -> bool:
        return bool(tensor._requires_grad)

    def maker(self, tensor: Any) -> tuple[Any, int]:
        node = tensor._grad_node
        return None if node is None or node.is_leaf() else node, tensor._output_index

    def edge_of(self, tensor: Any) -> Hashable:
        node = tensor._grad_node
        return id(tensor) if node is None else self.edge_to(node, tensor._output_index)

    def edge_to(self, node: Any, number: int) -> Hashable:
        return node._unique_id(), number

    def next_node_number(self) -> int:
        """MindSpore tells only the number of a node, so this makes one that leads nowhere."""
        node = (-self._leaf)._grad_node
        return 0 if node is None else int(node._sequence_nr())

    def is_enabled(self) -> bool:
        return bool(executor.requires_grad())

    def is_in_backward_pass(self) -> bool:
        return self.backward_passes > 0

    def unseen(self) -> contextlib.AbstractContextManager[Any]:
        unseen: contextlib.AbstractContextManager[Any] = mindspore._no_grad()
        return unseen

    def class_and_source(self, cell: Any) -> tuple[str, str]:
        return type(cell).__name__, ""

    def parameters(self, cell: Any) -> dict[str, Any]:
        """By their names in torch, so that the two compare."""
        return {_TORCH_NAMES.get(name, name): weight for name, weight in cell._params.items() if weight is not None}

    def reduced_gradient(self, cell: Any) -> None:
        """Gradients are returned to the program, and not kept with the parameters."""


_TORCH_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
