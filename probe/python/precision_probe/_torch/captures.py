"""Records inside graphs: a capture leaves a tape of its calls, and each replay hands that tape to the writer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .._messages import say
from .._native import GraphTape, Tap, begin_capture, end_capture, replay_graph
from .._recording.hooks import ForwardPass, Steps
from . import graphs
from .adapter import TorchAdapter

_arenas_in_use: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()
"""A graph keeps its copies for as long as it lives, so the memory that they write to must live as long."""


class _Captured(NamedTuple):
    tape: GraphTape | None
    forward: ForwardPass | None
    """The first call of a whole model in it."""


class GraphRecorder:
    def __init__(self, tap: Tap, adapter: TorchAdapter, steps: Steps) -> None:
        self._tap = tap
        self._adapter = adapter
        self._steps = steps
        self._captured: weakref.WeakKeyDictionary[object, _Captured] = weakref.WeakKeyDictionary()
        self._forward: ForwardPass | None = None
        self._pieces_not_run: set[int] = set()
        """The graphs that were captured inside a call of the model in this step, and have not been replayed."""
        self._has_told: set[bool] = set()

    def begin_capture(self, graph: object) -> None:
        with self._steps.shielded():
            self._forward = None
            if self._tap.live and self._tap.in_model:
                self._pieces_not_run.add(id(graph))
            begin_capture(self._tap)
            self._steps.update()

    def note_forward(self, forward: ForwardPass) -> None:
        self._forward = self._forward or forward

    def end_capture(self, graph: object) -> None:
        with self._steps.shielded():
            if not self._tap.capturing:
                return
            tape = end_capture(self._tap)
            self._captured[graph] = _Captured(tape, self._forward)
            if tape:
                _arenas_in_use.setdefault(graph, []).extend(arena.used_by_graphs() for arena in self._adapter.arenas())
                self._tell(tape)
            self._steps.update()

    def replay(self, graph: object, run: Callable[[], Any]) -> Any:
        captured = self._captured.get(graph)
        self._pieces_not_run.discard(id(graph))
        if captured is None and self._tap.recording:
            graphs.warn_of_unrecorded_graph("a graph is being replayed that was captured before recording began")
            self._tap.bypassed("a captured graph")
        if captured is None or captured.tape is None or not self._tap.live:
            return run()
        if captured.forward and not self._tap.in_model:
            with self._steps.shielded():
                self._steps.begin_pass(captured.forward._replace(inputs=None))
        return replay_graph(self._tap, captured.tape, run)

    def take_was_only_captured(self) -> bool:
        """Whether the step's pass was captured in pieces. Its kernels did not run then, so its values are rubbish."""
        was_captured = bool(self._pieces_not_run)
        self._pieces_not_run.clear()
        return was_captured

    def _tell(self, tape: GraphTape) -> None:
        """Engines capture dozens of sizes, so only the first graph of each kind is mentioned."""
        if tape.is_narrowed in self._has_told or not (tape.is_narrowed or self._has_told):
            return
        self._has_told.add(tape.is_narrowed)
        graph = f"a graph of {self._forward.rows} rows" if self._forward and self._forward.rows else "a graph"
        if tape.is_narrowed:
            say(f"{graph} is too large for the arena, so it keeps each layer's result only; raise arena_bytes for more")
        else:
            say(f"{graph} fits the arena, and is recorded in full")
