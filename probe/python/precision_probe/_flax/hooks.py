"""Records Flax's modules. Each call sends its values when it ends, and a pass is written once its root has ended."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from typing import Any, NamedTuple

import flax
import jax
import numpy as np
from flax import linen, nnx

from .._messages import say
from .._native import LAYERS_ONLY, record_weight
from .._recording.adapter import Adapter
from .._recording.hooks import ForwardPass, Hooks, Layers, Opening, Weight, is_selected
from .._recording.roles import Roles
from .._recording.statements import Role, Statement
from .._recording.steps import Driver
from . import calls, post
from .calls import Call

_ROLES = Roles(
    [linen, nnx],
    {
        "product": "Dense DenseGeneral Linear LinearGeneral Einsum",
        "lookup": "Embed",
        "norm": "LayerNorm RMSNorm GroupNorm BatchNorm InstanceNorm",
        "convolution": "Conv ConvTranspose",
    },
    "__call__",
)
_TORCH_NAMES = {"kernel": "weight", "embedding": "weight", "scale": "weight"}
_A_PASS_BEGINS = -1
_say_once = functools.cache(say)


class _Site(NamedTuple):
    """What is known of a call when it is traced."""

    depth: int
    number: int
    name: str
    kind: type
    role: Role | None
    is_recorded: bool
    structure: Any
    """Of its inputs and outputs."""
    constants: tuple[Any, ...]
    """The leaves of that structure, with None for each array."""


class _Ended(NamedTuple):
    site: _Site
    arrays: list[Any]
    children: list[_Ended]


def _is_array(value: Any) -> bool:
    return isinstance(value, (jax.Array, np.ndarray)) and jax.dtypes.issubdtype(value.dtype, np.generic)


def _is_state(value: Any) -> bool:
    """A module or its variables may be an argument, and are not what the call computes with."""
    return isinstance(value, (nnx.Module, nnx.Variable, nnx.Rngs, linen.Module))


def _constant(leaf: Any) -> Any:
    return None if _is_array(leaf) else leaf if isinstance(leaf, (bool, int, float, str)) else type(leaf).__name__


def _precision_of_products() -> str:
    """What JAX rounds a float32 product's operands to."""
    asked = str(jax.config.jax_default_matmul_precision)
    if asked in ("highest", "float32") or jax.default_backend() == "cpu":
        return "fp32"
    return "bf16" if jax.default_backend() == "tpu" or asked.lower().startswith(("bf16", "bfloat16")) else "tf32"


