"""Records a small model on the device that torch finds, and holds the dump against a CPU run: python -m ... ANSWER"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import compare, open_dump, record
from .._torch.graphs import GRAPH_CLASSES
from . import Line

_STEPS, _TOKENS, _WIDTH, _VOCABULARY = 4, 16, 128, 100
_FAULTY_MODULE = "3"
_BACKENDS = [name for name in GRAPH_CLASSES if name != "accelerator"]


def _model(device: str, dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(0)
    layers = (nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH))
    model = nn.Sequential(nn.Embedding(_VOCABULARY, _WIDTH), *layers, nn.Linear(_WIDTH, _VOCABULARY))
    return model.to(dtype).to(device).requires_grad_(False)


def _captured(model: nn.Module, ids: Tensor) -> Callable[[], Tensor]:
    backend = getattr(torch, ids.device.type)
    # Libraries set themselves up at their first call, which they cannot do during a capture.
    model(ids)
    backend.synchronize()
    graph = getattr(backend, GRAPH_CLASSES[ids.device.type])()
    with backend.graph(graph):
        result: Tensor = model(ids)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _record(name: str, model: nn.Module, device: str, *, in_graph: bool = False) -> list[Tensor]:
    """Returns what the model gave in each step."""
    ids, results = torch.zeros(1, _TOKENS, dtype=torch.long).to(device), []
    with record(model, name):
        run = _captured(model, ids) if in_graph else lambda: model(ids)
        for step in range(_STEPS):
            ids.copy_(torch.arange(_TOKENS)[None] + step * _TOKENS)
            results.append(run().clone())
    return [result.cpu() for result in results]


def _first_wrong_step(name: str, results: list[Tensor]) -> int | None:
    """The first step in which the dump does not hold the very result that the program got."""
    dump = open_dump(name)
    for step, result in enumerate(results):
        try:
            if not torch.equal(dump.tensor("Sequential", step=step).torch(), result):
                return step
        except (LookupError, ValueError):
            return step
    return None


def _trial(subject: str, device: str, dtype: torch.dtype, *, in_graph: bool) -> Line:
    """It tells a recorder that copies wrongly from a device that computes wrongly."""
    results = _record(subject, _model(device, dtype), device, in_graph=in_graph)
    if (step := _first_wrong_step(subject, results)) is not None:
        return Line(subject, "failed", f"the dump does not hold what the model gave in step {step}")
    if not (report := compare(subject, "cpu")):
        return Line(subject, "failed", f"against float32 on the CPU, the verdict is: {report.summary}")

    faulty: Any = _model(device, dtype)
    healthy = faulty.get_submodule(_FAULTY_MODULE).forward
    faulty.get_submodule(_FAULTY_MODULE).forward = lambda hidden: 1.5 * healthy(hidden)
    _record(f"{subject} with a fault", faulty, device, in_graph=in_graph)
    report = compare(f"{subject} with a fault", "cpu")
    if (report.first_divergence or {}).get("module") != _FAULTY_MODULE:
        return Line(subject, "failed", f"a planted fault was not named: {report.summary}")
    return Line(subject, "ok", f"{_STEPS} steps in {dtype} match float32 on the CPU, and a planted fault is named")


def _backend() -> str | None:
    for name in _BACKENDS:
        # Before 2.5, torch does not load a vendor's package by itself.
        if not hasattr(torch, name) and importlib.util.find_spec(f"torch_{name}"):
            importlib.import_module(f"torch_{name}")
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return name
    return None


def lines() -> Iterator[Line]:
    yield Line("torch", "ok", torch.__version__)
    _record("cpu", _model("cpu", torch.float32), "cpu")
    if not (device := _backend()):
        yield Line("device", "absent", "none was found, so only the CPU was tried, and no graph")
        yield _trial("eager", "cpu", torch.bfloat16, in_graph=False)
        return
    backend = getattr(torch, device)
    card = backend.get_device_name(0) if hasattr(backend, "get_device_name") else "an unknown card"
    vendor = getattr(sys.modules.get(f"torch_{device}"), "__version__", None)
    yield Line(
        "device",
        "ok",
        f"{device}: {backend.device_count()} of {card}" + (f", torch_{device} {vendor}" if vendor else ""),
    )
    # Older cards have no bfloat16.
    yield _trial("eager", device, torch.float16, in_graph=False)
    if hasattr(backend, GRAPH_CLASSES[device]):
        yield _trial("graph", device, torch.float16, in_graph=True)
    else:
        yield Line("graph", "absent", f"torch.{device} has no graphs")


if __name__ == "__main__":
    os.chdir(os.path.dirname(sys.argv[1]))
    for line in lines():
        line.append_to(sys.argv[1])
