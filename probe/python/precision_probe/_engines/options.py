"""An engine's options, whether they were given as flags or in code. Both engines use the same names."""

from __future__ import annotations

import contextlib
import enum
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .._native import Tap
from .._recording import checkpoints

_Readers = Mapping[str, Callable[[Any], object]]
_at = operator.attrgetter


def _vllm_speculation(config: Any) -> object:
    drafts = config.speculative_config
    return drafts and f"{drafts.method} with {drafts.num_speculative_tokens} drafts"


def _sglang_speculation(options: Any) -> object:
    method = options.speculative_algorithm
    return method and f"{method} with {options.speculative_num_draft_tokens} drafts"


OF_VLLM: _Readers = {
    "prefix_caching": _at("cache_config.enable_prefix_caching"),
    "page_size": _at("cache_config.block_size"),
    "chunked_prefill": _at("scheduler_config.enable_chunked_prefill"),
    "batched_tokens": _at("scheduler_config.max_num_batched_tokens"),
    "overlapped_schedule": _at("scheduler_config.async_scheduling"),
    "context_length": _at("model_config.max_model_len"),
    "speculation": _vllm_speculation,
    "compilation": _at("compilation_config.mode"),
    "graphs": _at("compilation_config.cudagraph_mode"),
    "tensor_parallel": _at("parallel_config.tensor_parallel_size"),
    "pipeline_parallel": _at("parallel_config.pipeline_parallel_size"),
    "expert_parallel": _at("parallel_config.enable_expert_parallel"),
    "kv_connector": lambda config: config.kv_transfer_config and config.kv_transfer_config.kv_connector,
}
"""Each reads a `VllmConfig`."""

OF_SGLANG: _Readers = {
    "prefix_caching": lambda options: not options.disable_radix_cache,
    "page_size": lambda options: options.page_size or "default",
    "overlapped_schedule": lambda options: not options.disable_overlap_schedule,
    "speculation": _sglang_speculation,
    "compilation": _at("enable_torch_compile"),
    "attention_backend": lambda options: options.attention_backend or "default",
    "tensor_parallel": _at("tp_size"),
    "pipeline_parallel": _at("pp_size"),
}
"""Each reads a `ServerArgs`, which holds None where SGLang is left to choose."""


def note(tap: Tap | None, readers: _Readers, config: Any) -> None:
    """An option that this version of the engine lacks is left out."""
    for name, read in readers.items():
        with contextlib.suppress(AttributeError):
            if tap:
                tap.setting(f"engine.{name}", _in_words(read(config)))


def note_tokenizer(tap: Tap | None, tokenizer: str | None, chat_template: str | None) -> None:
    """An engine may have been given others than the checkpoint's."""
    if tap and tokenizer:
        for name, checksum in checkpoints.of_tokenizer(tokenizer, chat_template).items():
            tap.setting(name, checksum)


def chat_template_of_vllm() -> str | None:
    """Only vLLM's server holds this option, but its workers are started with the server's command line."""
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    flags = ("--chat-template", "--chat_template")
    return next((value for flag, value in zip(words, words[1:]) if flag in flags), None)


def _in_words(value: object) -> str:
    if isinstance(value, enum.Enum):
        return "off" if value.name == "NONE" else value.name.lower()
    return "on" if value is True else "off" if value is False or value is None else str(value)
