"""Telling which ops draw random numbers, and what to save so that they draw once."""

from collections.abc import Callable

import torch
from torch import fx

from ..graph.ops import argument, op_name, results_of, subgraphs_of


def is_seeded(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_random(node: fx.Node) -> bool:
    # Attention carries the tag even with no dropout, and flash-attn's op lacks it.
    probability = argument(node, "dropout_p") or node.kwargs.get("dropout_p")
    if is_seeded(node):
        is_builtin = op_name(node).startswith("aten::")
        return not (is_builtin and argument(node, "dropout_p") == 0)
    if probability:
        return True
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    wrapped = (getattr(each, "tags", ()) for each in node.args)
    return any(torch.Tag.nondeterministic_seeded in tags for tags in wrapped) or any(
        is_random(inner) for graph in subgraphs_of(node) for inner in graph.nodes
    )


def smallest_record(
    node: fx.Node,
    in_forward: Callable[[fx.Node], bool],
    bytes_of: Callable[[list[fx.Node]], int],
) -> list[fx.Node]:
    """Return the op's results, or a smaller tensor, such as a mask, made from them."""
    best = results_of(node)
    while len(node.users) == 1:
        (user,) = node.users
        is_tensor = isinstance(user.meta.get("val"), torch.Tensor)
        if not is_tensor or not in_forward(user):
            break
        if bytes_of([user]) < bytes_of(best):
            best = [user]
        if len(user.all_input_nodes) > 1:
            break
        node = user
    return best
