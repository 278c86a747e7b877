"""MindSpore's part of `seed_all`."""

import mindspore

from .._messages import say


def seed(number: int, is_deterministic: bool, removes_dropout: bool) -> None:
    mindspore.set_seed(number)
    if is_deterministic:
        mindspore.set_deterministic(True)
    if removes_dropout:
        say("seed_all's rm_dropout has no effect in MindSpore; call set_train(False) on the model")
