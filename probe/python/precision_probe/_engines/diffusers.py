"""diffusers, whose pipelines may draw their noise before the first model is seen."""

from __future__ import annotations

from .._recording.follow import Golden
from .._torch import noise
from . import load_config


def hook(_module: object) -> None:
    follow = load_config().follow
    noise.expect_draws(Golden(follow) if follow else None)
