"""Flax scripts: each outermost call of a module is a step, also where it runs inside compiled code."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .._flax import calls
from .._recording.steps import Driver
from . import new_session


def hook(flax: ModuleType) -> None:
    def open_the_dump(model: Any) -> None:
        calls.meet_model = None
        if session := new_session(Driver.SCRIPT):
            session.start({"": model})

    calls.watch()
    calls.meet_model = open_the_dump
