"""Answers `from msprobe.pytorch import PrecisionDebugger` with ours, as vllm-ascend and SGLang need.

The same goes for `msprobe.mindspore`.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._recording import debugger, patches
from .._recording.config import from_environment
from .vllm_variables import set_vllm_variables


class PrecisionDebugger(debugger.PrecisionDebugger):
    """One for each process, as msprobe's is. The flags of `probe run` win over what the engine asks for."""

    _only: PrecisionDebugger | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> PrecisionDebugger:
        PrecisionDebugger._only = PrecisionDebugger._only or super().__new__(cls)
        return PrecisionDebugger._only

    def __init__(self, config_path: Any = None, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self, "_session"):
            asked = dict(zip(debugger.POSITIONAL_OPTIONS, args), **kwargs)
            super().__init__(os.environ.get("PROBE_CONFIG") or config_path, **{**asked, **from_environment()})

    def _note_requests(self, tokens: Mapping[Any, int]) -> None:
        """vllm-ascend gives them in the scheduler's order. That of the rows is known only once the batch is built."""
        self._session.steps.before_pass = functools.partial(self._note_rows, tokens) if tokens else None

    def _note_rows(self, tokens: Mapping[Any, int]) -> None:
        self._session.steps.before_pass = None
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        batch = next(
            (vars(owner)["input_batch"] for owner in owners if "input_batch" in getattr(owner, "__dict__", ())), None
        )
        order = [name for name in batch.req_ids if name in tokens] if batch else tokens
        super()._note_requests({name: tokens[name] for name in order})


def stand_in() -> None:
    package, module, for_mindspore = map(ModuleType, ("msprobe", "msprobe.pytorch", "msprobe.mindspore"))
    set_vllm_variables(skips_compiled=bool(from_environment().get("skip_compiled")))
    # In graph mode vllm-ascend asks for a dumper of graphs, and starts it before it captures them.
    vars(module).update(
        PrecisionDebugger=PrecisionDebugger, AclGraphDumper=PrecisionDebugger, seed_all=debugger.seed_all
    )
    vars(for_mindspore).update(PrecisionDebugger=PrecisionDebugger, seed_all=debugger.seed_all)
    vars(package).update(pytorch=module, mindspore=for_mindspore, __path__=[])
    for each in (package, module, for_mindspore):
        each.__spec__ = ModuleSpec(each.__name__, None, is_package=each is package)
        patches.replace_entries(sys.modules, {each.__name__: each}, each.__name__)
