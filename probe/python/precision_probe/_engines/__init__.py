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
from .._recording import patches
from .._recording.config import UNDER_PROBE_RUN, Config, from_environment, load
from .._recording.imports import ImportWatcher
from .._recording.runtimes import RUNTIMES
from .._recording.session import Session
from .._recording.steps import Driver

_HOOK_POINTS = {
    # A framework that has an entry of its own below gets that one.
    **dict.fromkeys(RUNTIMES, "scripts"),
    "transformers.generation.utils": "generate",
    "diffusers": "diffusers",
    "flax": "flax",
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
    return load(os.environ.get("PROBE_CONFIG") or None, from_environment(), UNDER_PROBE_RUN)


def new_session(driver: Driver = Driver.ENGINE, *, keeps_ledger: bool = False) -> Session | None:
    try:
        config = load_config()
        if config.custom_api:
            say("custom_api has no effect here; it is for a program that makes a PrecisionDebugger")
        return Session(config, driver, keeps_ledger=keeps_ledger)
    except Exception as error:
        say(f"nothing is recorded, and the model runs on: {error}")
        return None


def _is_as_msprobe() -> bool:
    return os.environ.get("PROBE_AS_MSPROBE", "").lower() in ("1", "true")


def _hook(engine: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{engine}").hook(module)
    except Exception as error:
        patches.note_missing(module.__name__)
        say(f"could not attach to {module.__name__}, which runs on: {type(error).__name__}: {error}")
