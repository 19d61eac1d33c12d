"""The frontier of peak against recomputation for one joint graph."""

import re
from collections.abc import Callable

from torch import fx

from .._core.budget import StockChoice
from .._core.costs.model import CostModel
from .._core.graph.joint import JointGraph
from .._core.graph.sizes import Sizes
from .._core.peak import PeakPlanning
from .._core.planner.liveness import Plan
from .._core.reader import CannotModel, GraphReader
from .._core.rules.obligations import find_obligations
from .._patching.valuation import configured_estimator
from ..solver import dp_knapsack_sliding_hirschberg
from .frontier import Frontier, FrontierPoint, SavedTensor


def frontier_of(
    progress: Callable[[str], None], stock: StockChoice, joint: JointGraph
) -> Frontier:
    try:
        planning = PeakPlanning(
            joint,
            find_obligations(joint, forced_saves=True),
            CostModel(estimator=configured_estimator()),
            stock,
            dp_knapsack_sliding_hirschberg,
        )
    except CannotModel as cause:
        raise ValueError(f"explain() cannot model this step: {cause}") from None
    progress(f"planning {len(planning.reader.graph.ops)} ops")
    plans = planning.planner.frontier(progress)
    return Frontier(tuple(_point(planning.reader, plan) for plan in plans))


def _point(reader: GraphReader, plan: Plan) -> FrontierPoint:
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
        shape=tuple(Sizes().shape(node.meta["val"])),
        bytes=size,
    )
