"""vLLM's sampler, in either runner: what it is given, what it is told to do and what it chooses."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._messages import say
from .._recording import patches
from .._recording.session import Session
from .._watch.notes import indexes_on
from .vllm_requests import Request

_NONE = -1


def _after(owner: Any, name: str, then: Callable[[Any], None]) -> None:
    """Calls `then` with each result of a method, if this version has that."""

    def wrapper_of(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            then(result)
            return result

        return wrapper

    patches.wrap_if_present(owner, name, wrapper_of)


def _settings(requests: Sequence[Request]) -> dict[str, list[float]]:
    """Empty unless each request is one that samples."""
    if not requests or any(request.settings is None for request in requests):
        return {}
    return {name: [float(getattr(it.settings, name)) for it in requests] for name in ("temperature", "top_k", "top_p")}


class SamplerRecorder:
    def __init__(self, runner: Any, model: Any, session: Session) -> None:
        self._session = session
        self._golden_tokens: list[int] = []
        self._has_told_of_drafts = False
        self._requests: list[Request] = []
        self._draft_logits: torch.Tensor | None = None
        sampler = getattr(runner, "sampler", None)
        if isinstance(sampler, torch.nn.Module):
            patches.wrap_if_present(sampler, "sample", self._saving_greedy_logits)
            _after(sampler, "apply_temperature", self._save_processed_logits)
            _after(runner, "_sample", self._follow)
            if (verifier := getattr(runner, "rejection_sampler", None)) is not None:
                _after(verifier, "apply_logits_processors", self._keep_draft_logits)
                _after(runner, "_sample", self._save_verified_drafts)
        elif sampler is not None:
            _after(
                model, "compute_logits", lambda logits: session.save(logits, "logits") if session.recording else None
            )
            _after(sampler, "apply_sampling_params", self._save_processed_logits)
            self._record_as_a_module(type(sampler))

    def begin_step(self, requests: Mapping[str, Request]) -> None:
        """In the order of the rows."""
        self._requests = list(requests.values())
        self._golden_tokens = [it.golden_tokens.get(it.computed + it.scheduled, _NONE) for it in self._requests]
        if any(request.drafts for request in self._requests):
            if self._session.steps.golden and not self._has_told_of_drafts:
                say("a run with drafts cannot follow another; turn speculative decoding off")
            self._golden_tokens, self._has_told_of_drafts = [], True
        elif self._session.recording and (settings := _settings(self._requests)):
            self._session.save(settings, "probe.sampling")

    def _keep_draft_logits(self, logits: torch.Tensor) -> None:
        """The engine divides them by the temperature, and cuts them, in place."""
        config = self._session.config
        if self._session.recording and config.task == "tensor" and not config.modules:
            with self._session.shielded(), torch._C.DisableTorchFunction():
                self._draft_logits = logits.clone()

    def _save_verified_drafts(self, output: Any) -> None:
        """For each draft: the logits that decide on it, its row of the step, and the token that was taken there."""
        logits, self._draft_logits = self._draft_logits, None
        if logits is None:
            return
        with self._session.shielded(), torch._C.DisableTorchFunction():
            ends = itertools.accumulate(request.scheduled for request in self._requests)
            drafts = [
                (index, place, end - request.drafts - 1 + place)
                for index, (request, end) in enumerate(zip(self._requests, ends))
                for place in range(request.drafts)
            ]
            settings = _settings([self._requests[index] for index, _, _ in drafts])
            if len(drafts) != len(logits) or not settings:
                return
            taken = output.sampled_token_ids
            verified = taken.flatten()[
                indexes_on(taken.device, [at * taken.shape[1] + place for at, place, _ in drafts])
            ]
            divisors = torch.tensor([it or 1.0 for it in settings["temperature"]], device="cpu")[:, None]
            self._session.save(logits / divisors.to(logits.device, non_blocking=True), "probe.processed_logits")
            fields = {"verified": verified, "draft_rows": [row for _, _, row in drafts]}
            self._session.save({**settings, **fields}, "probe.sampling")

    def _save_processed_logits(self, logits: torch.Tensor) -> None:
        config = self._session.config
        if self._session.recording and config.task == "tensor" and not config.modules:
            self._session.save(logits, "probe.processed_logits")

    def _saving_greedy_logits(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        """With only greedy requests, no temperature is applied."""

        def watched(logits: torch.Tensor, sampling_metadata: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(sampling_metadata, "all_greedy", False):
                self._save_processed_logits(logits)
            return sample(logits, sampling_metadata, *args, **kwargs)

        return watched

    def _follow(self, output: Any) -> None:
        tokens, self._golden_tokens = self._golden_tokens, []
        if all(token == _NONE for token in tokens):
            return
        with self._session.shielded(), torch._C.DisableTorchFunction():
            chosen = output.sampled_token_ids[: len(tokens)]
            if self._session.recording:
                self._session.save(chosen, "probe.own_token_ids")
            golden = torch.tensor(tokens, device="cpu")[:, None].to(chosen)
            chosen.copy_(torch.where(golden == _NONE, chosen, golden))

    def _record_as_a_module(self, kind: type[Any]) -> None:
        """The V2 runner's sampler is not an nn.Module, so its `__call__` is wrapped."""
        sample, session = kind.__call__, self._session

        @functools.wraps(sample)
        def __call__(sampler: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
            tap = session.tap if session.recording else None
            with session.shielded():
                if tap:
                    tap.enter(("module", "sampler", kind.__name__, ""), {"kwargs": {"logits": logits}})
            try:
                result = sample(sampler, logits, *args, **kwargs)
            except BaseException as error:
                with session.shielded():
                    if tap:
                        tap.leave({}, error)
                raise
            with session.shielded():
                if tap:
                    tap.leave({"output": {"sampled_token_ids": getattr(result, "sampled_token_ids", None)}}, None)
            self._follow(result)
            return result

        patches.replace(kind, "__call__", __call__)
