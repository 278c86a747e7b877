"""Replays a dump through a Transformers model in float32, with one weight in memory at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import tqdm

from .. import _native
from .._native import CHOSEN_REQUESTS, Feed, OpenDump
from .._recording.config import Config, ConfigError, selects
from .._recording.hooks import Models
from .._recording.session import Session
from . import adapters, checkpoint, diffusion, inputs, layers
from .causes import Causes
from .harm import Harm
from .inputs import Pass
from .job import Job

_LAYERS_TO_LEARN_FROM = 4
"""Which of the target's tensors stands for which of the reference's is learnt from the first layers."""


def replay(target: OpenDump, config: Config, job: Job, name: str) -> Path:
    adapters.check(target, job)
    if described := diffusion.description(name):
        return _replay_diffusion(diffusion.load(name, described, target, job.device), target, config, job, name)
    model = checkpoint.load(name, target, job.device)
    checkpoint.check(model, name, target, job.dump)
    if job.adapter:
        adapters.add(model, job.adapter, job.device)
    chosen = _chosen_layers(model, job, name)
    config = dataclasses.replace(config, modules=tuple(chosen))
    causes, harm = Causes(model), Harm(model, job.scratch)
    weighs_harm = job.harm or (bool(target.quantised()) and not chosen)
    feed = None
    if inputs.are_more_than_tokens(model, target, str(job.dump)):
        passes, weighs_harm = _recorded_calls({"": model}, target, job), False
    else:
        passes = _requests(model, target, job, name)
        feed = _line_up(model, passes, target, dataclasses.replace(config, modules=()), job, chosen)
    observers = [causes.see, harm.see] if weighs_harm else [causes.see]
    session = Session(config, target=feed or target, observers=observers)
    with causes.watching_attention(), layers.only(model, chosen) if chosen else contextlib.nullcontext():
        folder = _run({"": model}, passes, session, job, "replaying", harm.weigh)
    if job.harm and not harm.ranking():
        raise ConfigError(f"{job.dump}: --harm needs a model that takes tokens alone and gives logits, and some error")
    findings = {"causes": list(causes.found.values()), "harm": harm.ranking()}
    _native.keep_beside_replay(folder, feed.mapping if feed else None, json.dumps(findings))
    return folder


def _replay_diffusion(models: Models, target: OpenDump, config: Config, job: Job, name: str) -> Path:
    if job.layers or job.harm or job.adapter:
        raise ConfigError(f"{name}: --layers, --harm and --adapter are for language models")
    checkpoint.check(models[""], name, target, job.dump)
    return _run(models, _recorded_calls(models, target, job), Session(config, target=target), job, "replaying")


def _chosen_layers(model: Any, job: Job, name: str) -> list[str]:
    """Empty for all."""
    paths = list(layers.of(model))
    chosen = [path for path in paths if job.layers and selects(job.layers, layers.number(path))]
    if job.layers and not chosen:
        last = max(map(layers.number, paths), default=0)
        raise ConfigError(f"{name}: it has none of these layers; its own are 0 to {last}")
    return chosen


def _requests(model: Any, target: OpenDump, job: Job, name: str) -> dict[int, Pass]:
    sequences, rows = _native.sequences(target, job.steps, job.requests), model.get_input_embeddings().num_embeddings
    if outside := [token for tokens in sequences for token in tokens if not 0 <= token < rows]:
        raise ConfigError(f"{job.dump}: it is of another model: {name} has {rows} tokens, and no token {outside[0]}")
    return {step: inputs.of_tokens(model, tokens) for step, tokens in enumerate(sequences)}


def _recorded_calls(models: Models, target: OpenDump, job: Job) -> dict[int, Pass]:
    """The steps before those that are wanted run too, since they fill the cache."""
    if job.requests:
        raise ConfigError(f"{job.dump}: its model takes more than tokens, so it is replayed by steps; use --step")
    calls = inputs.RecordedCalls(models, target, str(job.dump))
    last = max((step for step in calls.steps if selects(job.steps, step)), default=0)
    return {step: functools.partial(calls.run, step) for step in calls.steps if step <= last}


def _line_up(
    model: Any, passes: Mapping[int, Pass], target: OpenDump, config: Config, job: Job, chosen: list[str]
) -> Feed:
    """A plain run shows which of the target's tensors stands for which of the reference's."""
    first = [path for path in layers.of(model) if layers.number(path) < _LAYERS_TO_LEARN_FROM]
    session = Session(dataclasses.replace(config, dump_path=job.scratch / "plain", replay=None))
    with layers.only(model, first + chosen) if chosen else contextlib.nullcontext():
        plain = _run({"": model}, passes, session, job, "lining up")
    return Feed(target, OpenDump(plain), job.steps)


def _run(
    models: Models,
    passes: Mapping[int, Pass],
    session: Session,
    job: Job,
    doing: str,
    after_pass: Callable[[Pass], None] | None = None,
) -> Path:
    try:
        with torch.no_grad(), _progress(models, doing, len(passes)) as count:
            for session.steps.number, run in passes.items():
                session.start(models)
                if job.requests and session.tap:
                    session.tap.setting(CHOSEN_REQUESTS, ", ".join(job.requests))
                with count(), contextlib.suppress(layers.Done):
                    run()
                session.stop()
                if after_pass:
                    after_pass(run)
    finally:
        session.close()
    return session.root


@contextlib.contextmanager
def _progress(models: Models, doing: str, passes: int) -> Iterator[Callable[[], Any]]:
    """A bar that counts the layers of each pass that is run inside what this gives."""
    modules = [layer for model in models.values() for layer in layers.of(model).values()]
    is_hidden = not sys.stderr.isatty()
    with tqdm.tqdm(desc=doing, total=passes * len(modules), unit=" layers", disable=is_hidden, leave=False) as bar:

        def count(*_: Any) -> None:
            bar.update()

        @contextlib.contextmanager
        def counting() -> Iterator[None]:
            with contextlib.ExitStack() as hooks:
                for module in modules:
                    hooks.enter_context(module.register_forward_hook(count))
                yield

        yield counting
