"""Mistakes in a norm, an activation or a router."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._torch.replaced import Replaced
from . import fit
from .fit import Cause, short

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": functional.silu,
    "exact GELU": functional.gelu,
    "GELU by its tanh approximation": functools.partial(functional.gelu, approximate="tanh"),
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": functional.relu,
    "squared ReLU": lambda x: functional.relu(x).square(),
}
_EPSILONS = ("variance_epsilon", "eps")
_HIDDEN_ROUNDINGS = 1.5
"""A norm or an activation may round on the way, and not only its result."""

_Guesses = Iterator[tuple[Cause, Tensor]]


def cause(modules: Mapping[str, nn.Module], given: Tensor | None, value: Replaced) -> Cause | None:
    """`given` is the first input of the module whose value this is."""
    if value.ours.ndim < 2:
        return None

    def of_target(tensor: Tensor) -> Tensor:
        rows = tensor.reshape(-1, tensor.shape[-1])
        return rows[is_recorded].cpu()

    is_recorded = (value.ours != value.theirs).any(-1).flatten()
    ours, theirs = of_target(value.ours), of_target(value.theirs)
    rounding = fit.ROUNDINGS * _HIDDEN_ROUNDINGS * fit.error(fit.rounded(ours, value.dtype), ours) if len(ours) else 0
    if not rounding or (whole := fit.error(ours, theirs)) <= rounding:
        return None

    def left_over(result: Tensor) -> float:
        return fit.error(of_target(result), theirs)

    module, parent = modules[value.path], modules[value.path.rpartition(".")[0]]
    guesses = [*_routing_scale(module, parent, value.ours)]
    if given is not None and value.slot == "output" and given.shape == value.ours.shape:
        guesses += [*_activation(given, value.ours), *_norm(module, given, left_over)]
    ranked = sorted((left_over(result), found) for found, result in guesses)
    if not ranked or ranked[0][0] > min(rounding, fit.LEFT_OVER * whole):
        return None
    is_clear = (
        len(ranked) == 1 or ranked[1][0] > fit.CLEAR_LEAD * ranked[0][0] or ranked[0][1].kind == ranked[1][1].kind
    )
    return ranked[0][1] if is_clear else None


def _routing_scale(module: nn.Module, parent: nn.Module, ours: Tensor) -> _Guesses:
    scale = getattr(module, "routed_scaling_factor", None) or getattr(parent, "routed_scaling_factor", None)
    if isinstance(scale, (int, float)) and scale != 1:
        yield Cause("routing_scale", f"the routing scale of {short(scale)} is left out"), ours / scale
        yield Cause("routing_scale", f"the routing scale of {short(scale)} is applied twice"), ours * scale


def _activation(given: Tensor, ours: Tensor) -> _Guesses:
    results = {name: function(given) for name, function in _ACTIVATIONS.items()}
    own = min(results, key=lambda name: fit.error(results[name], ours))
    if fit.error(results.pop(own), ours) < 1e-5:
        for name, result in results.items():
            yield Cause("activation", f"it computes {name}, where the model has {own}"), result


def _norm(module: Any, given: Tensor, left_over: Callable[[Tensor], float]) -> _Guesses:
    attribute = next((name for name in _EPSILONS if isinstance(getattr(module, name, None), float)), None)
    if attribute is None or any(module.children()):
        return

    def run_with(name: str, other: Any) -> Any:
        own = getattr(module, name)
        setattr(module, name, other)
        try:
            return module.forward(given)
        finally:
            setattr(module, name, own)

    epsilon = fit.best_factor(lambda epsilon: left_over(run_with(attribute, epsilon)), 1e-12, 10)
    text = f"the norm's epsilon is about {epsilon:.2g}, where the model's is {getattr(module, attribute):.2g}"
    yield Cause("norm_epsilon", text), run_with(attribute, epsilon)
    if isinstance(weight := getattr(module, "weight", None), Tensor):
        for offset, text in ((1, "adds 1 to its weight, and the model does not"), (-1, "does not add 1 to its weight")):
            yield Cause("norm_offset", f"the norm {text}"), run_with("weight", nn.Parameter(weight + offset, False))
