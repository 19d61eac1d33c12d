"""Adding each gradient to its parameter's as soon as a backward has made it.

A compiled backward returns its gradients all at once, beside the old ones. The op here
hands one to the ``take_gradient`` of the running autograd node. If that adds it, the
result is a zero that needs no memory. Otherwise it is a copy. Either way the sum is
right, and the compiler may treat the op as it does any other.
"""

import dataclasses
from collections.abc import Iterable, Set
from itertools import accumulate
from typing import Any

import torch
from torch import fx, Tensor

from ..costs.flops import has_flop_formula
from ..graph.joint import JointGraph
from ..graph.sizes import is_dense


NAME = "torch_overlay::accumulate"

# The smallest gradients are not worth a call each, up to this share of all the bytes.
_NEGLIGIBLE_SHARE = 0.01


@torch.library.custom_op(
    NAME,
    mutates_args=(),
    schema="(Tensor gradient, int[] strides, int edge, int edges) -> Tensor",
)
def _accumulate(gradient: Tensor, strides: list[int], edge: int, edges: int) -> Tensor:
    node = torch._C._current_autograd_node()
    take = getattr(node, "take_gradient", None)
    if take is None or not take(node, gradient, edge, edges):
        return _laid_out(gradient, strides).copy_(gradient)
    zero = torch._efficientzerotensor(
        gradient.numel(), dtype=gradient.dtype, device=gradient.device
    )
    return zero.as_strided(gradient.shape, strides)


def _laid_out(gradient: Tensor, strides: list[int], *edges: int) -> Tensor:
    return gradient.new_empty_strided(gradient.shape, strides)


_accumulate.register_fake(_laid_out)
OP = torch.ops.torch_overlay.accumulate.default


def with_accumulation(joint: JointGraph, leaves: Set[fx.Node]) -> JointGraph:
    """Edit the graph so that it adds the gradients of these inputs in place."""
    graph, info = joint.graph, joint.node_info
    output = graph.find_nodes(op="output")[0]
    returned = list(output.args[0])
    # An autograd node has an edge for each input that is a tensor.
    edges = list(accumulate(_are_tensors(joint.inputs), initial=0))
    for position in _worth_adding(joint, leaves):
        gradient = returned[joint.output_count + position]
        leaf = joint.inputs[position].meta["val"]
        operands = gradient, list(leaf.stride()), edges[position], edges[-1]
        with graph.inserting_after(gradient):
            added: Any = graph.call_function(OP, operands)
        with leaf.fake_mode:
            added.meta["val"] = _laid_out(gradient.meta["val"], operands[1])
        added.dist_from_bw = 0
        info.required_bw_nodes.add(added)
        getattr(info, "tangents_closure", set()).add(added)
        returned[joint.output_count + position] = added
    output.args = (returned,)
    return dataclasses.replace(joint)  # without what it remembers of the old graph


def has_accumulation(joint: JointGraph) -> bool:
    return bool(joint.graph.find_nodes(op="call_function", target=OP))


def _worth_adding(joint: JointGraph, leaves: Set[fx.Node]) -> list[int]:
    """Return the positions of the inputs whose gradients are worth adding early."""
    order = {node: position for position, node in enumerate(joint.graph.nodes)}
    # What comes after the last costly op is returned at once anyway.
    end = max((order[node] for node in order if has_flop_formula(node)), default=0)
    sizes = {
        position: leaf.meta["val"].nbytes
        for position, leaf in enumerate(joint.inputs)
        if leaf in leaves and (gradient := joint.gradient_of.get(leaf))
        if gradient in joint.after_tangent and order[gradient] < end
        if all(_is_plain(each.meta["val"]) for each in (leaf, gradient))
        if is_dense(leaf.meta["val"].shape, leaf.meta["val"].stride())
    }
    rising = sorted(sizes, key=sizes.__getitem__)
    negligible = _NEGLIGIBLE_SHARE * sum(sizes.values())
    totals = accumulate(sizes[position] for position in rising)
    return sorted(p for p, total in zip(rising, totals) if total > negligible)


def _is_plain(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return all(isinstance(size, int) for size in tensor.shape)


def _are_tensors(nodes: Iterable[fx.Node]) -> list[bool]:
    return [isinstance(node.meta.get("val"), Tensor) for node in nodes]
