"""Triton kernels and other libraries' ops, in Dynamo's trace of a block."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)

from .._graphs.graph.ops import subgraphs_of
from .._graphs.kernels.kernel_access import access_of
from .._graphs.kernels.kernel_walk import kernel_within
from .._ways.op_facts import facts_of, OpFacts


def is_a_launch(node: fx.Node) -> bool:
    return node.target is triton_kernel_wrapper_mutation


def wraps_a_kernel(node: fx.Node) -> bool:
    """Such a Function gives a kernel its derivative, and reads no script's state."""
    graphs = subgraphs_of(node) if is_a_function(node) else ()
    inner = (each for graph in graphs for each in graph.nodes)
    return any(is_a_launch(each) or _foreign_ops_at(each) for each in inner)


def why_not_run_again(graph: fx.Graph, is_checkpointed: bool) -> str:
    """A plan may run any part of the forward twice. Ask if no tape has judged that."""
    for node in _in_the_forward(graph):
        if is_a_launch(node):
            kernel = _kernel_at(node)
            if not (access := access_of(kernel)).is_known or access.has_atomics:
                return f"a second run of {kernel.fn.__name__} may give other values"
        for facts in _foreign_ops_at(node):
            is_known = facts.is_pure or (facts.has_a_fake and not facts.may_exchange)
            if not (is_known or is_checkpointed):
                return f"no eager call has shown that {facts.name} can run twice"
    return ""


def only_moves_bytes(node: fx.Node) -> bool:
    """True of a launch with no product of matrices, whose time the planner knows."""
    return "kernel_idx" in node.kwargs and not access_of(_kernel_at(node)).multiplies


def _kernel_at(node: fx.Node) -> Any:
    index: Any = node.kwargs["kernel_idx"]
    return kernel_within(kernel_side_table.get_kernel(index))


def _in_the_forward(graph: fx.Graph) -> Iterator[fx.Node]:
    for node in graph.nodes:
        yield node
        inner = subgraphs_of(node) if node.op == "call_function" else []
        for each in inner[: 1 if is_a_function(node) else None]:
            yield from _in_the_forward(each)


def is_a_function(node: fx.Node) -> bool:
    return node.name.startswith("autograd_function")


def _foreign_ops_at(node: fx.Node) -> list[OpFacts]:
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverloadPacket):
        ops = [getattr(target, each) for each in target.overloads()]
    else:
        ops = [target] if isinstance(target, torch._ops.OpOverload) else []
    own = (
        each for each in ops if each.namespace not in ("aten", "prims", "torch_overlay")
    )
    return [facts for facts in map(facts_of, own) if facts.is_foreign]