class FlaxHooks(Hooks):
    def __init__(self, opening: Opening) -> None:
        self._post = post.Post(self._receive)
        super().__init__(opening, Adapter(), None, None)
        self._steps = opening.steps
        self._numbers: dict[_Site, int] = {}
        self._sites: list[_Site] = []
        self._ended: list[_Ended] = []
        """The calls of this pass whose parents have not ended."""
        self._classes: tuple[type, ...] = ()
        self._described: set[str] = set()
        self._layers = Layers({})
        self._note({"jax": jax.__version__, "flax": flax.__version__, "devices": jax.default_backend()})
        if opening.config.layers_only:
            self._note({LAYERS_ONLY: "in every step"})
        if opening.config.level != "L0":
            say("Flax's modules are recorded, and JAX's operators are not")
        calls.watch()
        calls.listeners.append(self)
        self._trace_again()

    def catch_up(self) -> None:
        jax.effects_barrier()

    def release(self) -> None:
        calls.listeners.remove(self)
        self._trace_again()
        super().release()

    def _trace_again(self) -> None:
        """A compiled function sends values only if it was traced while we listened. A script's all were."""
        if self._steps.driver is not Driver.SCRIPT:
            jax.clear_caches()

    def _attach(self) -> None:
        """A transformation runs a copy of the model, so a model is known by its class."""
        self._classes = tuple(map(type, self._models.values()))

    def begin(self, root: Call) -> bool:
        is_wanted = self.tap.live and (self._steps.driver is Driver.SCRIPT or isinstance(root.module, self._classes))
        with self._steps.shielded():
            if is_wanted and post.can_send():
                self._note({"fp32_matmul": _precision_of_products()})
                self._post.send(_A_PASS_BEGINS, [])
        return is_wanted

    def end(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        with self._steps.shielded():
            if not post.can_send():
                return _say_once("modules inside shard_map or pmap are not recorded")
            is_recorded = self._is_recorded(call)
            results = enumerate(result if isinstance(result, (tuple, list)) else [result])
            inputs = {**{f"input.{index}": value for index, value in enumerate(args)}, "kwargs": kwargs}
            outputs = {f"output.{index}": value for index, value in results}
            leaves, structure = jax.tree.flatten((inputs, outputs) if is_recorded else (), _is_state)
            kind, constants = type(call.module), tuple(map(_constant, leaves))
            role = _ROLES.of(kind) if not call.name.endswith(".attend") else "product"
            site = _Site(call.depth, call.number, call.name, kind, role, is_recorded, structure, constants)
            if self._numbers.setdefault(site, len(self._sites)) == len(self._sites):
                self._sites.append(site)
            self._post.send(self._numbers[site], list(filter(_is_array, leaves)))
            if is_recorded and call.path not in self._described:
                self._described.add(call.path)
                self._describe(call, role)

    def _is_recorded(self, call: Call) -> bool:
        """A scan's layers are numbered only when they run, so a pattern that names one is tested then."""
        return not (self._config.layers_only and self._layers.is_inside_one(call.path))

    def _describe(self, call: Call, role: Role | None) -> None:
        module = call.module
        if role == "lookup":
            self.tap.table(call.path, module.num_embeddings, None)
        if isinstance(module, linen.Module):
            own = dict(module.variables.get("params", {}))
        else:
            own = {name: it.get_value() for name, it in vars(module).items() if isinstance(it, nnx.Param)}
        for name, weight in own.items() if is_selected(call.path, self._config.modules) else ():
            # Under `jit` a weight has no values yet, and to send it would cost every step.
            if _is_array(weight) and not isinstance(weight, jax.core.Tracer):
                as_in_torch = np.asarray(weight).T if name == "kernel" and weight.ndim == 2 else np.asarray(weight)
                record_weight(self.tap, Weight(call.path, _TORCH_NAMES.get(name, name), False, as_in_torch))

    def _receive(self, number: int, arrays: list[Any]) -> None:
        with self._steps.shielded():
            # What the backward pass has computed again belongs to no pass.
            if number == _A_PASS_BEGINS:
                return self._ended.clear()
            site = self._sites[number]
            children = list(itertools.takewhile(lambda call: call.site.depth > site.depth, reversed(self._ended)))
            self._ended[len(self._ended) - len(children) :] = [_Ended(site, arrays, children[::-1])]
            if site.depth == 0:
                root = self._ended.pop()
                self._steps.begin_pass(ForwardPass(id(site.kind)))
                if self.tap.recording:
                    self._write(root, "")

    def _write(self, call: _Ended, path: str) -> None:
        site, config = call.site, self._config
        is_left_out = not is_selected(path, config.modules) or (config.layers_only and self._layers.is_inside_one(path))
        is_written = site.is_recorded and not (path and is_left_out)
        if is_written:
            arrays = iter(call.arrays)
            leaves = [next(arrays) if constant is None else constant for constant in site.constants]
            inputs, outputs = jax.tree.unflatten(site.structure, leaves)
            self.tap.enter(("module", path, site.kind.__name__, ""), inputs, Statement(site.role))
        # A call that was traced once and has run several times is in a scan, and its turn is its layer's number.
        runs, turns = Counter(child.site.number for child in call.children), Counter[int]()
        for child in call.children:
            turn = f".{turns[child.site.number]}" if runs[child.site.number] > 1 else ""
            turns[child.site.number] += 1
            self._write(child, f"{path}.{child.site.name}{turn}".lstrip("."))
        if is_written:
            self.tap.leave(outputs, None)
