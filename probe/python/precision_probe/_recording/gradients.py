"""Records each module's gradients: those that it is given, and its own share of those of its arguments and parameters.

A framework's module hooks add nodes to the graph, which changes the order in which gradients are summed. So the
nodes that a module made are found instead, and only watched.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from .._native import GradientTrack, Tap
from .config import Config
from .steps import Steps

Tensor = Any
_Site = tuple[str, str, str]
"""A path, a class and a source line."""


class Autograd(Protocol):
    """A framework's graph of gradients. Its nodes are numbered as they are made, and have torch's methods."""

    tensor_class: type

    def needs_gradient(self, tensor: Tensor) -> bool: ...

    def maker(self, tensor: Tensor) -> tuple[Any, int]:
        """The node that made it, or None for a leaf; and which of that node's results it is."""

    def edge_of(self, tensor: Tensor) -> Hashable:
        """Where its gradient goes."""

    def edge_to(self, node: Any, number: int) -> Hashable:
        """The same for one result of a node."""

    def next_node_number(self) -> int: ...

    def is_enabled(self) -> bool: ...

    def is_in_backward_pass(self) -> bool: ...

    def unseen(self) -> contextlib.AbstractContextManager[Any]:
        """What runs inside it adds no node, and is not recorded."""

    def class_and_source(self, module: Any) -> tuple[str, str]: ...

    def parameters(self, module: Any) -> dict[str, Tensor]:
        """Its own, without those of the modules inside it."""

    def reduced_gradient(self, module: Any) -> tuple[str, Tensor] | None:
        """The name and gradient of its largest parameter, if ranks have averaged that."""


class _Call:
    """One forward call of a module, and then its gradients."""

    def __init__(self, site: _Site, step: int, parent: _Call | None) -> None:
        self.site = site
        self.step = step
        self.lineage: Sequence[_Call] = (*parent.lineage, parent) if parent else ()
        """The calls around it, the outermost first."""
        self.given: dict[str, Tensor | None] = {}
        self.made: dict[str, Tensor | None] = {}


class _Thread(threading.local):
    call: _Call | None = None


def _take(gradients: dict[str, Tensor | None]) -> dict[str, Tensor]:
    present = {slot: gradient for slot, gradient in gradients.items() if gradient is not None}
    gradients.update(dict.fromkeys(present))
    return present


