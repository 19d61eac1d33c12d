"""Keeping Inductor from undoing a peak plan.

Recomputation does not depend on the gradient, so Inductor may fuse one layer's with
another's, and then holds both at once. It also keeps dead buffers for later reuse.
Both are turned off, only in graphs that the peak planner has marked.
"""

from typing import Any

from torch import fx
from torch._inductor.virtualized import V

from ..costs.flops import has_flop_formula
from ..graph.nodes import tangent_dependents


_MARK = "is_peak_planned"


def protect(*halves: fx.GraphModule) -> None:
    """Mark their inputs, whose metadata reaches Inductor."""
    for module in halves:
        for node in module.graph.find_nodes(op="placeholder"):
            node.meta[_MARK] = True


def is_protected(module: object) -> bool:
    if not isinstance(module, fx.GraphModule):
        return False
    return any(_MARK in n.meta for n in module.graph.find_nodes(op="placeholder"))


def bars_reuse() -> bool:
    return bool(_current_stages())


def bars_fusion(first: Any, second: Any) -> bool:
    """Say whether two of the scheduler's nodes lie in different stages."""
    if not (stages := _current_stages()):
        return False
    kernels = (*first.get_nodes(), *second.get_nodes())
    origins = (getattr(kernel.node, "origins", ()) for kernel in kernels)
    return len({max(stages.get(o, 0) for o in each) for each in origins if each}) > 1


def _current_stages() -> dict[fx.Node, int]:
    """Return the stages of the graph being compiled, or {} if it is not marked."""
    lowering: Any = V.graph
    if not hasattr(lowering, "peak_plan_stages"):
        is_marked = is_protected(lowering.module)
        lowering.peak_plan_stages = _stages(lowering.graph) if is_marked else {}
    return lowering.peak_plan_stages


def _stages(graph: fx.Graph) -> dict[fx.Node, int]:
    """Number each node by the bursts of recomputation that start before it."""
    stages = {}
    after_tangent = tangent_dependents(graph)
    stage, recomputing = 0, True
    for node in graph.nodes:
        if has_flop_formula(node):
            stage += not recomputing and node not in after_tangent
            recomputing = node not in after_tangent
        stages[node] = stage
    return stages
