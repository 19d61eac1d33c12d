"""Finding the matmuls whose results are much wider than their operands."""

import math
from collections.abc import Iterable, Iterator

from torch import fx

from ..graph.joint import JointGraph
from ..graph.nodes import is_view
from ..graph.ops import op_name
from ..graph.sizes import Sizes
from .layouts import factors, MATMULS


# How many times each widens at least, and its fewest rows. A graph shows no modules, so
# there a head must widen more than an MLP does, which the first number allows outside
# a model's blocks.
LONE_HEAD_WIDENING, HEAD_WIDENING, HEAD_ROWS = 4, 8, 64
_MLP_WIDENING, _MLP_ROWS = 2, 256
# More matmuls of one shape are layers, which recomputation holds one at a time.
_MOST_ALIKE = 8
_CASTS = ("aten::_to_copy", "prims::convert_element_type")


def heads_in(joint: JointGraph) -> list[fx.Node]:
    """Return those that may set a step's floor, with the largest result first."""
    return heads_among(filter(joint.in_forward, joint.graph.nodes), joint.sizes)


def heads_among(forward: Iterable[fx.Node], sizes: Sizes) -> list[fx.Node]:
    groups = _by_shape(forward, sizes)
    largest = max(map(math.prod, groups), default=0)
    return [
        node
        for shape, nodes in _widening(groups, sizes, HEAD_WIDENING, HEAD_ROWS)
        if 2 * math.prod(shape) >= largest and len(nodes) <= _MOST_ALIKE
        for node in nodes
    ]


def mlps_in(joint: JointGraph) -> list[fx.Node]:
    """Return the others, which are the floor only once all else is recomputed."""
    groups = _by_shape(filter(joint.in_forward, joint.graph.nodes), joint.sizes)
    found = _widening(groups, joint.sizes, _MLP_WIDENING, _MLP_ROWS)
    heads = set(heads_in(joint))
    return [node for _, nodes in found for node in nodes if node not in heads]


def inner_size(matmul: fx.Node, sizes: Sizes) -> int:
    return sizes.shape(factors(matmul)[0].meta["val"])[-1]


def _by_shape(
    nodes: Iterable[fx.Node], sizes: Sizes
) -> dict[tuple[int, ...], list[fx.Node]]:
    groups: dict[tuple[int, ...], list[fx.Node]] = {}
    for node in nodes:
        name = op_name(node)
        # Attention multiplies batches too, but by no weight.
        if name in MATMULS and (name != "aten::bmm" or _is_given(factors(node)[1])):
            groups.setdefault(tuple(sizes.shape(node.meta["val"])), []).append(node)
    return groups


def _widening(
    groups: dict[tuple[int, ...], list[fx.Node]], sizes: Sizes, times: int, rows: int
) -> Iterator[tuple[tuple[int, ...], list[fx.Node]]]:
    for shape in sorted(groups, key=math.prod, reverse=True):
        # An adapter widens too, but beside a matmul that does not.
        inner = max(inner_size(node, sizes) for node in groups[shape])
        if shape[-2] >= rows and shape[-1] >= times * inner:
            yield shape, groups[shape]


def _is_given(node: fx.Node) -> bool:
    while is_view(node) or op_name(node) in _CASTS:
        node = node.all_input_nodes[0]
    return node.op == "placeholder"
