"""For `--watch` in vLLM: notes each step's tokens, and how sure the model was."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._recording import patches
from .._recording.session import Session
from .._watch import notes
from .vllm_requests import Request


class ChoiceRecorder:
    def __init__(self, runner: Any, session: Session) -> None:
        self._session = session
        self._requests: Mapping[str, Request] = {}
        sampler = getattr(runner, "sampler", None)
        if isinstance(sampler, torch.nn.Module):
            patches.wrap_if_present(runner, "_sample", functools.partial(self._noting, logits_at=0))
        elif sampler is not None:
            # The V2 sampler is not an nn.Module, so wrap its `__call__`.
            patches.wrap(type(sampler), "__call__", functools.partial(self._noting, logits_at=1))

    def begin_step(self, requests: Mapping[str, Request]) -> None:
        """In the order of the rows."""
        self._requests = requests

    def _noting(self, sample: Callable[..., Any], logits_at: int) -> Callable[..., Any]:
        @functools.wraps(sample)
        def sample_and_note(*args: Any, **kwargs: Any) -> Any:
            (requests, self._requests), session, sure = (self._requests, {}), self._session, None
            # The sampler writes to the logits.
            with session.shielded():
                if requests and session.recording and len(args) > logits_at:
                    sure = _confidences(args[logits_at], [request.drafts for request in requests.values()])
            output = sample(*args, **kwargs)
            with session.shielded():
                if sure is not None and session.tap:
                    taking = [
                        (name, it.final_end() if it.takes_a_token() else notes.UNKNOWN) for name, it in requests.items()
                    ]
                    drafts = [request.drafts for request in requests.values()]
                    notes.note_choices(
                        session.tap, session.steps.number, taking, output.sampled_token_ids, sure, drafts
                    )
            return output

        return sample_and_note


def _confidences(logits: Any, drafts: list[int]) -> torch.Tensor | None:
    """For each request's first token. A request has a row of logits for each draft, and one more."""
    if not isinstance(logits, torch.Tensor) or len(logits) < len(drafts) + sum(drafts):
        return None
    if any(drafts):
        firsts = itertools.accumulate((count + 1 for count in drafts[:-1]), initial=0)
        logits = logits.index_select(0, notes.indexes_on(logits.device, list(firsts)))
    return notes.confidences(logits)
