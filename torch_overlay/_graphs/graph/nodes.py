"""What a node holds, and which half it belongs to."""

import operator

import torch
from torch import fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from .ops import op_name


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_view(node: fx.Node) -> bool:
    """Say whether a node's result lies in the storage of its first operand."""
    # The schema decides, since passes such as CSE leave the traced storages stale.
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    results = node.target._schema.returns
    return op_name(node) == "aten::_unsafe_view" or any(r.alias_info for r in results)


def base_of(node: fx.Node) -> fx.Node:
    """Return the node that owns the storage of this one."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def tangent_dependents(graph: fx.Graph) -> set[fx.Node]:
    """Return the tangents, which are the outputs' gradients, and all made from them."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_tangent = node.op == "placeholder" and "tangents" in str(node.target)
        if is_tangent or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def was_traced_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_checkpointed(node: fx.Node) -> bool:
    """Say whether the user's own checkpoint asks for this node to be recomputed."""
    policies = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    return node.meta.get("recompute") in policies
