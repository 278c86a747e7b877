"""Estimates the KL that each module's own error causes in the model's output. `docs/replay.md` has the method."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.deferred import Deferred
from .._torch.replaced import Replaced

DRAWS = 8
"""Of a token for each position. Each takes one backward pass."""
ENOUGH_TOKENS = 512
"""No further request is looked at after these many."""


class _Error(NamedTuple):
    maker: str
    difference: Tensor


class Harm:
    def __init__(self, model: nn.Module, scratch: Path) -> None:
        self._model = model
        self._files = (scratch / f"kept-{number}" for number in itertools.count())
        self._errors: dict[tuple[str, int, bool], _Error] = {}
        """By the module, the number of its call, and whether the value is its result or its first input."""
        self._kl: defaultdict[str, float] = defaultdict(float)
        self._squares: dict[str, Tensor] = {}
        self._tokens = 0

    def see(self, value: Replaced) -> None:
        is_wanted = self._tokens < ENOUGH_TOKENS and value.slot in ("input.0", "output", "output.0")
        if is_wanted and value.ours.is_floating_point() and value.ours.ndim > 1 and not value.ours.equal(value.theirs):
            difference = (value.theirs - value.ours).nan_to_num(0, 0, 0)
            key = (value.path, value.call, value.slot != "input.0")
            self._errors[key] = _Error(value.maker, self._on_disk(difference))
            errors = difference.norm(dim=-1) / value.ours.norm(dim=-1).clamp_min(1e-30)
            squares = torch.stack([errors.square().sum(), errors.count_nonzero()]).cpu()
            self._squares[value.maker] = self._squares.get(value.maker, 0) + squares

    def weigh(self, run: Callable[[], Any]) -> None:
        """Runs the pass again whose errors were seen, this time on the reference's own values."""
        if not self._errors:
            return
        saving = torch.autograd.graph.saved_tensors_hooks(self._pack, lambda packed: packed[0].to(packed[1]))
        with torch.enable_grad(), saving, self._watching() as start:
            logits = getattr(run(), "logits", None)
        if logits is not None and logits.ndim == 3 and logits.requires_grad:
            logprobs = logits[0].log_softmax(-1)
            generator = torch.Generator().manual_seed(0)
            drawn = logprobs.detach().exp().cpu().multinomial(DRAWS, True, generator=generator).to(logits.device)
            with torch.enable_grad():
                sums = logits[0].log_softmax(-1).gather(-1, drawn).sum(0).unbind()
            for total in sums:
                torch.autograd.grad(total, start, retain_graph=True)
            self._tokens += len(logprobs)
        self._errors.clear()

    def ranking(self) -> list[dict[str, Any]]:
        def entry(module: str, kl: float) -> dict[str, Any]:
            squares, rows = self._squares[module].tolist()
            return {"module": module, "kl": kl / self._tokens, "error": min((squares / max(rows, 1)) ** 0.5, 1e30)}

        ranked = sorted(self._kl.items(), key=lambda item: -item[1])
        return [entry(module, kl) for module, kl in ranked if 0 < kl < float("inf")]

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Tensor]:
        """Every value that has an error is made to depend on the zero that this gives."""
        start = torch.zeros((), device=self._model.device, requires_grad=True)  # type: ignore[call-overload]
        calls: Counter[tuple[str, bool]] = Counter()

        def watched(path: str, is_result: bool, values: Any) -> Any:
            error = self._errors.get((path, calls[path, is_result], is_result))
            calls[path, is_result] += 1
            first = values[0] if isinstance(values, tuple) and values else values
            if error is None or not isinstance(first, Tensor) or first.shape != error.difference.shape:
                return values
            first = first + start
            first.register_hook(lambda gradient: self._add(error, gradient))
            return (first, *values[1:]) if isinstance(values, tuple) else first

        with contextlib.ExitStack() as hooks:
            for path, module in self._model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args, at=path: watched(at, False, args)))
                hooks.enter_context(module.register_forward_hook(lambda _, __, out, at=path: watched(at, True, out)))
            yield start

    def _add(self, error: _Error, gradient: Tensor) -> None:
        moves = (gradient * error.difference.to(gradient.device)).sum(-1)
        self._kl[error.maker] += float(moves.double().square().sum()) / (2 * DRAWS)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, torch.device]:
        return tensor if isinstance(tensor, Deferred) else self._on_disk(tensor), tensor.device

    def _on_disk(self, tensor: Tensor) -> Tensor:
        """So that memory does not grow with the layers. The file goes when the tensor does."""
        if tensor.nbytes < 1 << 16:
            return tensor.detach()
        file = next(self._files)
        kept = torch.from_file(str(file), True, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
        file.unlink()
        return kept.copy_(tensor.detach())
