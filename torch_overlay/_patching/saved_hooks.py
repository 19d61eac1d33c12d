"""Keeping generators' states away from traced ``saved_tensors_hooks``.

Such hooks are written for activations, and may round or quantize what they are given.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from .._core.graph.halves import Halves
from .._core.rules.replay import saved_states


def inline_hooks(
    stock: Callable[..., None],
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    outputs: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    halves = Halves(forward, backward, outputs)
    stand_ins = {state: halves.withdraw(state) for state in saved_states(halves)}
    stock(forward, backward, outputs, *args, **kwargs)
    for state, stand_in in stand_ins.items():
        stand_in.replace_all_uses_with(halves.save(state))
        backward.graph.erase_node(stand_in)
    if stand_ins:
        halves.recompile()
