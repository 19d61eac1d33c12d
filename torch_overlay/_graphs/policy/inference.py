"""Tiling a graph that has no backward, and so nothing to save or to recompute."""

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

from torch import fx, Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from ..costs.model import CostModel
from ..graph.joint import JointGraph
from ..graph.nodes import base_of, is_view, tensors_of
from ..graph.sizes import Sizes
from ..rewrites.editor import CannotTile
from ..rewrites.tiling import tiled, TileOptions


# Tiles cost little here, since they have no totals to add to.
_TILE_SHARE, _WORTHWHILE = 0.25, 0.9
# One compile serves any batch, so a dynamic size is taken to be this large at least.
_LARGE_SIZE = 256


class Outcome(NamedTuple):
    graph: fx.Graph | None  # None to keep the one that was traced
    peak: int
    description: str


@dataclasses.dataclass
class _AllForward:
    """Stands for the partitioner's ``NodeInfo``."""

    inputs: list[fx.Node]
    _required_fw_nodes: set[fx.Node] = dataclasses.field(default_factory=set)
    required_bw_nodes: set[fx.Node] = dataclasses.field(default_factory=set)
    fw_order: Any = None

    def is_required_fw(self, node: fx.Node) -> bool:
        return True


def within(graph: fx.Graph, room: int, costs: CostModel) -> Outcome:
    """Tile its heads if it may pass the room, and its MLPs too if it still may."""
    inputs = graph.find_nodes(op="placeholder")
    count = len(tree_leaves(graph.find_nodes(op="output")[0].args))
    joint = JointGraph(graph, _AllForward(inputs), count)
    sizes: Any = (size for n in inputs for t in tensors_of(n) for size in t.shape)
    large = {
        size.node.expr: max(joint.sizes.of(size), _LARGE_SIZE)
        for size in sizes
        if free_symbols(size) and size.node.expr.is_Symbol
    }
    joint = dataclasses.replace(joint, sizes=Sizes(large))
    best = Outcome(None, _peak(joint, costs), "")
    for mlps in (False, True):
        if best.peak <= room and (mlps or not large):
            break
        options = TileOptions(int(_TILE_SHARE * room), False, mlps, fits_bytes=True)
        try:
            made = tiled(joint, options, costs)
        except CannotTile as cause:
            best = best._replace(description=best.description or str(cause))
            continue
        peak = _peak(made.joint, costs)
        # With dynamic sizes, a tile may be as large as the batch that is planned for.
        is_lower = peak < _WORTHWHILE * best.peak
        if is_lower or (large and not mlps and not _returns_most(joint, best.peak)):
            best = Outcome(made.joint.graph, peak, made.description)
    return best


def _returns_most(joint: JointGraph, peak: int) -> bool:
    return joint.sizes.total_bytes(joint.outputs) > _WORTHWHILE * peak


def _peak(joint: JointGraph, costs: CostModel) -> int:
    """Return the most bytes that it holds beyond its inputs, run op by op."""
    nodes = [node for node in joint.graph.nodes if node.op != "placeholder"]
    last = {base_of(each): node for node in nodes for each in node.all_input_nodes}
    freed: Counter[fx.Node] = Counter()
    live = most = 0
    for node in nodes:
        if node.op == "call_function" and not is_view(node):
            # A tuple's tensors are counted as they are taken out of it.
            is_whole = isinstance(node.meta.get("val"), Tensor)
            size = joint.sizes.total_bytes([node])
            most = max(most, live + size + costs.scratch_bytes(node, joint.sizes))
            live += size * is_whole
            freed[last.get(node, node)] += size * is_whole
        live -= freed[node]
    return most