class GradientRecorder:
    def __init__(self, tap: Tap, config: Config, steps: Steps, autograd: Autograd) -> None:
        self._autograd = autograd
        self._tap = tap
        self._config = config
        self._steps = steps
        self._track = GradientTrack(tap)
        self._modules: Mapping[str, Any] = {}
        self._sites: dict[int, _Site] = {}
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._open: list[_Call] = []
        """The call whose nodes are running, after those around it."""
        self._entered = 0
        """How many of those are in the dump already. A call's start waits for all that it is given."""
        self._closed: set[_Call] = set()
        self.has_recorded = False
        """In the latest backward pass."""

    def follow(self, modules: Mapping[str, Any]) -> None:
        self._modules, self._sites = weakref.WeakValueDictionary(modules), {}
        for path, module in modules.items():
            kind, source = self._autograd.class_and_source(module)
            name = f"Module.{path}.{kind}.backward."
            if not self._config.list or any(part in name for part in self._config.list):
                self._sites[id(module)] = (path, kind, source)

    def run(self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        site, around, autograd = self._sites.get(id(module)), self._thread.call, self._autograd
        is_recomputed = autograd.is_in_backward_pass()
        if not (site and autograd.is_enabled() and (self._open if is_recomputed else self._tap.recording)):
            return forward(*args, **kwargs)
        parent = self._open_around(site[0]) if is_recomputed and not around else around
        call = _Call(site, self._open[0].step if is_recomputed else self._steps.number, parent)
        edges: dict[Hashable, str] = {}
        with self._quietly():
            for slot, tensor in (
                *self._tensors("grad_input", args),
                *self._tensors("grad_input", kwargs),
                *self._tensors("grad_parameters", autograd.parameters(module)),
            ):
                call.made[edges.setdefault(autograd.edge_of(tensor), slot)] = None
        first_node = autograd.next_node_number()
        self._thread.call = call
        try:
            result = forward(*args, **kwargs)
        finally:
            self._thread.call = around
        own_nodes = range(first_node, autograd.next_node_number())
        with self._quietly():
            self._watch_nodes(call, result, edges, own_nodes)
        return result

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        self.has_recorded = False
        try:
            yield
        finally:
            with self._quietly(), self._lock:
                step = self._open[0].step if self._open else None
                while self._open:
                    self._close_innermost()
                self._closed.clear()
                if step is not None:
                    self._save_reduced_gradients(step)
                self._tap.ship()

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        with self._steps.shielded(), self._autograd.unseen():
            yield

    def _tensors(self, slot: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        """Those that need a gradient, with the names of their slots."""
        if isinstance(value, self._autograd.tensor_class):
            if self._autograd.needs_gradient(value):
                yield slot, value
        elif isinstance(value, (tuple, list, dict)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._tensors(f"{slot}.{key}", item)

    def _open_around(self, path: str) -> _Call | None:
        """Checkpointing calls a module again with nothing around it."""
        holds_it = (call for call in reversed(self._open) if not call.site[0] or path.startswith(f"{call.site[0]}."))
        return next(holds_it, None)

    def _watch_nodes(self, call: _Call, result: Any, edges: Mapping[Hashable, str], own_nodes: range) -> None:
        autograd = self._autograd
        named = self._tensors("grad_output", (result,) if isinstance(result, autograd.tensor_class) else result)
        makers = [(slot, *autograd.maker(tensor)) for slot, tensor in named]
        results = [(slot, node, number) for slot, node, number in makers if node and node._sequence_nr() in own_nodes]
        seen = {node._sequence_nr(): node for _, node, _ in results}
        pending, used_inside = list(seen.values()), set()
        while pending:
            node, leaving = pending.pop(), []
            for index, (following, number) in enumerate(node.next_functions):
                if following is None:
                    continue
                edge = autograd.edge_to(following, number)
                if edge in edges:
                    leaving.append((index, edges[edge]))
                elif following._sequence_nr() in own_nodes:
                    used_inside.add(edge)
                    pending += [] if following._sequence_nr() in seen else [following]
                    seen[following._sequence_nr()] = following
            if leaving:
                node.register_hook(functools.partial(self._note_made, call, leaving))
        for slot, node, number in results:
            call.given[slot] = None
            is_used_inside = autograd.edge_to(node, number) in used_inside
            node.register_prehook(functools.partial(self._note_given, call, slot, number, is_used_inside))

    def _note_given(self, call: _Call, slot: str, number: int, is_used_inside: bool, gradients: Sequence[Any]) -> None:
        with self._quietly(), self._lock:
            # A result that the module goes on to use, as attention does its weights, gets its gradient from inside.
            is_its_own = is_used_inside and call in self._open
            if not is_its_own and self._meet(call):
                call.given[slot] = gradients[number]

    def _note_made(self, call: _Call, leaving: Sequence[tuple[int, str]], gradients: Sequence[Any], _: Any) -> None:
        with self._quietly(), self._lock:
            for index, slot in leaving if self._meet(call) else ():
                if (gradient := gradients[index]) is not None:
                    so_far = call.made[slot]
                    call.made[slot] = gradient if so_far is None else so_far + gradient

    def _meet(self, call: _Call) -> bool:
        """Autograd runs nodes in the reverse of their order, so a call has ended when one outside it is met."""
        if call in self._closed or not self._tap.live:
            return False
        if call not in self._open:
            while self._open and self._open[-1] not in call.lineage:
                self._close_innermost()
            self._open += [it for it in (*call.lineage, call) if it not in self._open and it not in self._closed]
        return True

    def _close_innermost(self) -> None:
        for call in self._open[self._entered :]:
            given = _take(call.given) if self._config.keeps("backward", "input") else {}
            # Its slots are what marks a call as a backward one.
            self._track.enter(call.step, call.site, given or {"grad_output.0": None})
        call = self._open.pop()
        self._entered = len(self._open)
        self._closed.add(call)
        made = _take(call.made)
        _take(call.given)
        self._track.leave(made if self._config.keeps("backward", "output") else {})
        self.has_recorded |= bool(made)

    def _save_reduced_gradients(self, step: int) -> None:
        """Each module's largest parameter shows a fault in how the ranks average them."""
        for path, module in self._modules.items():
            if id(module) in self._sites and (reduced := self._autograd.reduced_gradient(module)):
                self._track.enter(step, (f"{path}.parameters_grad", "", ""), {})
                self._track.leave({f"grad_parameters.{reduced[0]}": reduced[1]})
