"""Attention as plain arithmetic, so that any part of it can be changed."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from . import fit


@dataclasses.dataclass(frozen=True)
class Attention:
    q: Tensor
    """These three are [head, token, width], after the rope."""
    k: Tensor
    v: Tensor
    positions: Tensor
    """Of the queries, among the keys."""
    mask: Tensor | None
    """[head, query, key]: true where a key is seen, or else what is added to its score."""
    is_causal: bool
    scale: float
    cap: float | None
    sinks: Tensor | None
    frequencies: Tensor | None
    """Of the rope, for each pair of channels."""

    @classmethod
    def of(
        cls, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any, tables: Tensor | None
    ) -> Attention:
        queries, keys = q.shape[2], k.shape[2]
        sinks = options.get("s_aux")
        return cls(
            q[0].cpu(),
            k[0].cpu(),
            v[0].cpu(),
            positions=torch.arange(keys - queries, keys),
            mask=mask[0, :, :, :keys].cpu() if isinstance(mask, Tensor) and mask.ndim == 4 else None,
            is_causal=bool(options.get("is_causal", getattr(module, "is_causal", True))),
            scale=options.get("scaling") or q.shape[-1] ** -0.5,
            cap=options.get("softcap"),
            sinks=None if sinks is None else sinks.detach().cpu(),
            frequencies=None if tables is None else _frequencies(tables.cpu()),
        )

    def but(self, **changes: Any) -> Attention:
        return dataclasses.replace(self, **changes)

    def of_rows(self, rows: Tensor) -> Attention:
        mask = self.mask if self.mask is None or self.mask.shape[1] == 1 else self.mask[:, rows]
        return self.but(q=self.q[:, rows], positions=self.positions[rows], mask=mask)

    @property
    def keys(self) -> Tensor:
        return torch.arange(self.k.shape[1])

    @property
    def distances(self) -> Tensor:
        """[query, key]: how far back each key lies."""
        return self.positions[:, None] - self.keys

    @property
    def seen(self) -> Tensor:
        """[head or 1, query, key]."""
        if self.mask is None:
            return ((self.distances >= 0) | (not self.is_causal))[None]
        return self.mask if self.mask.dtype == torch.bool else self.mask > -1e4

    def seeing(self, seen: Tensor) -> Attention:
        return self.but(mask=seen.expand(1, len(self.positions), -1) if seen.ndim < 3 else seen)

    def for_each_head(self, tensor: Tensor) -> Tensor:
        return tensor.repeat_interleave(len(self.q) // len(tensor), 0)

    def scores(self) -> Tensor:
        """[head, query, key], before the mask."""
        grouped = self.q.reshape(len(self.k), -1, self.q.shape[-1])
        scores = (grouped @ self.k.mT).view(len(self.q), len(self.positions), -1) * self.scale
        return torch.tanh(scores / self.cap) * self.cap if self.cap else scores

    def weights(self, dtype: torch.dtype | None = None) -> Tensor:
        """With a `dtype`, the scores are rounded to that."""
        scores = fit.rounded(self.scores(), dtype) if dtype else self.scores()
        if self.mask is not None and self.mask.is_floating_point():
            scores = scores + self.mask
        scores = scores.masked_fill(~self.seen, -math.inf)
        if self.sinks is None:
            return scores.softmax(-1).nan_to_num(0.0)
        sinks = self.sinks.view(-1, 1, 1).expand(*scores.shape[:2], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]

    def heads(self, dtype: torch.dtype | None = None) -> Tensor:
        """[head, query, width]."""
        weights = self.weights(dtype).reshape(len(self.v), -1, self.v.shape[1])
        return (weights @ self.v).view(len(self.q), len(self.positions), -1)

    def result(self, dtype: torch.dtype | None = None) -> Tensor:
        """[query, all heads' channels]."""
        return self.heads(dtype).transpose(0, 1).flatten(1)

    def rounded(self, dtype: torch.dtype) -> Tensor:
        """The result, with all that goes in, the scores and the result itself in this type."""
        q, k, v = (fit.rounded(tensor, dtype) for tensor in (self.q, self.k, self.v))
        return fit.rounded(self.but(q=q, k=k, v=v).result(dtype), dtype)

    def gives(self, result: Tensor) -> bool:
        """Whether this is the model's attention. It is not where the model adds a gate or a bias of its own."""
        if result.numel() != len(self.positions) * len(self.q) * self.v.shape[-1] or len(self.q) % len(self.k):
            return False
        last = result.reshape(len(self.positions), -1)[-1:].cpu()
        return fit.error(self.of_rows(torch.tensor([len(self.positions) - 1])).result(), last) < 1e-3


def _frequencies(tables: Tensor) -> Tensor:
    """Models list each angle once, or twice in a row, or the whole list twice."""
    angles = torch.atan2(tables[1].double(), tables[0].double())
    half = len(angles) // 2
    if angles[:half].equal(angles[half:]):
        return angles[:half]
    return angles[::2] if angles[::2].equal(angles[1::2]) else angles
