"""Calls back when a module has been imported."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, labels: Mapping[str, str], call: Callable[[str, ModuleType], None]) -> None:
        """`call` gets each of these modules once, with its label."""
        self._labels = dict(labels)
        self._call = call
        self._finding: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._labels or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            if module.__name__ in self._labels:
                self._call(self._labels.pop(module.__name__), module)

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
