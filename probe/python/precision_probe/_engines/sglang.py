"""SGLang: one step for each forward batch that has tokens, on every rank."""

from __future__ import annotations

import functools
import signal
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._recording import patches
from .._recording.adapter import Adapter
from .._recording.session import Session
from .._recording.steps import Rows
from .._torch import updates
from .._watch import notes
from . import new_session, options
from .adapters import AdapterList
from .ledgers import Keeper
from .meshes import mesh_of_sglang, state_mesh
from .sglang_ledger import SglangLedger
from .sglang_shutdown import PLEASE_CLOSE

_HEALTH_CHECK = "HEALTH_CHECK"

_session_of_process = functools.cache(functools.partial(new_session, keeps_ledger=True))
_is_asked_to_close = threading.Event()
_scheduled: dict[str | None, Any] = {}
"""The scheduler's requests in the batch that is running, by their ids."""
_listed: weakref.WeakSet[Any] = weakref.WeakSet()
"""The requests that have rows in the dump."""
_adapters = AdapterList()
_ledgers: list[Keeper[SglangLedger]] = []
"""One, from when the model is loaded."""
_watched_trees: weakref.WeakSet[Any] = weakref.WeakSet()


def hook(module: ModuleType) -> None:
    if module.__name__.endswith(".scheduler"):
        patches.wrap(module.Scheduler, "on_idle", _ending_the_step)
        patches.wrap(module.Scheduler, "run_batch", _noting_requests)
        return
    # It is handed to four modules in each layer, and holds some sixty tensors of bookkeeping.
    Adapter.never_opened.add(module.ForwardBatch)
    # Adapters are put into the model after `load_model`, and before `initialize` returns.
    for name, wrapper in (("initialize", _initialize), ("forward", _forward), ("sample", _sample)):
        patches.wrap(module.ModelRunner, name, functools.partial(_unless_drafting, wrapper=wrapper))


