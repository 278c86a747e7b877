"""Records modules inside `torch.compile`, through a custom op that stays in the compiled code.

The compiler traces forward hooks, and keeps an op that writes to a tensor. All our ops write to one token, so they stay
in order, and the model's own tensors are only read.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import say
from .._native import Tap, enter_module, leave_module
from .._recording.hooks import Steps
from .._recording.imports import ImportWatcher
from . import fusions, tree
from .calls import interceptor, is_compiling
from .version import TORCH_VERSION

_owners: weakref.WeakValueDictionary[int, CompiledTaps] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_TRACES_OUR_HOOKS = TORCH_VERSION >= (2, 3)
_models: dict[int, tuple[Tensor, int, str]] = {}
"""By a recorded model's address: its token, its owner and its path."""
_classes_of_models: set[type] = set()


class FusedAway:
    """It stands for a value that a fused kernel never makes. Readers of dumps know it by this name."""


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("precision_probe", "DEF")  # type: ignore[no-untyped-call]
    library.define("tap(Tensor[] tensors, Tensor(a!) token, int owner, str path, str slots, bool ends) -> ()")  # type: ignore[no-untyped-call]
    library.impl("tap", _tap, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    library.impl("tap", lambda *_: None, "Meta")  # type: ignore[no-untyped-call]
    return library


def _tap(tensors: list[Tensor], token: Tensor, owner: int, path: str, slots: str, ends: bool) -> None:
    if taps := _owners.get(owner):
        remaining = iter(tensors)
        values: dict[str, Any] = {}
        for slot in slots.split():
            name = slot.removeprefix(fusions.FUSED_MARK)
            values[name] = next(remaining) if name == slot else FusedAway()
        taps.record(path, values, ends)


def _tensors_in(name: str, value: Any) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [("output.0" if name == "output" else name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, (tuple, list)) else ()
    return [found for key, item in items for found in _tensors_in(f"{name}.{key}", item)]


def _emit(found: list[tuple[str, Tensor]], token: Tensor, owner: int, path: str, ends: bool) -> None:
    tensors, slots = [tensor.detach() for _, tensor in found], " ".join([name for name, _ in found])
    torch.ops.precision_probe.tap(tensors, token, owner, path, slots, ends)


def _before(token: Tensor, owner: int, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    if is_compiling():
        _emit(_tensors_in("input", args) + _tensors_in("kwargs", kwargs), token, owner, path, False)


def _after(token: Tensor, owner: int, path: str, module: nn.Module, args: Any, output: Any) -> None:
    if is_compiling():
        _emit(_tensors_in("output", output), token, owner, path, True)


def _call_while_compiling(call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    # Asking for a module's address ties the compiled code to that module, and layers that are alike share their code.
    site = _models.get(id(module)) if type(module) in _classes_of_models else None
    if site is None:
        return call(module, *args, **kwargs)
    _before(*site, module, args, kwargs)
    output = call(module, *args, **kwargs)
    _after(*site, module, args, output)
    return output


interceptor.call_while_compiling = _call_while_compiling


@functools.cache
def _keep_the_compiler_in_our_wrapper() -> None:
    """Dynamo goes straight to `forward` if `__call__` is still what it was when Dynamo was imported."""

    def tell_the_original(_label: str, module: Any) -> None:
        module.unpatched_nn_module_call = nn.Module._wrapped_call_impl

    ImportWatcher({"torch._dynamo.variables.nn_module": ""}, tell_the_original).install()


@functools.cache
def _keep_hooks_out_of_copies() -> None:
    """A model that is saved whole would need our package to load, and a copy would be recorded as its original."""
    state_of = nn.Module.__getstate__

    def state_without_our_hooks(module: nn.Module) -> dict[str, Any]:
        state: dict[str, Any] = dict(state_of(module))  # type: ignore[no-untyped-call]
        hooks = {**state.get("_forward_pre_hooks", {}), **state.get("_forward_hooks", {})}
        ours = {key for key, hook in hooks.items() if getattr(hook, "func", None) in (_before, _after)}
        for name in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks") if ours else ():
            state[name] = OrderedDict((key, hook) for key, hook in state[name].items() if key not in ours)
        return state

    nn.Module.__getstate__ = state_without_our_hooks  # type: ignore[method-assign]


def _token_on(device: torch.device) -> Tensor:
    with torch.inference_mode(False), torch._C.DisableTorchFunction():
        token = torch.zeros(1, device=device)
    # As `mark_static_address` would. Inductor captures no graph of code that writes to any other input.
    token._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return token


class CompiledTaps:
    def __init__(self, tap: Tap, steps: Steps) -> None:
        self._tap = tap
        self._steps = steps
        self._number = next(_numbers)
        self._sites: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._models: Mapping[str, nn.Module] = {}
        self._handles: list[Any] = []
        self._has_fired = self._has_warned = False
        _owners[self._number] = self

    def attach(
        self, compiled: Mapping[str, nn.Module], selected: Mapping[str, nn.Module], device: torch.device
    ) -> None:
        """It must come before the first compiled call: the compiler does not look for new hooks."""
        regions = tuple(f"{path}." if path else "" for path in compiled)
        inside = {path: module for path, module in selected.items() if path and path.startswith(regions)}
        if not (inside := {path: module for path, module in inside.items() if path not in self._sites}):
            return
        self._sites.update(inside)
        if not _TRACES_OUR_HOOKS:
            return
        _library()
        if not fusions.let_them_match():
            return
        _keep_hooks_out_of_copies()
        say(
            "recording inside compiled code. Its fused kernels still run, but keeping the values between them may "
            "change last bits; skip_compiled leaves the code alone"
        )
        token, handles = _token_on(device), []
        for path, module in inside.items():
            before, after = (functools.partial(hook, token, self._number, path) for hook in (_before, _after))
            handles += [module.register_forward_pre_hook(before, with_kwargs=True), module.register_forward_hook(after)]
        # vLLM never compiles again, and its compiled code reads the token from our hooks. So there they must stay.
        if not any(map(tree.is_compiled_by_vllm, compiled.values())):
            self._handles += handles

    def follow_into_functions(self, models: Mapping[str, nn.Module], device: torch.device) -> None:
        """A compiled function may call a whole model. What goes into the model and comes out is then recorded."""
        self._models = models
        if not _TRACES_OUR_HOOKS:
            return
        _library()
        _keep_the_compiler_in_our_wrapper()
        self._leave_functions()
        for path, model in models.items():
            _classes_of_models.add(type(model))
            _models[id(model)] = (_token_on(device), self._number, path)

    def record(self, path: str, values: dict[str, Any], ends: bool) -> None:
        if (module := self._sites.get(path)) is not None:
            self._has_fired = True
        elif (module := self._models.get(path)) is None:
            return
        elif not ends and not self._tap.in_model:
            with self._steps.shielded():
                self._steps.before_root(module, (), {name.removeprefix("kwargs."): it for name, it in values.items()})
        (leave_module if ends else enter_module)(self._tap, module, values)

    def finish_step(self) -> None:
        if self._sites and not self._has_fired:
            is_known = _TRACES_OUR_HOOKS and fusions.let_them_match()
            how = "before recording began" if is_known else "by a torch that probe cannot see into"
            self._tap.bypassed(f"code that was compiled {how}")
            if not self._has_warned:
                self._has_warned = True
                say(f"WARNING: the model was compiled {how}, so its insides are NOT RECORDED")

    def release(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._leave_functions()
        _owners.pop(self._number, None)

    def _leave_functions(self) -> None:
        for address in [address for address, (_, owner, _) in _models.items() if owner == self._number]:
            del _models[address]
