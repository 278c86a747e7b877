"""Plain scripts: a module with weights that is called from outside any other is a model, and each call a step."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

from .._messages import say
from .._recording import patches, runtimes
from .._recording.session import Session
from .._recording.steps import Driver
from . import new_session

_ENGINES = ("vllm.v1.worker.worker_base", "text_embeddings_server.server", "sglang.srt.model_executor.model_runner")
"""With one of these imported, its own hooks know better what a step is."""


class _Thread(threading.local):
    in_model = False


def _loads_data() -> bool:
    """Chance decides which worker of a `DataLoader` starts first. What they make is recorded as the model's input."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


class _Finder:
    def __init__(self, modules: runtimes.Modules) -> None:
        self._modules = modules
        self._lock = threading.Lock()
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._session: Session | None = None
        self._adopted = 0
        self._models: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def meet(self, module: Any, caller: FrameType | None) -> bool:
        """Returns whether it has found a new model."""
        with self._lock:
            if id(module) in self._known or any(engine in sys.modules for engine in _ENGINES) or _loads_data():
                return False
            # `generate` may call a part of its model before the whole, and the whole is then further up the stack.
            while caller:
                owner = caller.f_locals.get("self") if "self" in caller.f_code.co_varnames[:1] else None
                if isinstance(owner, self._modules.base) and id(module) in self._members(owner):
                    module = owner
                caller = caller.f_back
            members = self._members(module)
            self._known.update(members)
            if is_model := any(map(self._modules.has_weights, members.values())):
                self._adopt(module, members.values())
            return is_model

    def _members(self, model: Any) -> dict[int, Any]:
        """By address. The frameworks' own walks fail on a module that cannot be hashed."""
        members, waiting = {}, [model]
        while waiting:
            if (module := waiting.pop()) is not None and id(module) not in members:
                members[id(module)] = module
                waiting.extend(self._modules.children(module))
        return members

    def _adopt(self, model: Any, members: Iterable[Any]) -> None:
        if not self._adopted:
            self._session = new_session(Driver.SCRIPT)
        self._models[f"{type(model).__name__}#{self._adopted}" if self._adopted else ""] = model
        self._adopted += 1
        if self._session:
            with self._session.shielded():
                self._session.steps.forget_calls_of(members)
                self._session.start(dict(self._models))


def hook(framework: ModuleType) -> None:
    runtime = runtimes.of_framework(framework.__name__)
    if runtime.modules:
        _find_models(runtime.modules)
    if runtime.predictor_class:
        patches.wrap(runtime.predictor_class, "run", _as_a_step)


def _is_running(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is None or any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _find_models(modules: runtimes.Modules) -> None:
    base, is_compiling = modules.base, modules.is_compiling
    finder, thread, wrapped = _Finder(modules), _Thread(), base.__call__

    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or thread.in_model:
            return wrapped(module, *args, **kwargs)
        is_new = False
        try:
            is_new = finder.meet(module, sys._getframe(1))
        except Exception as error:
            say(f"{type(module).__name__} is not recorded: {error}")
        thread.in_model = True
        try:
            # The first model puts the recorder's own wrapper around this one. A new model's call has yet to be seen by
            # it, and so has a later call by a `model.__call__` that was looked up before, as `generate` does.
            is_seen = not is_new and _is_running(base.__call__)
            return (wrapped if is_seen else base.__call__)(module, *args, **kwargs)
        finally:
            thread.in_model = False

    patches.replace(base, "__call__", __call__)


def _as_a_step(run: Callable[..., Any]) -> Callable[..., Any]:
    session_of_process = functools.cache(new_session)

    def run_as_a_step(predictor: Any, *args: Any, **kwargs: Any) -> Any:
        if not (session := session_of_process()):
            return run(predictor, *args, **kwargs)
        session.start({"": predictor})
        try:
            return run(predictor, *args, **kwargs)
        finally:
            session.stop()
            session.next_step()

    return run_as_a_step
