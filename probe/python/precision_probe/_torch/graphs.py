"""Notices the replay of a captured graph, which runs its kernels past every hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._messages import say
from .calls import interceptor

_GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph"}
_watched: set[type] = set()


def watch() -> None:
    for device, name in _GRAPHS.items():
        graph = getattr(getattr(torch, device, None), name, None)
        if graph is not None and graph not in _watched:
            _watched.add(graph)
            graph.replay = _noticed(graph.replay)


def _noticed(replay: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(replay)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        for tap in interceptor.taps:
            if tap.recording:
                _warn()
                tap.bypassed("a captured graph")
        return replay(*args, **kwargs)

    return noticed


@functools.cache
def _warn() -> None:
    say(
        "WARNING: a captured graph is being replayed, and what runs inside it is NOT RECORDED. Such steps are marked. "
        "Turn graphs off to see inside; in vLLM, -cc.cudagraph_mode=NONE keeps compilation on"
    )
