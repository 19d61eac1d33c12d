"""Keeping Inductor from undoing a peak plan.

Recomputation does not depend on the gradient, so Inductor may fuse one layer's with
another's, and then holds both at once. It also keeps dead buffers for later reuse.
Both are turned off, only in graphs that the peak planner has marked.
"""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._inductor.virtualized import NullHandler, V

from .._planner.graph import StepGraph
from .._planner.margin import Margin
from . import seams
from .rebinding import inductor_rebindings
from .source import source_digest
from .valuation import has_flop_formula


_MARK = "torch_overlay_peak_planned"


def is_compiling() -> bool:
    # The partitioner is not told who called it, but only Inductor sets this.
    return not isinstance(V.fake_mode, NullHandler)


def margin(graph: StepGraph) -> Margin:
    """A fused kernel holds its operands and results at once, which costs a few tensors.

    docs/results/peak.md has the measurements behind these numbers.
    """
    if not is_compiling():
        return Margin()
    sizes = (s for tensor, s in enumerate(graph.sizes) if tensor not in graph.gradients)
    return Margin(percent=5, fixed_bytes=4 * max(sizes, default=0), most_percent=30)


def protect(joint: fx.Graph) -> None:
    """Mark a graph's inputs, whose metadata reaches Inductor, and hook Inductor."""
    seams.check(seams.INDUCTOR)
    # Imported here, since they take seconds and other backends do without them.
    from torch._inductor.codecache import FxGraphHashDetails
    from torch._inductor.codegen.wrapper import MemoryPlanningState
    from torch._inductor.scheduler import Scheduler

    wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
        (Scheduler, "can_fuse"): _can_fuse,
        (MemoryPlanningState, "push"): _keep_for_reuse,
        (FxGraphHashDetails, "__init__"): _extend_key,
    }
    inductor_rebindings.switch_to(inductor_rebindings.wrapped(wrappers))
    for node in joint.find_nodes(op="placeholder"):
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
    after_tangent: set[fx.Node] = set()
    stage, recomputing = 0, True
    for node in graph.nodes:
        if "tangents" in node.name or after_tangent & {*node.all_input_nodes}:
            after_tangent.add(node)
        if has_flop_formula(node):
            stage += not recomputing and node not in after_tangent
            recomputing = node not in after_tangent
        stages[node] = stage
    return stages


def _can_fuse(
    stock: Callable[..., bool], scheduler: Any, *args: Any, **kwargs: Any
) -> bool:
    if stages := _current_stages():
        kernels = (kernel for node in args[:2] for kernel in node.get_nodes())
        origins = (getattr(kernel.node, "origins", ()) for kernel in kernels)
        if len({max(stages.get(o, 0) for o in each) for each in origins if each}) > 1:
            return False
    return stock(scheduler, *args, **kwargs)


def _keep_for_reuse(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not _current_stages():
        stock(*args, **kwargs)


def _extend_key(
    stock: Callable[..., None], details: Any, gm: Any, *args: Any, **kwargs: Any
) -> None:
    stock(details, gm, *args, **kwargs)
    if isinstance(gm, fx.GraphModule) and _is_marked(gm.graph):
        details.torch_overlay_peak_planned = source_digest()
