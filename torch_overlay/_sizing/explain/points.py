"""The frontier of peak against recomputation for one joint graph."""

import dataclasses
import re
from collections.abc import Callable, Iterable

from ..._graphs.costs.model import CostModel
from ..._graphs.graph.joint import JointGraph
from ..._graphs.graph.nodes import tensors_of
from ..._graphs.planner.liveness import forward_order, Plan
from ..._graphs.planner.op_graph import OpGraph
from ..._graphs.policy.budget import StockChoice
from ..._graphs.policy.choose import Policy
from ..._graphs.policy.limits import Limiter
from ..._graphs.policy.variants import Variant
from ..._graphs.prediction.reader import CannotModel, GraphReader
from ..._graphs.rewrites.own_costs import own_costs
from ..._graphs.rewrites.tiling import constraints_of
from ..._report.text import dotted_path
from ...solver import dp_knapsack_sliding_hirschberg
from .frontier import Frontier, FrontierPoint, HeldTensor, TracedWeight
from .tracing import Traced


def frontier_of(
    progress: Callable[[str], None],
    traced: Traced,
    stock: StockChoice,
    joint: JointGraph,
) -> Frontier:
    costs = dataclasses.replace(own_costs(), cpu_stands_for_gpu=traced.stands_in)

    try:
        variants = simulated_policy(stock, joint, costs).variants(joint, check="none")
    except CannotModel as cause:
        raise ValueError(f"explain() cannot model this step: {cause}") from None
    graph = variants.plain.planning.reader.graph
    progress(f"planning {len(graph.ops)} ops")
    points = tuple(
        _point(*each, graph.forward_cost) for each in variants.frontier(progress)
    )
    autocast = traced.autocast
    # An effect's token is among the gradients, and is empty.
    trained = (t for g in joint.gradients for t in tensors_of(g) if t.numel())
    return Frontier(
        points=points,
        device=traced.device,
        backend=traced.backend,
        autocast=_name_of(autocast) if autocast else None,
        weight_bytes=joint.sizes.total_bytes(joint.inputs),
        trained=tuple(TracedWeight(tuple(w.shape), _name_of(w.dtype)) for w in trained),
        tiling=variants.lowest().description or variants.refusal,
    )


def simulated_policy(stock: StockChoice, joint: JointGraph, costs: CostModel) -> Policy:
    solve = dp_knapsack_sliding_hirschberg
    return Policy(Limiter(joint, constraints_of(joint), 1, stock, costs, solve))


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _point(variant: Variant, plan: Plan, forward_cost: float) -> FrontierPoint:
    reader = variant.planning.reader
    at_peak = _describe(reader, _live_at_peak(reader.graph, plan))
    if (scratch := plan.peak - sum(tensor.bytes for tensor in at_peak)) > 0:
        at_peak += (HeldTensor("(within the op)", "scratch", (), scratch),)
    return FrontierPoint(
        peak=plan.peak,
        recomputed=variant.cost(plan) / (forward_cost or 1),
        saved=_describe(reader, plan.saved),
        memory=tuple(plan.memory),
        backward_begins=plan.backward_begins,
        at_peak=at_peak,
        is_tiled=variant.is_tiled,
    )


def _live_at_peak(graph: OpGraph, plan: Plan) -> list[int]:
    """Return the tensors held at the plan's fullest moment."""
    now = plan.fullest
    forward = forward_order(graph, plan.saved)
    not_rebuilt = graph.fused_in_backward | plan.saved
    live = []
    for moment, index in enumerate((forward + plan.backward)[: now + 1]):
        for tensor in graph.ops[index].makes:
            if moment >= len(forward):
                is_held = tensor not in not_rebuilt
                until = plan.backward_until[tensor]
            elif tensor in plan.saved and tensor not in graph.outputs:
                is_held, until = True, plan.backward_until[tensor]
            else:
                is_held = tensor not in graph.fused_in_forward
                until = plan.forward_until[tensor]
            if is_held and until >= now:
                live.append(tensor)
    return live


def _describe(reader: GraphReader, tensors: Iterable[int]) -> tuple[HeldTensor, ...]:
    sizes = reader.graph.sizes
    known = (t for t in tensors if t in reader.origins)
    return tuple(_held(reader, t) for t in sorted(known, key=lambda t: (-sizes[t], t)))


def _held(reader: GraphReader, tensor: int) -> HeldTensor:
    node, value = reader.origins[tensor]
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    # Dynamo's path starts at a variable, as in L['model'], or at a closure's cell.
    path = list(stack.values())[-1][0] if stack else ""
    module = dotted_path(re.sub(r"^.*cell_contents|^\w+\['\w+'\]", "", path))
    op = str(getattr(node.target, "_overloadpacket", node.target)).removeprefix("aten.")
    if node.op == "placeholder":
        op = "copy of an input" if tensor in reader.graph.copies else "tangent"
    elif tensor in reader.graph.gradients:
        module, op = "(weights)", "gradient"
    return HeldTensor(
        module or "(top level)", op, tuple(value.shape), reader.graph.sizes[tensor]
    )
