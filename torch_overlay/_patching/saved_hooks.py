"""Keeping generators' states away from traced ``saved_tensors_hooks``.

Such hooks are written for activations, and may round or quantize what they are given.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .._graphs.graph.halves import Halves
from .._graphs.rules.replay import STATE_MARK


def inline_hooks(
    stock: Callable[..., None],
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    outputs: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    halves = Halves(forward, backward, outputs)
    states = [node for node in halves.saved() if STATE_MARK in node.meta]
    stand_ins = {state: _withdraw(halves, state) for state in states}
    stock(forward, backward, outputs, *args, **kwargs)
    for state, stand_in in stand_ins.items():
        stand_in.replace_all_uses_with(halves.save(state))
        backward.graph.erase_node(stand_in)
    if stand_ins:
        halves.recompile()


def _withdraw(halves: Halves, node: fx.Node) -> fx.Node:
    """Stop saving a tensor. Return the node that stands in for it meanwhile."""
    halves.splice(halves.returned.index(node, halves.outputs), 1)
    graph, placeholder = halves.backward.graph, halves.placeholder_of(node)
    # A replay whose result nothing needs has been removed by now.
    (output,) = graph.find_nodes(op="output")
    with graph.inserting_before(next(iter(placeholder.users), output)):
        stand_in = graph.call_function(torch.ops.aten.empty.memory_format, ([0],))
    placeholder.replace_all_uses_with(stand_in)
    graph.erase_node(placeholder)
    return stand_in
