"""Attaches to unmodified programs, as `probe run` and the `PROBE_*` variables ask.

A .pth file calls `attach` when Python starts, and only if `PROBE_DUMP_PATH` is set. Nothing more is imported until
the program imports something that we know.
"""

from __future__ import annotations

import functools
import importlib
import os
from types import ModuleType

from .._messages import say, tell_the_launcher
from .._recording.config import Config, from_environment, load
from .._recording.imports import ImportWatcher
from .._recording.session import Session

_HOOK_POINTS = {
    "torch": "scripts",
    "paddle": "scripts",
    "transformers.generation.utils": "generate",
    "onnxruntime": "onnxruntime",
    # The user's `VLLM_PLUGINS` may leave our plugin out.
    "vllm.v1.worker.worker_base": "vllm",
    "text_embeddings_server.server": "tei",
    "sglang.srt.model_executor.model_runner": "sglang",
    "sglang.srt.managers.scheduler": "sglang",
    "sglang.srt.managers.tokenizer_manager": "sglang_warm_up",
    "sglang.srt.utils.process": "sglang_shutdown",
}


@functools.cache
def attach() -> None:
    tell_the_launcher("attached")
    if _is_as_msprobe():
        from . import msprobe

        msprobe.stand_in()
    else:
        ImportWatcher(_HOOK_POINTS, _hook).install()


def attach_to_vllm() -> None:
    """vLLM's plugin entry point, which each of its processes calls."""
    if os.environ.get("PROBE_DUMP_PATH") and not _is_as_msprobe():
        _hook("vllm", importlib.import_module("vllm.v1.worker.worker_base"))


def load_config() -> Config:
    defaults = {"task": "tensor", "level": "L0"}
    return load(os.environ.get("PROBE_CONFIG") or None, from_environment(), defaults)


def new_session(*, of_a_script: bool = False) -> Session | None:
    try:
        config = load_config()
        if config.custom_api:
            say("custom_api has no effect here; it is for a program that makes a PrecisionDebugger")
        session = Session(config, steps_by_itself=of_a_script)
        session.wants_every_model = of_a_script
        # An engine's own hooks know its results.
        session.follows_methods &= of_a_script
        return session
    except Exception as error:
        say(f"nothing is recorded, and the model runs on: {error}")
        return None


def _is_as_msprobe() -> bool:
    return os.environ.get("PROBE_AS_MSPROBE", "").lower() in ("1", "true")


def _hook(engine: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{engine}").hook(module)
    except Exception as error:
        say(f"could not attach to {module.__name__}, which runs on: {type(error).__name__}: {error}")
