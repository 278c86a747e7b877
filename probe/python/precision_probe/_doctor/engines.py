"""Whether an engine still has all that our hooks wrap and read: python -m ... ANSWER ENGINE"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import Line


class Engine(NamedTuple):
    package: str
    needs: dict[str, str]
    """By `module:Class`, or by a module alone: the names that it must have."""


ENGINES = {
    "vLLM": Engine(
        "vllm",
        {
            "vllm.v1.worker.worker_base:WorkerBase": "load_model get_model compile_or_warm_up_model execute_model",
            "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens total_num_scheduled_tokens "
            "finished_req_ids scheduled_new_reqs scheduled_cached_reqs",
            "vllm.v1.core.sched.output:NewRequestData": "req_id prompt_token_ids num_computed_tokens",
            "vllm.v1.core.sched.output:CachedRequestData": "req_ids num_computed_tokens",
            "vllm.v1.outputs:ModelRunnerOutput": "req_ids sampled_token_ids",
        },
    ),
    "SGLang": Engine(
        "sglang",
        {
            "sglang.srt.model_executor.model_runner:ModelRunner": "initialize forward sample",
            "sglang.srt.model_executor.model_runner:ForwardBatch": "rids forward_mode extend_seq_lens_cpu "
            "extend_prefix_lens_cpu",
            "sglang.srt.managers.scheduler:Scheduler": "run_batch on_idle is_fully_idle",
            "sglang.srt.managers.tokenizer_manager:TokenizerManager": "generate_request",
            "sglang.srt.utils.process": "kill_process_tree",
        },
    ),
    "TEI": Engine("text_embeddings_server", {"text_embeddings_server.server:EmbeddingService": "Embed"}),
    "Paddle": Engine("paddle", {"paddle.nn:Layer": "children", "paddle.inference:Predictor": "run"}),
    "ONNX Runtime": Engine("onnxruntime", {"onnxruntime:InferenceSession": "run get_outputs"}),
}


def _missing(engine: Engine) -> Iterator[str]:
    for place, names in engine.needs.items():
        module, _, class_name = place.partition(":")
        try:
            owner: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            # A library that the engine itself lacks is no misfit of ours.
            if not module.startswith(str(error.name)):
                raise
            yield module
            continue
        if class_name:
            owner = getattr(owner, class_name, None)
        known = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
        yield from (f"{class_name or module}.{name}" for name in names.split() if name not in known)


def check(name: str) -> Line:
    engine = ENGINES[name]
    version = getattr(importlib.import_module(engine.package), "__version__", "an unknown version")
    if missing := list(dict.fromkeys(_missing(engine))):
        return Line(name, "failed", f"{version}; the hooks do not fit, since it has no {', '.join(missing)}")
    return Line(name, "ok", f"{version}; the hooks fit")


if __name__ == "__main__":
    check(sys.argv[2]).append_to(sys.argv[1])
