"""What `--kv-cache` saves in vLLM: attention's metadata, and the blocks that a step wrote to."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from .._messages import say
from .._recording.session import Session

_METADATA = ("slot_mapping", "block_table", "block_tables", "seq_lens", "query_start_loc")

_say_once = functools.cache(say)


class CacheRecorder:
    def __init__(self, worker: Any, session: Session) -> None:
        self._worker = worker
        self._session = session
        self._by_layer: Any = None

    def note_pass(self) -> None:
        context = sys.modules["vllm.forward_context"]
        if context.is_forward_context_available():
            self._by_layer = context.get_forward_context().attn_metadata

    def save(self) -> None:
        # A full graph replays outside any forward context.
        state = getattr(self._worker.model_runner, "execute_model_state", None)
        by_layer, self._by_layer = self._by_layer or getattr(state, "attn_metadata", None), None
        if not isinstance(by_layer, dict) or not by_layer:
            _say_once("a step has shown no attention metadata, so --kv-cache saves nothing of it")
            return
        first = next(iter(by_layer.values()))
        self._session.save({key: getattr(first, key) for key in _METADATA if hasattr(first, key)}, "attention_metadata")
        # How a block is laid out inside is each back end's own affair, so whole blocks are kept.
        config, blocks = self._worker.vllm_config, {}
        for name, metadata in by_layer.items():
            cache = config.compilation_config.static_forward_context[name].kv_cache
            if hasattr(metadata, "slot_mapping"):
                numbers = (metadata.slot_mapping.clamp(min=0) // config.cache_config.block_size).unique()
                blocks[name] = _blocks_of(cache[0] if isinstance(cache, list) else cache, numbers)
        if any(kept is None for kept in blocks.values() or [None]):
            _say_once("this back end's cache is laid out in a way that we do not know, so --kv-cache leaves blocks out")
        self._session.save({"kv_cache_blocks": blocks}, "kv_cache")


def _blocks_of(cache: Any, numbers: torch.Tensor) -> Any:
    """vllm-ascend keeps keys and values as a tuple, and others as one tensor. None for anything else."""
    if isinstance(cache, tuple) and all(isinstance(part, torch.Tensor) and part.dim() > 2 for part in cache):
        return tuple(part.index_select(0, numbers) for part in cache)
    if isinstance(cache, torch.Tensor) and cache.dim() > 2:
        return cache.index_select(1 if cache.shape[0] == 2 else 0, numbers)
    return None
