"""The frontier of peak against recomputation for one joint graph."""

import re
from collections.abc import Callable

from torch import fx

from .._planner.liveness import Plan
from .._report.frontier import Frontier, FrontierPoint, SavedTensor
from ..solver import dp_knapsack_sliding_hirschberg
from .budget_plan import Chooser
from .peak_plan import make_planner
from .planning import Planning
from .step_graph import CannotModel, StepReader
from .tensors import traced_size


def frontier_of(
    progress: Callable[[str], None], stock: Chooser, plan: Planning
) -> Frontier:
    try:
        reader, planner = make_planner(stock, plan, dp_knapsack_sliding_hirschberg)
    except CannotModel as cause:
        raise ValueError(f"explain() cannot model this step: {cause}") from None
    progress(f"planning {len(reader.graph.ops)} ops")
    return Frontier(tuple(_point(reader, each) for each in planner.frontier(progress)))


def _point(reader: StepReader, plan: Plan) -> FrontierPoint:
    graph = reader.graph
    largest_first = sorted(
        plan.saved, key=lambda tensor: (-graph.sizes[tensor], tensor)
    )
    return FrontierPoint(
        peak=plan.peak,
        recomputed=plan.cost / (graph.forward_cost or 1),
        saved=tuple(_describe(reader.owners[t], graph.sizes[t]) for t in largest_first),
        memory=tuple(plan.memory),
        backward_begins=plan.backward_begins,
    )


def _describe(node: fx.Node, size: int) -> SavedTensor:
    op = node.all_input_nodes[0] if node.name.startswith("getitem") else node
    stack = list((op.meta.get("nn_module_stack") or {}).values())
    # Dynamo's path starts at a variable, as in L['model']._modules['blocks'][0].up,
    # or at a closure's cell.
    path = stack[-1][0] if stack else ""
    words = re.findall(r"\w+", re.sub(r"^.*cell_contents|^\w+\['\w+'\]", "", path))
    names = [word for word in words if word not in ("_modules", "slice", "None")]
    return SavedTensor(
        module=".".join(names) or "(top level)",
        op=str(getattr(op.target, "_overloadpacket", op.target)).removeprefix("aten."),
        shape=tuple(map(traced_size, node.meta["val"].shape)),
        bytes=size,
    )
