"""Finds the slots of SGLang's KV cache for the ledger, and follows which request has which."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._recording.steps import Rows
from .._watch.ledger import Ledger
from .._watch.paged import PagedLedger, Progress

_POOLS = {
    "MHATokenToKVPool": ("k_buffer", "v_buffer"),
    "MLATokenToKVPool": ("kv_buffer",),
    "DSATokenToKVPool": ("kv_buffer",),
}
"""Those that have a token in each row of these tensors."""
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
"""With these, a request's table holds the numbers of the rows themselves."""


class _Tokens(Sequence[int]):
    """A request's prompt and its output as one list, without a copy in each step."""

    def __init__(self, request: Any) -> None:
        self._prompt, self._output = request.origin_input_ids, request.output_ids

    def __len__(self) -> int:
        return len(self._prompt) + len(self._output)

    def __getitem__(self, which: Any) -> Any:
        length = len(self._prompt)
        return [*self._prompt[which], *self._output[max(0, which.start - length) : max(0, which.stop - length)]]


class SglangLedger:
    def __init__(self, runner: Any, ledger: Ledger) -> None:
        pool, options = runner.token_to_kv_pool, runner.server_args
        self._table: Tensor = runner.req_to_token_pool.req_to_token
        self._paged: PagedLedger | None = None
        buffers = [getattr(pool, name, None) or () for name in _POOLS.get(type(pool).__name__, ())]
        allocator = type(runner.token_to_kv_pool_allocator).__name__
        has_slots = buffers and all(buffer and len(buffer[0]) >= pool.size for buffer in buffers)
        if not has_slots or allocator not in _ALLOCATORS or getattr(options, "dcp_size", 1) > 1:
            ledger.leave_out(f"SGLang's {type(pool).__name__} under its {allocator}")
            return
        layers = dict(enumerate(zip(*buffers), pool.start_layer))
        loads = options.enable_hierarchical_cache or options.disaggregation_mode != "null"
        self._paged = PagedLedger(ledger, layers, 1, loads=loads, checks_early=False)

    def forget(self) -> None:
        if self._paged:
            self._paged.forget()

    def release(self, step: int, name: str) -> None:
        """Before its slots are freed. With the overlapped schedule, that is while the next step runs."""
        if self._paged:
            self._paged.release(step, [name], checks=True, is_running=not self._table.is_cpu)

    def after_pass(self, step: int, rows: Sequence[Rows], requests: Mapping[str | None, Any]) -> None:
        progress = []
        for run in rows:
            request = requests.get(run.request)
            if request is not None and run.first_position is not None and request.input_embeds is None:
                places: Callable[[slice], Tensor] = functools.partial(self._slots, request.kv.req_pool_idx)
                salts = [(0, request.lora_id)] if request.lora_id else []
                end = run.first_position + run.rows
                progress.append(Progress(request.rid, _Tokens(request), run.first_position, end, places, salts))
        if self._paged:
            self._paged.after_pass(step, progress)

    def _slots(self, row: int, positions: slice) -> Tensor:
        """They are read anew each time, since the radix cache may swap a request's slots for equal ones."""
        return self._table[row, positions]
