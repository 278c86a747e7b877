"""Finds the pages of vLLM's KV cache for the ledger, and follows which request has which."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.backends import has_private_format
from .._watch.ledger import Ledger
from .._watch.paged import PagedLedger, Progress
from .vllm_requests import Request

_WHOLE_HISTORY = ("FullAttentionSpec", "MLAAttentionSpec")
"""Other kinds of cache free their pages early, or write to them again, without telling the worker."""


class VllmLedger:
    """It is made once the cache exists."""

    def __init__(self, worker: Any, ledger: Ledger) -> None:
        config, cache = worker.vllm_config, worker.model_runner.kv_cache_config
        parallel, modules = config.parallel_config, config.compilation_config.static_forward_context
        shards = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        loads = config.kv_transfer_config is not None
        # A drafter writes its layers after the model's pass.
        own = set(map(id, worker.get_model().modules()))
        self._checks_at_the_end = not loads or torch.device(worker.model_runner.device).type == "cpu"
        """A transfer may land on a freed page while the device is still on its way to our check."""
        self._groups: dict[int, PagedLedger] = {}
        for index, group in enumerate(cache.kv_cache_groups):
            specs = getattr(group.kv_cache_spec, "kv_cache_specs", {})
            layers: dict[int, list[Tensor]] = {}
            for name in (name for name in group.layer_names if id(modules.get(name)) in own):
                kind = type(specs.get(name, group.kv_cache_spec)).__name__
                if kind not in _WHOLE_HISTORY:
                    ledger.leave_out(f"vLLM's {kind}")
                elif tensors := _pages_first(modules[name].kv_cache, cache.num_blocks, group.kv_cache_spec.block_size):
                    number = re.search(r"\d+", name)
                    layers.setdefault(int(number[0]) if number else len(layers), []).extend(tensors)
                else:
                    ledger.leave_out("this back end's KV cache, whose layout we do not know")
            if layers:
                size, checks_early = group.kv_cache_spec.block_size * shards, not self._checks_at_the_end
                self._groups[index] = PagedLedger(ledger, layers, size, loads=loads, checks_early=checks_early)

    def forget(self) -> None:
        for group in self._groups.values():
            group.forget()

    def release(self, step: int, names: Sequence[str], *, were_running: bool) -> None:
        """Before the pass that may write to their pages. Those of a request that was not running may be gone."""
        for group in self._groups.values():
            group.release(step, names, checks=were_running and self._checks_at_the_end)

    def after_pass(self, step: int, requests: Mapping[str, Request]) -> None:
        for index, group in self._groups.items():
            progress = [
                Progress(name, it.tokens, it.computed, it.final_end(), functools.partial(it.pages_of, index), it.salts)
                for name, it in requests.items()
                if it.has_own_tokens
            ]
            group.after_pass(step, progress)


def _pages_first(cache: Any, pages: int, page_size: int) -> list[Tensor]:
    """Views of a layer's cache with a page in each row. What a page holds in which order does not matter."""
    cache = cache[0] if isinstance(cache, list) and len(cache) == 1 else cache
    # vllm-ascend keeps keys and values as a tuple.
    tensors = list(cache) if isinstance(cache, (tuple, list)) else [cache]
    if not all(isinstance(it, Tensor) and it.dim() > 2 and not has_private_format(it) for it in tensors):
        return []
    if len(tensors) == 1 and len(tensors[0]) == 2 != pages:
        tensors = list(torch.unbind(tensors[0]))
    views = []
    for tensor in tensors:
        # A kernel may take a page as several smaller ones.
        parts = len(tensor) // pages
        if not parts or page_size % parts or page_size // parts not in tensor.shape[1:]:
            return []
        views.append(tensor if parts == 1 else tensor[: pages * parts].unflatten(0, (pages, parts)))
    return views
