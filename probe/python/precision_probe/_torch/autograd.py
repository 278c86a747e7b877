"""torch's graph of gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import tree


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class TorchAutograd:
    tensor_class: type = Tensor

    def needs_gradient(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def maker(self, tensor: Tensor) -> tuple[Any, int]:
        return tensor.grad_fn, tensor.output_nr

    def edge_of(self, tensor: Tensor) -> Hashable:
        return self.maker(tensor) if tensor.grad_fn else id(tensor)

    def edge_to(self, node: Any, number: int) -> Hashable:
        return id(node.variable) if type(node).__name__ == "AccumulateGrad" else (node, number)

    def next_node_number(self) -> int:
        return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]

    def is_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def is_in_backward_pass(self) -> bool:
        return is_in_backward_pass()

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            yield

    def class_and_source(self, module: nn.Module) -> tuple[str, str]:
        kind: type = type(tree.uncompiled(module))
        return kind.__name__, tree.source_of(kind)

    def parameters(self, module: nn.Module) -> dict[str, Any]:
        return dict(tree.uncompiled(module)._parameters)

    def reduced_gradient(self, module: nn.Module) -> tuple[str, Tensor] | None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        parameters = tree.uncompiled(module).named_parameters(recurse=False)
        gradients = [(name, it.grad) for name, it in parameters if it.is_leaf and it.grad is not None]
        return max(gradients, key=lambda named: named[1].numel(), default=None)
