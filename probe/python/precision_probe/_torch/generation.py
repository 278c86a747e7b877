"""Watches the sampler of Transformers' `generate`: its settings, its logits and its choices."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._native import Tap
from .._recording import patches
from .._recording.config import Config, ConfigError
from .._recording.steps import Steps
from .._watch import notes
from .._watch.prompts import PromptReader

_CUTS = ("TopK", "TopP", "TopH", "MinP", "Typical", "Epsilon", "Eta", "LogitNormalization")
"""How the classes begin that come after the processed logits. A near-tie may fall on either side of their cuts."""
_NONE = -1

recorders: list[SamplerRecorder] = []
_is_expected = False


class SamplerRecorder:
    def __init__(self, tap: Tap, config: Config, steps: Steps, records: Callable[[nn.Module], bool]) -> None:
        """`records` says whether a model is the one that is being recorded."""
        self.tap = tap
        self.steps = steps
        self.records = records
        self.watches = config.watch
        self.keeps_logits = config.task == "tensor" and not (config.modules or config.list or config.scope)


class _Generation:
    """One call of `generate`."""

    def __init__(self, model: nn.Module, prompts: Tensor, mask: Tensor | None, settings: Any) -> None:
        self._model = model
        self._prompts = prompts
        self._mask = mask if mask is not None and mask.shape == prompts.shape else None
        self._settings = {"temperature": 0.0}
        if settings.do_sample:
            self._settings = {
                "temperature": settings.temperature or 1.0,
                "top_k": settings.top_k,
                "top_p": settings.top_p,
            }
        self._logits: Tensor | None = None
        self._is_finished: Tensor | None = None
        self._reader = PromptReader(model)
        self._first_step: dict[SamplerRecorder, int] = {}
        self._confidences: Tensor | None = None

    def close(self) -> None:
        self._reader.close()

    def see_own_logits(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """It is the first of the logits processors."""
        for recorder in (recorder for recorder in self._recorders if recorder.tap.recording):
            with recorder.steps.shielded(), torch._C.DisableTorchFunction():
                step = self._first_step.setdefault(recorder, recorder.steps.number)
                if fields := self._reader.fields(step, self._prompts, self._mask, scores):
                    recorder.tap.note(step, "prompts", fields)
                if recorder.watches:
                    self._confidences = notes.confidences(scores)
        return scores

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """It stands among the logits processors."""
        self._logits = scores
        return scores

    @functools.cached_property
    def _recorders(self) -> list[SamplerRecorder]:
        """Under `probe run` a model is first seen in the pass before its first token."""
        return [recorder for recorder in recorders if recorder.records(self._model)]

    @functools.cached_property
    def _golden_tokens(self) -> Tensor | None:
        golden = next((recorder.steps.golden for recorder in self._recorders if recorder.steps.golden), None)
        if golden is None:
            return None
        prompts = self._prompts.cpu()
        masks = torch.ones_like(prompts) if self._mask is None else self._mask.cpu()
        texts = [golden.continuation(prompt[mask != 0].tolist()) for prompt, mask in zip(prompts, masks)]
        longest = max(map(len, texts))
        return torch.tensor([text + [_NONE] * (longest - len(text)) for text in texts]).to(self._prompts)

    def take_tokens(self, input_ids: Tensor) -> None:
        """The last column holds what the sampler has just chosen."""
        tokens = {"taken": input_ids[:, -1:]}
        column = input_ids.shape[1] - 1 - self._prompts.shape[1]
        if self._golden_tokens is not None and column < self._golden_tokens.shape[1]:
            golden = self._golden_tokens[:, column : column + 1]
            tokens["chosen"] = tokens["taken"].clone()
            input_ids[:, -1:] = torch.where(golden == _NONE, tokens["chosen"], golden)
        for recorder in self._recorders:
            if recorder.tap.recording:
                with recorder.steps.shielded():
                    self._save(recorder, tokens, input_ids.shape[1] - 1)

    def _save(self, recorder: SamplerRecorder, tokens: dict[str, Tensor], column: int) -> None:
        # A text that has ended is given padding, which is no choice of the sampler's.
        if self._is_finished is not None:
            tokens = {name: ids.masked_fill(self._is_finished[:, None], _NONE) for name, ids in tokens.items()}
        if recorder.watches and self._confidences is not None:
            requests = [(name, column) for name in notes.row_names(self._first_step[recorder], len(self._prompts))]
            notes.note_choices(recorder.tap, recorder.steps.number, requests, tokens["taken"], self._confidences)
        logits = {"probe.processed_logits": self._logits} if recorder.keeps_logits else {}
        recorder.steps.save_all({**logits, "probe.sampling": {**self._settings, **tokens}})

    def note_finished(self, is_finished: Tensor) -> None:
        if self._recorders and len(self._prompts) > 1:
            self._is_finished = is_finished if self._is_finished is None else self._is_finished | is_finished


def _watched_criteria(criteria: Any, generation: _Generation) -> Any:
    """They are the first to see a new token."""

    class Watched(type(criteria)):  # type: ignore[misc]
        def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                generation.take_tokens(input_ids)
            is_finished = criteria(input_ids, *args, **kwargs)
            with torch._C.DisableTorchFunction():
                generation.note_finished(is_finished)
            return is_finished

    return Watched(criteria)


def watch() -> None:
    """It stays, and does nothing while there is no recorder."""
    if mixin := getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None):
        _watch(mixin)


def hook(_module: object) -> None:
    """For `probe run`, where the first recorder is made when `generate` is under way already."""
    global _is_expected
    _is_expected = True
    watch()


@functools.cache
def _watch(mixin: Any) -> None:
    patches.wrap(mixin, "_sample", _watching_the_sampler)
    for name in ("_beam_search", "_assisted_decoding"):
        patches.wrap_if_present(mixin, name, _refusing_to_follow)


def _watching_the_sampler(sample: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sample)
    def _sample(model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        settings = kwargs.get("generation_config")
        if (recorders or _is_expected) and settings and not args and not getattr(settings, "is_assistant", False):
            generation = _Generation(model, input_ids, kwargs.get("attention_mask"), settings)
            processors = kwargs["logits_processor"]
            end = len(processors)
            while end and type(processors[end - 1]).__name__.startswith(_CUTS):
                end -= 1
            kwargs["logits_processor"] = type(processors)(
                [generation.see_own_logits, *processors[:end], generation, *processors[end:]]
            )
            kwargs["stopping_criteria"] = _watched_criteria(kwargs["stopping_criteria"], generation)
            with contextlib.closing(generation):
                return sample(model, input_ids, *args, **kwargs)
        return sample(model, input_ids, *args, **kwargs)

    return _sample


def _refusing_to_follow(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(recorder.steps.golden and recorder.records(model) for recorder in recorders):
            raise ConfigError("a run with beams or drafts cannot follow another; decode greedily, or sample")
        return method(model, *args, **kwargs)

    return generate
