"""vLLM: one step for each engine step that has tokens, on every worker."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._messages import say
from .._recording import patches
from .._recording.config import ConfigError
from .._recording.session import Session
from .._recording.steps import Rows
from .._torch import updates
from . import load_config, new_session, options
from .adapters import AdapterList
from .ledgers import Keeper
from .meshes import mesh_of_vllm, state_mesh
from .vllm_cache import CacheRecorder
from .vllm_choices import ChoiceRecorder
from .vllm_ledger import VllmLedger
from .vllm_requests import Request
from .vllm_sampler import SamplerRecorder
from .vllm_variables import set_vllm_variables

_UNKNOWN = -1


@functools.cache
def hook(worker_base: ModuleType) -> None:
    """The methods are wrapped on each worker, so that every subclass's own are covered."""
    construct = worker_base.WorkerBase.__init__

    @functools.wraps(construct)
    def __init__(worker: Any, *args: Any, **kwargs: Any) -> None:
        construct(worker, *args, **kwargs)
        if session := new_session(keeps_ledger=True):
            _Worker(worker, session)

    patches.replace(worker_base.WorkerBase, "__init__", __init__)
    config = load_config()
    set_vllm_variables(skips_compiled=config.skip_compiled or config.only_watches)
    # Ray's actors are given only the variables that vLLM lists as its own.
    listed = getattr(sys.modules.get("vllm.envs"), "environment_variables", {})
    ours = {name: functools.partial(os.getenv, name) for name in os.environ if name.startswith("PROBE_")}
    patches.replace_entries(listed, ours, "vllm.envs.environment_variables")


