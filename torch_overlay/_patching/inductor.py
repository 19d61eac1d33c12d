"""Keeping Inductor from undoing a peak plan.

Recomputation does not depend on the gradient, so Inductor may fuse one layer's with
another's, and then holds both at once. It also keeps dead buffers for later reuse.
Both are turned off, only in graphs that the peak planner has marked.
"""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.virtualized import NullHandler, V

from .._core.costs.flops import has_flop_formula
from .._core.costs.lowered import is_offered_gradient
from .._core.graph.halves import Halves
from .._core.graph.nodes import tangent_dependents
from .._core.rules.inputs import users_snapshots
from .source import source_digest


_MARK = "torch_overlay_peak_planned"


def is_compiling() -> bool:
    # The partitioner is not told who called it, but only Inductor sets this.
    return not isinstance(V.fake_mode, NullHandler)


def uses_cuda_graphs() -> bool:
    return is_compiling() and config.triton.cudagraphs


def keep_snapshots(stock: Callable[[fx.Graph], None], graph: fx.Graph) -> None:
    """Hide the user's clones from the pass that would read their sources instead."""
    inputs = graph.find_nodes(op="placeholder")
    is_joint = any("tangents" in node.name for node in inputs)
    targets = {node: node.target for node in users_snapshots(graph)} if is_joint else {}
    try:
        for node in targets:
            node.target = keep_snapshots  # anything that the pass does not know
        stock(graph)
    finally:
        for node, target in targets.items():
            node.target = target


def protect(halves: Halves) -> None:
    """Mark the inputs of both halves, since their metadata reaches Inductor."""
    for module in (halves.forward, halves.backward):
        for node in module.graph.find_nodes(op="placeholder"):
            node.meta[_MARK] = True


def _is_marked(graph: fx.Graph) -> bool:
    return any(_MARK in node.meta for node in graph.find_nodes(op="placeholder"))


def _current_stages() -> dict[fx.Node, int]:
    """Return the stages of the graph being compiled, or {} if it is not marked."""
    lowering: Any = V.graph
    if not hasattr(lowering, "torch_overlay_stages"):
        graph = lowering.graph
        lowering.torch_overlay_stages = _stages(graph) if _is_marked(graph) else {}
    return lowering.torch_overlay_stages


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


def can_fuse(
    stock: Callable[..., bool], scheduler: Any, *args: Any, **kwargs: Any
) -> bool:
    if stages := _current_stages():
        kernels = (kernel for node in args[:2] for kernel in node.get_nodes())
        origins = (getattr(kernel.node, "origins", ()) for kernel in kernels)
        if len({max(stages.get(o, 0) for o in each) for each in origins if each}) > 1:
            return False
    return stock(scheduler, *args, **kwargs)


def keep_for_reuse(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not _current_stages():
        stock(*args, **kwargs)


def buffer_sizes(
    stock: Callable[..., dict[str, Any]], name_to_buf: dict[str, Any]
) -> dict[str, Any]:
    """Inductor orders kernels by these, and should see that an offer frees memory."""
    sizes = stock(name_to_buf)
    offered = (n for n, each in name_to_buf.items() if is_offered_gradient(each.node))
    return sizes | dict.fromkeys(offered, (0, 0))


def extend_key(
    stock: Callable[..., None], details: Any, gm: Any, *args: Any, **kwargs: Any
) -> None:
    stock(details, gm, *args, **kwargs)
    if isinstance(gm, fx.GraphModule) and _is_marked(gm.graph):
        details.torch_overlay_peak_planned = source_digest()
