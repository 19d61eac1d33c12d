"""What a node calls, and what it is made from."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx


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
    """Return the nodes that hold an op's results, since no tuple can be saved."""
    if not isinstance(node.meta.get("val"), (tuple, list, dict)):
        return [node] if node.meta.get("val") is not None else []
    parts = (user for user in node.users if user.target is operator.getitem)
    return [result for part in parts for result in results_of(part)]


def needed_by(roots: Iterable[fx.Node], available: Iterable[fx.Node]) -> set[fx.Node]:
    """Return the roots and all that they are made from, short of what is available."""
    known = set(available)
    needed: set[fx.Node] = set()
    pending = [node for node in roots if node.op != "output"]
    while pending:
        node = pending.pop()
        if node not in needed and node not in known:
            needed.add(node)
            pending += node.all_input_nodes
    return needed