def _noting_requests(run_batch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_batch)
    def run_with_requests(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if session := _session_of_process():
            with session.shielded():
                _scheduled.update((request.rid, request) for request in batch.reqs)
                if (tree := getattr(scheduler, "tree_cache", None)) is not None and tree not in _watched_trees:
                    _watched_trees.add(tree)
                    patches.wrap_if_present(tree, "claim_kv_row", functools.partial(_checking_its_slots, session))
        try:
            return run_batch(scheduler, batch, *args, **kwargs)
        finally:
            _scheduled.clear()

    return run_with_requests


def _checking_its_slots(session: Session, claim: Callable[..., Any]) -> Callable[..., Any]:
    """It is the first thing that is called when a request gives its slots back."""

    @functools.wraps(claim)
    def check_and_claim(request: Any, *args: Any, **kwargs: Any) -> Any:
        with session.shielded():
            for keeper in _ledgers:
                if (step := keeper.last_step) is not None:
                    keeper.use(functools.partial(SglangLedger.release, step=step, name=request.rid))
                    session.steps.ship()
        return claim(request, *args, **kwargs)

    return check_and_claim


def _ending_the_step(on_idle: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(on_idle)
    def end_step_on_idle(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if session := _session_of_process():
            with session.shielded():
                has_served = session.steps.is_started
                _end_step(session)
                if has_served and scheduler.is_fully_idle():
                    session.note_idle()
        return on_idle(scheduler, *args, **kwargs)

    return end_step_on_idle


def _unless_drafting(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(runner, "is_draft_worker", False) or not (session := _session_of_process()):
            return method(runner, *args, **kwargs)
        return wrapper(session, runner, functools.partial(method, runner, *args, **kwargs), [*args, *kwargs.values()])

    return wrapped


def _initialize(session: Session, runner: Any, initialize: Callable[[], Any], _: list[Any]) -> Any:
    result = initialize()
    with session.shielded():
        # With overlapped loading, the weights hold stand-in values until the graphs have been captured.
        are_weights_loaded = getattr(runner, "startup_weight_load", None) is None
        session.attach({"": runner.model}, are_weights_loaded=are_weights_loaded)
        state_mesh(session.tap, mesh_of_sglang)
        given = getattr(runner, "server_args", None)
        options.note(session.tap, options.OF_SGLANG, given)
        options.note_tokenizer(session.tap, *(getattr(given, it, None) for it in ("tokenizer_path", "chat_template")))
        _ledgers[:] = [Keeper(session, functools.partial(SglangLedger, runner))]
        updates.watch_engines_model(runner.model)
        if not session.config.only_watches and getattr(given, "enable_torch_compile", False):
            session.expect_compilation()
        if threading.current_thread() is threading.main_thread():
            signal.signal(PLEASE_CLOSE, lambda *_: _is_asked_to_close.set())
    return result


def _end_step(session: Session) -> None:
    """A step stays open after its pass, for the sampler."""
    if session.steps.is_started:
        session.stop()
        session.next_step()
    if _is_asked_to_close.is_set() and session.tap:
        session.close()


def _serves_requests(batch: Any) -> bool:
    """The batches that size the cache have no requests."""
    return not batch.forward_mode.is_idle() and not all(name.startswith(_HEALTH_CHECK) for name in batch.rids or ())


def _batch_among(arguments: list[Any]) -> Any:
    return next(argument for argument in arguments if hasattr(argument, "forward_mode"))


def _forward(session: Session, _: Any, forward: Callable[[], Any], arguments: list[Any]) -> Any:
    rows: list[Rows] = []
    with session.shielded():
        batch = _batch_among(arguments)
        _end_step(session)
        if _serves_requests(batch) and not _is_asked_to_close.is_set():
            rows = _rows(batch)
            session.start({}, list(batch.rids), sum(run.rows for run in rows) or None)
            if session.recording and session.tap:
                new = {it.rid: getattr(it, "lora_id", None) for it in _scheduled.values() if it not in _listed}
                session.rows([_with_tokens(run, session.config.only_watches) for run in rows])
                _adapters.note(session.tap, session.steps.number, new)
    try:
        result = forward()
        with session.shielded():
            _note_pages(session, rows)
        return result
    finally:
        with session.shielded():
            session.steps.ship()


def _note_pages(session: Session, rows: list[Rows]) -> None:
    step = session.steps.number
    for keeper in _ledgers:
        if session.recording:
            keeper.use(lambda ledger: ledger.after_pass(step, rows, _scheduled))
            keeper.last_step = step
        elif keeper.last_step is not None and session.steps.is_started:
            keeper.use(SglangLedger.forget)
            keeper.last_step = None


def _sample(session: Session, runner: Any, sample: Callable[[], Any], arguments: list[Any]) -> Any:
    sure = None
    # The sampler writes to the logits. Every rank samples the same tokens.
    with session.shielded():
        if session.config.watch and session.recording and not getattr(runner, "tp_rank", 0):
            logits = getattr(arguments[0], "next_token_logits", None)
            sure = None if logits is None else notes.confidences(logits)
    ids = sample()
    with session.shielded():
        if session.recording and isinstance(ids, torch.Tensor):
            batch = _batch_among(arguments)
            # After a chunk of a prompt, a token is drawn and thrown away.
            if batch.forward_mode.is_decode():
                session.save(ids, "sampled_token_ids")
            if sure is not None and session.tap and (taking := list(map(_position_taken, _rows(batch)))):
                notes.note_choices(session.tap, session.steps.number, taking, ids, sure)
        session.steps.ship()
    return ids


def _position_taken(run: Rows) -> tuple[str, int]:
    request, end = _scheduled.get(run.request), (run.first_position or 0) + run.rows
    is_chunk = request is not None and end < len(request.origin_input_ids) + len(request.output_ids)
    return run.request or "", notes.UNKNOWN if is_chunk or run.first_position is None else end


def _rows(batch: Any) -> list[Rows]:
    """The tokens are on the device, and are read later from the model's input. A batch of drafts is not listed."""
    if batch.forward_mode.is_decode():
        lengths = getattr(batch, "seq_lens_cpu", None)
        firsts = [None] * len(batch.rids) if lengths is None else (lengths - 1).tolist()
        return [Rows(name, 1, first) for name, first in zip(batch.rids, firsts)]
    counts, firsts = batch.extend_seq_lens_cpu or (), batch.extend_prefix_lens_cpu or ()
    return [Rows(*run) for run in zip(batch.rids, counts, firsts)]


def _with_tokens(run: Rows, lists_prompt: bool) -> Rows:
    """The model is never handed a cached prefix, so it is listed with a request's first rows.

    `lists_prompt` is for a recording that lacks the model's inputs.
    """
    request = _scheduled.get(run.request)
    if request is None or (first := run.first_position) is None:
        return run
    if lists_prompt and first + run.rows <= len(request.origin_input_ids):
        run = run._replace(tokens=list(request.origin_input_ids[first : first + run.rows]))
    if request in _listed:
        return run
    _listed.add(request)
    tokens = [*request.origin_input_ids, *request.output_ids]
    return run._replace(earlier_tokens=tokens[:first]) if first <= len(tokens) else run
