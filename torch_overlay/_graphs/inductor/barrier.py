"""Keeping Inductor from undoing a peak plan.

Recomputation does not depend on the gradient, so Inductor may fuse one layer's with
another's, and then holds both at once. It also keeps dead buffers for later reuse.
Both are turned off, only in graphs that the peak planner has marked.
"""

from typing import Any, NamedTuple

from torch import fx
from torch._inductor.virtualized import V

from ..costs.flops import has_flop_formula
from ..graph.nodes import tangent_dependents


_MARK = "is_peak_planned"


class _Layout(NamedTuple):
    stages: dict[fx.Node, int]  # empty if the graph is not marked
    after_tangent: set[fx.Node]
    rebuilt: set[fx.Node]  # from a costly op that runs again, and from no gradient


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
    return bool(_current_layout().stages)


def bars_fusion(first: Any, second: Any) -> bool:
    """Say whether two of the scheduler's nodes must stay two kernels."""
    layout = _current_layout()
    if not layout.stages:
        return False
    origins = _origins(first) + _origins(second)
    if len({max(layout.stages.get(o, 0) for o in each) for each in origins}) > 1:
        return True
    return _holds_both_results(first, second, layout)


def _holds_both_results(first: Any, second: Any, layout: _Layout) -> bool:
    """Say whether fusing would keep a recomputed activation beside two gradients.

    Unfused, it is used and freed before they are made. CPU kernels write over their
    operands, so this matters only on a GPU.
    """
    device = first.get_device()
    if device is None or device.type == "cpu":
        return False
    if first.get_operation_names() & second.ancestors:
        return False

    def reads(node: Any, nodes: set[fx.Node]) -> bool:
        return any(not nodes.isdisjoint(each) for each in _origins(node))

    return any(
        reads(one, layout.after_tangent)
        and reads(other, layout.rebuilt)
        and not reads(other, layout.after_tangent)
        for one, other in ((first, second), (second, first))
    )


def _origins(node: Any) -> list[Any]:
    found = (getattr(kernel.node, "origins", ()) for kernel in node.get_nodes())
    return list(filter(None, found))


def _current_layout() -> _Layout:
    lowering: Any = V.graph
    if not hasattr(lowering, "peak_plan_layout"):
        is_marked = is_protected(lowering.module)
        lowering.peak_plan_layout = _layout(lowering.graph if is_marked else fx.Graph())
    return lowering.peak_plan_layout


def _layout(graph: fx.Graph) -> _Layout:
    """A node's stage counts the bursts of recomputation that start before it."""
    layout = _Layout({}, tangent_dependents(graph), set())
    stage, recomputing = 0, True
    for node in graph.nodes:
        is_costly, is_early = has_flop_formula(node), node not in layout.after_tangent
        if is_costly:
            stage += is_early and not recomputing
            recomputing = is_early
        layout.stages[node] = stage
        if is_early and (is_costly or layout.rebuilt & set(node.all_input_nodes)):
            layout.rebuilt.add(node)
    return layout
