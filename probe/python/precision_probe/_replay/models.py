"""Replays a dump's requests through a Transformers model, in float32 on the CPU.

Each request is one pass with no cache, however the target batched it. A plain run comes first, to learn which of the
target's tensors stands for which of the reference's.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import _native
from .._native import Feed, OpenDump, StoredTensor
from .._reading.dump import Tensor as RecordedTensor
from .._recording.config import Config, ConfigError, Ranges
from .._recording.session import Session


def replay(target: OpenDump, config: Config, steps: Ranges, name: str, scratch: Path) -> Path:
    _refuse_other_inputs(target, config)
    sequences, model = _native.sequences(target, steps), _load(name, target)
    rows = model.get_input_embeddings().num_embeddings
    if outside := [token for tokens in sequences for token in tokens if not 0 <= token < rows]:
        raise ConfigError(
            f"{config.replay}: it is of another model: {name} has {rows} tokens, and no token {outside[0]}"
        )
    plain = _run(model, sequences, Session(dataclasses.replace(config, dump_path=scratch / "plain", replay=None)))
    feed = Feed(target, OpenDump(plain), steps)
    folder = _run(model, sequences, Session(config, target=feed))
    if feed.mapping:
        _native.keep_mapping(folder, feed.mapping)
    return folder


def _refuse_other_inputs(target: OpenDump, config: Config) -> None:
    rank, steps = target.steps()[0]
    for _, _, inputs, _ in target.calls(steps[0], rank)[:1] if steps else ():
        for slot, value in inputs:
            is_extra = slot in ("kwargs.token_type_ids", "kwargs.pixel_values", "kwargs.inputs_embeds")
            if (
                is_extra
                and isinstance(value, StoredTensor)
                and value.has_elements
                and RecordedTensor(value).numpy().any()
            ):
                raise ConfigError(
                    f"{config.replay}: its model was also given {slot}; replay it from your own program, with replay="
                )


def _load(name: str, target: OpenDump) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        # The class that the target ran, if it is of this family; or else the checkpoint's own.
        kinds = (
            getattr(transformers, kind or "", None) for kind in (target.setting("model"), *(config.architectures or ()))
        )
        kind: Any = next(
            (kind for kind in kinds if getattr(kind, "config_class", None) is type(config)), transformers.AutoModel
        )
        return kind.from_pretrained(name, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name}: Transformers cannot load it: {str(error).splitlines()[0]}") from None


def _run(model: Any, sequences: list[list[int]], session: Session) -> Path:
    try:
        with torch.no_grad():
            for tokens in sequences:
                session.start({"": model})
                model(input_ids=torch.tensor([tokens]))
                session.stop()
                session.next_step()
    finally:
        session.close()
    return session.root
