"""MindSpore as a runtime: its cells, in eager mode."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mindspore import nn

from .._recording.runtimes import Modules, Runtime

if TYPE_CHECKING:
    from .._recording.hooks import Hooks, Opening


def _open_hooks(opening: Opening) -> Hooks:
    from .hooks import MindSporeHooks

    return MindSporeHooks(opening)


# Its compiler reads the source of `construct`, and never runs `__call__`.
CELLS = Modules(nn.Cell, lambda cell: cell._cells.values(), lambda: False, lambda cell: bool(cell._params))
RUNTIME = Runtime(model_classes=(nn.Cell,), open_hooks=_open_hooks, modules=CELLS)
