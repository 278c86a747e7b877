"""The fields that several kinds of note share. `docs/format.md` lists the notes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._native import Tap

UNKNOWN = -1


def names(texts: Iterable[str]) -> np.ndarray[Any, Any]:
    """As one array of bytes, since a note may have only so many fields."""
    joined = "\0".join(text.replace("\0", "") for text in texts)
    return np.frombuffer(joined.encode(errors="replace"), np.uint8)


def row_names(step: int, rows: int) -> list[str]:
    """For requests that no engine names. Readers give them the names that they have elsewhere."""
    return [f"{step}.{row}" for row in range(rows)]


def indexes_on(device: torch.device, indexes: Sequence[int]) -> Tensor:
    """A copy from memory that is not pinned would wait for the device."""
    on_host = torch.tensor(indexes, dtype=torch.int64, device="cpu")
    if device.type != "cpu":
        on_host = torch.empty(len(indexes), dtype=torch.int64, device="cpu", pin_memory=True).copy_(on_host)
    return on_host.to(device, non_blocking=True)


def confidences(logits: Tensor) -> Tensor:
    """The probability of each row's best token."""
    return logits.softmax(-1, dtype=torch.float32).amax(-1)


def note_choices(
    tap: Tap, step: int, requests: Sequence[tuple[str, int]], tokens: Tensor, sure: Tensor, drafts: Sequence[int] = ()
) -> None:
    """Each request comes with the position of the token that it takes, or with `UNKNOWN` if it takes none."""
    fields = {
        "requests": names(name for name, _ in requests),
        "positions": [position for _, position in requests],
        "tokens": tokens[: len(requests)],
        "confidences": sure[: len(requests)],
        "drafts": list(drafts) or None,
    }
    tap.note(step, "choices", fields)
