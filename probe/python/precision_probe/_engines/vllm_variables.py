"""What vLLM must be told for a run to be recorded whole, whether by our plugin or through msprobe's debugger."""

from __future__ import annotations

import os

_SHUTDOWN_SECONDS = 30


def set_vllm_variables(*, skips_compiled: bool) -> None:
    # Code from an earlier start would lack our ops, and a later start must not get them.
    if not skips_compiled:
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    # Without this, a server that is stopped kills its workers at once, with their last steps still in the queue.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(_SHUTDOWN_SECONDS))
