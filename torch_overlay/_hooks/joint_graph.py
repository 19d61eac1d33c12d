"""Questions about the joint forward and backward graph."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .tensors import storages_of


def op_name(node: fx.Node) -> str:
    """Return ``aten::mm`` for any overload of it, and nothing for a Python function."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.name
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return f"higher_order::{node.target.name()}"
    return ""


def argument(node: fx.Node, name: str) -> Any:
    """Return an op's argument by its name in the schema, or None if it has no such."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    for position, parameter in enumerate(node.target._schema.arguments):
        if parameter.name == name:
            given = node.args[position : position + 1]
            return given[0] if given else node.kwargs.get(name, parameter.default_value)
    return None


def subgraphs_of(node: fx.Node) -> list[fx.Graph]:
    attributes = (
        operator.attrgetter(str(source.target))(node.graph.owning_module)
        for source in node.all_input_nodes
        if source.op == "get_attr"
    )
    return [each.graph for each in attributes if isinstance(each, fx.GraphModule)]


def results_of(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that hold an op's results, since a tuple cannot be saved."""
    if not isinstance(node.meta.get("val"), (tuple, list)):
        return [node] if node.meta.get("val") is not None else []
    parts = (user for user in node.users if user.target is operator.getitem)
    return [result for part in parts for result in results_of(part)]


def is_view(node: fx.Node) -> bool:
    return bool(storages_of([node]).keys() & storages_of(node.all_input_nodes).keys())


def was_traced_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_checkpointed(node: fx.Node) -> bool:
    """Say whether the user's own checkpoint asks for this node to be recomputed."""
    policies = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    return node.meta.get("recompute") in policies


def backward_nodes(node_info: Any, saved: Iterable[fx.Node]) -> set[fx.Node]:
    """Return the nodes that the backward needs and that are not in ``saved``."""
    available = set(saved)
    needed: set[fx.Node] = set()
    pending = [node for node in node_info.required_bw_nodes if node.op != "output"]
    while pending:
        node = pending.pop()
        if node not in needed and node not in available:
            needed.add(node)
            pending += node.all_input_nodes
    return needed
