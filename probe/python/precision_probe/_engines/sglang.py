"""SGLang: one step for each forward batch that has tokens, on every rank."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._recording.adapter import Adapter
from .._recording.session import Rows, Session
from . import new_session

_session_of_process = functools.cache(new_session)


def hook(model_runner: ModuleType) -> None:
    # It is handed to four modules in each layer, and holds some sixty tensors of bookkeeping.
    Adapter.never_opened.add(model_runner.ForwardBatch)
    runner = model_runner.ModelRunner
    for name, wrapper in (("load_model", _load_model), ("forward", _forward), ("sample", _sample)):
        setattr(runner, name, _unless_drafting(getattr(runner, name), wrapper))


def _unless_drafting(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(runner: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(runner, "is_draft_worker", False) or not (session := _session_of_process()):
            return method(runner, *args, **kwargs)
        return wrapper(session, runner, functools.partial(method, runner, *args, **kwargs), [*args, *kwargs.values()])

    return wrapped


def _load_model(session: Session, runner: Any, load: Callable[[], Any], _: list[Any]) -> Any:
    result = load()
    with session.shielded():
        session.attach({"": runner.model})
    return result


def _batch_among(arguments: list[Any]) -> Any:
    return next(argument for argument in arguments if hasattr(argument, "forward_mode"))


def _forward(session: Session, _: Any, forward: Callable[[], Any], arguments: list[Any]) -> Any:
    with session.shielded():
        batch = _batch_among(arguments)
        # A step stays open after its pass, for the sampler.
        if session.is_started:
            session.stop()
            session.next_step()
        if not batch.forward_mode.is_idle():
            rows = _rows(batch)
            session.start({}, list(batch.rids or ()), sum(run.rows for run in rows) or None)
            session.rows(rows)
    try:
        return forward()
    finally:
        with session.shielded():
            session.ship()


def _sample(session: Session, _: Any, sample: Callable[[], Any], arguments: list[Any]) -> Any:
    ids = sample()
    with session.shielded():
        # After a chunk of a prompt, a token is drawn and thrown away.
        if session.recording and _batch_among(arguments).forward_mode.is_decode() and isinstance(ids, torch.Tensor):
            session.save(ids, "sampled_token_ids")
        session.ship()
    return ids


def _rows(batch: Any) -> list[Rows]:
    """The tokens are on the device, and are read later from the model's input. A batch of drafts is not listed."""
    if batch.forward_mode.is_decode():
        lengths = getattr(batch, "seq_lens_cpu", None)
        firsts = [None] * len(batch.rids) if lengths is None else (lengths - 1).tolist()
        return [Rows(name, 1, first) for name, first in zip(batch.rids, firsts)]
    counts, firsts = batch.extend_seq_lens_cpu or (), batch.extend_prefix_lens_cpu or ()
    return [Rows(*run) for run in zip(batch.rids, counts, firsts)]
