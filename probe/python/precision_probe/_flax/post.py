"""Sends arrays from a JAX program to the host, in the program's order and under any transformation.

JAX's own callbacks keep their order either on several devices or under `vmap` and `remat`, so this is a primitive that
does both. It rests on JAX's internals, and is tried before a program gets it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback, effects
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Receiver = Callable[[int, list[Any]], None]


class _Sending(effects.Effect):  # type: ignore[misc]
    pass


_SENDING = _Sending()
for _allowed in (
    effects.lowerable_effects,
    effects.ordered_effects,
    effects.shardable_ordered_effects,
    effects.control_flow_allowed_effects,
    effects.remat_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(_Sending)


def _lower(context: Any, *operands: Any, receive: Receiver) -> list[Any]:
    def arrive(number: Any, *arrays: Any) -> tuple[()]:
        # A device may use an array's memory again once this returns.
        receive(int(number), [np.array(array) for array in arrays])
        return ()

    on_one_device = callback._callback_op_sharding(context.module_context.axis_context, None, [])
    before = context.tokens_in.get(_SENDING)
    _, token, _ = callback.emit_python_callback(
        context, arrive, before, list(operands), context.avals_in, [], has_side_effect=True, sharding=on_one_device
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_SENDING: token})))
    return []


def _send_the_whole_batch(operands: Sequence[Any], axes: Sequence[int | None], *, receive: Receiver) -> Any:
    whole = (it if axis is None else jax.numpy.moveaxis(it, axis, 0) for it, axis in zip(operands, axes))
    return _send.bind(*whole, receive=receive), []


_send = Primitive("probe_send")
_send.multiple_results = True
_send.def_effectful_abstract_eval(lambda *operands, receive: ([], {_SENDING}))
# A lowering that is cached would lose its token on a TPU.
mlir.register_lowering(_send, _lower, cacheable=False)
batching.primitive_batchers[_send] = _send_the_whole_batch


def _sender(receive: Receiver) -> Callable[..., None]:
    """An eager message takes its turn behind those of compiled code only if it is compiled too."""
    send: Callable[..., None] = jax.jit(lambda *operands: _send.bind(*operands, receive=receive))
    return send


class Post:
    def __init__(self, receive: Receiver) -> None:
        """`receive` gets a message's number and its arrays, on a thread of JAX's. Raises if this JAX cannot send."""
        trial = jax.vmap(_sender(lambda number, arrays: None), (None, 0))
        jax.jit(trial).lower(np.int32(0), np.zeros(1)).compile()
        self._send = _sender(receive)

    def send(self, number: int, arrays: Sequence[Any]) -> None:
        self._send(np.int32(number), *map(jax.lax.stop_gradient, arrays))


def can_send() -> bool:
    """Inside `shard_map` or `pmap` each device has values of its own, and no order holds among them."""
    return not jax.sharding.get_abstract_mesh().manual_axes
