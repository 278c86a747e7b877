"""Transformers' `generate`, whose sampler is watched from its first call on."""

from .._torch.generation import hook

__all__ = ["hook"]
