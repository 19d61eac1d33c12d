"""Which tensors Inductor will probably never allocate.

It writes an element-wise op into the kernels that read it. The result then takes no
room, but its operands live until the last of those kernels. This guides the search;
a dry run of Inductor has the last word.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import fx

from ..graph.joint import JointGraph
from ..graph.nodes import base_of, is_view
from ..graph.ops import op_name
from .flops import has_flop_formula


_ELEMENT_WISE = {
    *("aten::_to_copy", "aten::clone", "aten::constant_pad_nd", "aten::copy"),
    *("aten::embedding", "aten::flip", "aten::full", "aten::gather", "aten::index"),
    *("aten::repeat", "aten::scalar_tensor", "aten::select_scatter"),
    *("aten::slice_scatter", "aten::_unsafe_index", "aten::where", "prims::rev"),
    *("prims::convert_element_type", "prims::inductor_random", "prims::iota"),
    *("prims::inductor_lookup_seed", "prims::inductor_randint", "prims::fma"),
}
# Inductor has a lowering for these, which calls PyTorch's kernel.
_EXTERNAL = ("aten::convolution", "aten::sort", "aten::topk", "higher_order::")
# Inductor's defaults: how many buffers an expression may read before it gets its own,
# if several ops use it and if one does.
_MOST_SHARED_READS, _MOST_READS = 4, 8


def is_generated(node: fx.Node) -> bool:
    """Say whether Inductor writes this op's kernel, and calls none of PyTorch's."""
    # Imported here, since it takes seconds and other backends do without it.
    from torch._inductor.lowering import fallbacks, lowerings

    if node.target in fallbacks or op_name(node).startswith(_EXTERNAL):
        return False
    return node.target in lowerings and not has_flop_formula(node)


def fused_nodes(
    joint: JointGraph, runs: Callable[[fx.Node], bool]
) -> dict[fx.Node, set[fx.Node]]:
    """Return the nodes that take no room in a graph of the nodes that ``runs``.

    Each comes with the buffers that it is computed from.
    """
    return fused_among(filter(runs, joint.graph.nodes), runs)


def fused_among(
    nodes: Iterable[fx.Node], runs: Callable[[fx.Node], bool]
) -> dict[fx.Node, set[fx.Node]]:
    reads: dict[fx.Node, set[fx.Node]] = {}
    for node in filter(_is_element_wise, nodes):
        readers = {each for each in _readers(node) if runs(each) or each.op == "output"}
        if not all(map(is_generated, readers)):
            continue
        sources = (base_of(each) for each in node.all_input_nodes)
        buffers = set().union(*(reads.get(source, {source}) for source in sources))
        if len(buffers) <= (_MOST_SHARED_READS if len(readers) > 1 else _MOST_READS):
            reads[node] = buffers
    return reads


def _is_element_wise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or op_name(node) in _ELEMENT_WISE


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if is_view(user) and op_name(user) != "aten::copy_":
            yield from _readers(user)
        elif not op_name(user).startswith("aten::sym_"):
            yield user
