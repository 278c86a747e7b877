"""Notes how well a model of Transformers predicts its own prompt. A ruined model does worse than chance."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from . import notes

_TOKENS = 32
_MOST_LOGITS = 16 << 20
"""In a large batch each request has fewer tokens judged, so that the logits take little memory."""
_SAME_LOGITS = 0.05
"""A model may scale or cap its logits after the head. Ours must then be within this share of its own."""


class PromptReader:
    """`generate` computes the logits of a prompt's last token only, so the others are made from the hidden states."""

    def __init__(self, model: Any) -> None:
        self._head: Any = None
        self._hidden: Tensor | None = None
        self._hook: Any = None
        # Models with code of their own need not have these.
        with contextlib.suppress(Exception):
            head, body = model.get_output_embeddings(), model.base_model
            is_plain = type(head) is nn.Linear and type(head.weight) is nn.Parameter and head.weight.is_floating_point()
            # A hook would make the compiler start again.
            is_compiled = "forward" in vars(model) or model._compiled_call_impl or body._compiled_call_impl
            if is_plain and body is not model and not is_compiled and not model.config.is_encoder_decoder:
                self._head, self._hook = head, body.register_forward_hook(self._keep_hidden_states)

    def _keep_hidden_states(self, _body: nn.Module, _args: Any, result: Any) -> None:
        self.close()
        self._hidden = getattr(result, "last_hidden_state", None)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def fields(self, step: int, prompts: Tensor, mask: Tensor | None, logits: Tensor) -> dict[str, Any] | None:
        """`logits` are the model's own for the last token. None after the first token, and if there is no memory."""
        hidden, self._hidden = self._hidden, None
        with contextlib.suppress(RuntimeError):
            return self._fields(step, prompts, mask, logits, hidden)
        return None

    def _fields(
        self, step: int, prompts: Tensor, mask: Tensor | None, logits: Tensor, hidden: Tensor | None
    ) -> dict[str, Any] | None:
        weight = getattr(self._head, "weight", None)
        if hidden is None or weight is None or hidden.shape[:2] != prompts.shape or logits.shape[-1] != len(weight):
            return None
        count = min(_TOKENS, prompts.shape[1] - 1, _MOST_LOGITS // logits.numel() - 1)
        if count < 1 or hidden.shape[-1] != weight.shape[1] or {hidden.device, prompts.device} != {weight.device}:
            return None
        ours = nn.functional.linear(hidden[:, -count - 1 :].to(weight.dtype), weight, self._head.bias).float()
        is_same = (ours[:, -1] - logits).norm(dim=-1) <= _SAME_LOGITS * logits.norm(dim=-1)
        following = prompts[:, -count:, None].clamp(0, len(weight) - 1)
        surprises = -ours[:, :-1].log_softmax(-1).gather(-1, following)[..., 0]
        is_known = is_same[:, None] if mask is None else is_same[:, None] & (mask[:, -count - 1 : -1] != 0)
        return {
            "requests": notes.names(notes.row_names(step, len(prompts))),
            "tokens": prompts if mask is None else prompts.masked_fill(mask == 0, notes.UNKNOWN),
            "surprises": surprises.masked_fill(~is_known, torch.nan),
            "vocabulary": len(weight),
        }