def _around(wrapper: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper gets the original method as its first argument."""
    return functools.wraps(method)(functools.partial(wrapper, method))


class _Worker:
    def __init__(self, worker: Any, session: Session) -> None:
        self._worker = worker
        self._session = session
        self._requests: dict[str, Request] = {}
        self._passes = 0
        self._ledger = Keeper(session, functools.partial(VllmLedger, worker))
        self._choices: ChoiceRecorder | None = None
        self._adapters = AdapterList()
        self._is_warming_up = self._in_step = False
        self._cache = CacheRecorder(worker, session) if session.config.kv_cache else None
        self._sampler: SamplerRecorder | None = None
        wrappers: dict[str, Callable[..., Any]] = {
            "load_model": self._load_model,
            "compile_or_warm_up_model": self._warm_up,
            "execute_model": self._execute_model,
            "sample_tokens": self._sample_tokens,
            "shutdown": self._shutdown,
        }
        for name, wrapper in wrappers.items():
            patches.wrap_if_present(worker, name, functools.partial(_around, wrapper))

    def _load_model(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, session = method(*args, **kwargs), self._session
        with session.shielded():
            session.rank = self._rank()
            # A trainer, or another replica, sends the real weights before the first request.
            load_format = getattr(getattr(self._worker, "load_config", None), "load_format", None)
            are_weights_loaded = load_format != "dummy" and not kwargs.get("load_dummy_weights")
            sampler = getattr(self._worker.model_runner, "sampler", None)
            samplers = {"sampler": sampler} if isinstance(sampler, torch.nn.Module) else {}
            session.attach({"": self._worker.get_model(), **samplers}, are_weights_loaded=are_weights_loaded)
            state_mesh(session.tap, lambda: mesh_of_vllm(self._worker))
            options.note(session.tap, options.OF_VLLM, self._worker.vllm_config)
            tokenizer = getattr(getattr(self._worker, "model_config", None), "tokenizer", None)
            options.note_tokenizer(session.tap, tokenizer, options.chat_template_of_vllm())
            cache_dtype = getattr(getattr(self._worker, "cache_config", None), "cache_dtype", "auto")
            if session.tap and cache_dtype != "auto":
                session.tap.setting("kv_cache_dtype", str(cache_dtype))
            if not session.config.only_watches:
                self._sampler = SamplerRecorder(self._worker.model_runner, self._worker.get_model(), session)
                _record_routing(self._worker.get_model(), session)
                updates.watch_engines_model(self._worker.get_model())
            # Every rank of the last stage samples the same tokens.
            if session.config.watch and getattr(self._worker, "rank", 0) % self._parallel_size("tensor") == 0:
                self._choices = ChoiceRecorder(self._worker.model_runner, session)
            session.steps.before_pass = self._cache.note_pass if self._cache else None
            # vLLM sizes its cache by what the model took while it was loaded.
            if hasattr(self._worker.model_runner, "model_memory_usage"):
                self._worker.model_runner.model_memory_usage += session.device_bytes()
        return result

    def _parallel_size(self, kind: str) -> int:
        return getattr(self._worker.vllm_config.parallel_config, f"{kind}_parallel_size", 1)

    def _rank(self) -> tuple[int, int] | None:
        """The data-parallel replicas of a dense model know nothing of each other, and each counts its ranks from 0."""
        parallel = self._worker.vllm_config.parallel_config
        replica = getattr(parallel, "data_parallel_index", 0) or 0
        if replica == 0 or parallel.data_parallel_size > 1:
            return None
        return replica * parallel.world_size + self._worker.rank, parallel.world_size

    def _warm_up(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_warming_up = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_warming_up = False

    def _execute_model(self, method: Callable[..., Any], scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        with session.shielded():
            self._end_step()
            if not self._is_warming_up:
                self._release_pages(scheduled)
                self._follow_requests(scheduled)
                self._in_step = scheduled.total_num_scheduled_tokens > 0
            if self._in_step:
                session.start({}, list(scheduled.num_scheduled_tokens), scheduled.total_num_scheduled_tokens)
            elif not self._requests:
                # Ray kills its actors, and vLLM kills an idle engine that has missed the signal to end.
                session.note_idle()
        result = None
        try:
            result = method(scheduled, *args, **kwargs)
        finally:
            with session.shielded():
                if self._in_step:
                    self._after_pass(scheduled.num_scheduled_tokens, has_raised=sys.exc_info()[0] is not None)
                # None means that the tokens are sampled by a second call.
                if result is not None or sys.exc_info()[0]:
                    self._end_step(result)
        return result

    def _sample_tokens(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            result = method(*args, **kwargs)
        finally:
            with self._session.shielded():
                self._end_step(result)
        return result

    def _shutdown(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._session.shielded():
            self._session.close()
        return method(*args, **kwargs)

    def _end_step(self, result: Any = None) -> None:
        if not self._in_step:
            return
        session, self._in_step = self._session, False
        take = functools.partial(self._take_sampled, session.steps.number if session.recording else None)
        if hasattr(result, "get_output"):
            patches.wrap(result, "get_output", lambda get_output: lambda: take(get_output()))
        else:
            take(result)
        session.stop()
        session.next_step()

    def _take_sampled(self, step: int | None, output: Any) -> Any:
        """The ids as the engine gets them. On a device they arrive later, and on another thread."""
        with self._session.shielded():
            self._save_embeddings(step, getattr(output, "pooler_output", None))
            if not (sampled := getattr(output, "sampled_token_ids", None)):
                return output
            for name, ids in zip(output.req_ids, sampled):
                if request := self._requests.get(name):
                    request.tokens.extend(map(int, ids))
            if step is not None and self._session.tap:
                longest = max(1, *map(len, sampled))
                padded = torch.tensor([[*ids, *[_UNKNOWN] * (longest - len(ids))] for ids in sampled], device="cpu")
                self._session.tap.save(step, "sampled_token_ids", padded)
        return output

    def _save_embeddings(self, step: int | None, pooled: Any) -> None:
        """The pooler gives a list, and a tensor with a row for each request can be lined up."""
        if step is not None and self._session.tap and pooled is not None:
            shapes = {getattr(vector, "shape", ()) for vector in pooled}
            if len(shapes) == 1 and len(shapes.pop()) == 1:
                self._session.tap.save(step, "sentence_embedding", torch.stack(list(pooled)))

    def _release_pages(self, scheduled: Any) -> None:
        ended = [*scheduled.finished_req_ids, *(getattr(scheduled, "preempted_req_ids", None) or ())]
        if not ended or (step := self._ledger.last_step) is None:
            return
        # A pipeline serves several batches in turn, and the scheduler may be one step ahead.
        lately = self._passes - self._parallel_size("pipeline")
        running = [name for name in ended if name in self._requests and self._requests[name].last_pass >= lately]
        self._ledger.use(lambda ledger: ledger.release(step, running, were_running=True))
        self._ledger.use(lambda ledger: ledger.release(step, ended, were_running=False))
        self._session.steps.ship()

    def _follow_requests(self, scheduled: Any) -> None:
        for name in scheduled.finished_req_ids:
            self._requests.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            request = self._requests[new.req_id] = Request.of_message(new)
            if self._session.steps.golden and request.settings is not None:
                try:
                    golden_tokens = self._session.steps.golden.continuation(request.tokens)
                    request.golden_tokens = dict(enumerate(golden_tokens, len(request.tokens)))
                except ConfigError as error:
                    say(f"request {new.req_id} takes its own tokens. {error}")
        cached = scheduled.scheduled_cached_reqs
        new_pages = dict(zip(cached.req_ids, getattr(cached, "new_block_ids", ())))
        for name, computed in zip(cached.req_ids, cached.num_computed_tokens):
            if known := self._requests.get(name):
                known.computed = computed
                is_resumed = name in getattr(cached, "resumed_req_ids", ())
                known.add_pages(new_pages.get(name), is_resumed=is_resumed)
                # The scheduler may have thrown away a token that was on its way when it preempted the request.
                if is_resumed and name in getattr(cached, "all_token_ids", ()):
                    known.tokens = list(cached.all_token_ids[name])
        drafts = getattr(scheduled, "scheduled_spec_decode_tokens", None) or {}
        self._passes += bool(scheduled.num_scheduled_tokens)
        for name, count in scheduled.num_scheduled_tokens.items():
            known = self._requests.setdefault(name, Request())
            known.scheduled, known.drafts, known.last_pass = count, len(drafts.get(name, ())), self._passes

    def _after_pass(self, counts: dict[str, int], *, has_raised: bool) -> None:
        session, step = self._session, self._session.steps.number
        if session.recording or session.steps.golden:
            requests = {name: self._requests[name] for name in self._order(counts)}
            if session.recording and session.tap:
                new = {name: self._requests[name].adapter for name in counts if not self._requests[name].listed}
                session.rows([_rows(name, request) for name, request in requests.items()])
                self._adapters.note(session.tap, step, new)
                if self._cache:
                    self._cache.save()
                if not has_raised:
                    self._ledger.use(lambda ledger: ledger.after_pass(step, requests))
            if self._sampler:
                self._sampler.begin_step(requests)
            if self._choices:
                self._choices.begin_step(requests)
        if not session.recording and self._ledger.last_step is not None:
            self._ledger.use(VllmLedger.forget)
        self._ledger.last_step = step if session.recording else None

    def _order(self, counts: dict[str, int]) -> list[str]:
        """The scheduler's order is not that of the rows."""
        runner = self._worker.model_runner
        batch = getattr(getattr(runner, "execute_model_state", None), "input_batch", None) or getattr(
            runner, "input_batch", None
        )
        return [name for name in batch.req_ids if name in counts] if batch else []


def _rows(name: str, request: Request) -> Rows:
    first, end = request.computed, request.computed + request.scheduled
    # Tokens that have yet to come from the device are read from the model's input instead.
    tokens = request.tokens[first:end] if end <= len(request.tokens) else []
    earlier = request.tokens[:first] if request.listed < first else []
    request.listed = end
    return Rows(name, request.scheduled, first, tokens, earlier)


def _record_routing(model: torch.nn.Module, session: Session) -> None:
    """A fused mixture's router is no module. Its `capture_fn` is left alone: some models pick other kernels by it."""

    def route(compute: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        chosen = compute(*args, **kwargs)
        # The router also runs in the memory profile, the warm-up and idle batches, which are no steps.
        if not torch.compiler.is_compiling() and session.recording:
            with session.shielded():
                session.save(chosen[1], name)
        return chosen

    for path, module in model.named_modules():
        router: Any = getattr(module, "router", None)
        if hasattr(router, "_compute_routing"):
            recorded = functools.partial(route, router._compute_routing, f"{path}.topk_ids")
            patches.replace(router, "_compute_routing", recorded)
