"""How long ops take, in the backward too, where the planner has no need to know."""

from typing import Any

import torch
from torch import fx

from .._graphs.costs.flops import flops_of, OWN_FORMULAS
from .._graphs.costs.fusion import fused_nodes
from .._graphs.costs.model import CostModel
from .._graphs.costs.timing import Fused, overhead_time, time_of
from .._graphs.graph.joint import JointGraph
from .._graphs.graph.nodes import is_view
from .._graphs.graph.ops import argument, op_name
from .._graphs.graph.sizes import Sizes


# Attention's backward has five matmuls to its forward's two.
_ATTENTION_BACKWARD = 2.5


def is_gpu(costs: CostModel) -> bool:
    return costs.is_gpu(torch.device("cpu"))


def eager_time(node: fx.Node, costs: CostModel) -> int:
    if "empty" in op_name(node):
        return 0
    return _time(node, Sizes(), {}, is_gpu(costs))


def graph_time(joint: JointGraph, costs: CostModel) -> int:
    """Return the time of both halves, with nothing recomputed."""
    fused = fused_nodes(joint, lambda _: True) if costs.inductor else {}
    on_gpu = costs.is_gpu(joint.limited_devices[0])
    nodes = (n for n in joint.graph.nodes if op_name(n).startswith(("aten", "prims")))
    kernels = (node for node in nodes if not is_view(node) and node not in fused)
    return sum(_time(node, joint.sizes, fused, on_gpu) for node in kernels)


def _time(node: fx.Node, sizes: Sizes, fused: Fused, on_gpu: bool) -> int:
    """A GPU runs one kernel while the host starts the next."""
    time = time_of(node, _flops(node, sizes), sizes, fused, on_gpu)
    launch = overhead_time(1, 0, on_gpu)
    return max(time, launch) if on_gpu else time + launch


def _flops(node: fx.Node, sizes: Sizes) -> int:
    name = op_name(node)
    if not (name.startswith("aten::_scaled_dot_product") and "backward" in name):
        return flops_of(node, sizes)
    operands: Any = (argument(node, each) for each in ("query", "key", "value"))
    _, formula = OWN_FORMULAS[name.removesuffix("_backward")]
    forward = formula(*(sizes.shape(each.meta["val"]) for each in operands))
    return int(_ATTENTION_BACKWARD * forward)
