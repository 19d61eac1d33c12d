"""The peak planner's plan for a joint graph."""

import math

from torch import fx
from torch._inductor.virtualized import NullHandler, V

from .._options import Options
from .._planner.liveness import Plan, simulate
from .._planner.search import Planner
from .._report.text import format_bytes
from . import budget_plan
from .dispatch import counted_solver
from .planning import Planning
from .step_graph import CannotModel, StepReader
from .valuation import RerunCosts


# Inductor fuses and reorders after the partition, so its peak can pass the simulated
# one. docs/peak-memory.md gives the measurements behind this allowance.
INDUCTOR_MARGIN = 1.0


def make_planner(
    stock: budget_plan.Chooser, plan: Planning
) -> tuple[StepReader, Planner]:
    reader = StepReader(plan.graph, plan.node_info, plan.obligations, RerunCosts().of)

    def default_saved() -> frozenset[int]:
        return reader.tensors_in(stock(plan.graph, plan.node_info, 1))

    return reader, Planner(reader.graph, default_saved, counted_solver)


def choose(
    stock: budget_plan.Chooser, plan: Planning, options: Options
) -> list[fx.Node]:
    try:
        reader, planner = make_planner(stock, plan)
    except CannotModel as cause:
        saved = budget_plan.choose(stock, plan)
        unplanned = f"its peak is not planned, since {cause}"
        plan.reason += f"; {unplanned}"
        plan.warnings.append(
            f"a graph gets the ordinary plan for its budget: {unplanned}."
        )
        return saved

    chosen = _best_plan(planner, plan, options)
    plan.reader = reader
    if planner.is_default(chosen):
        saved = stock(plan.graph, plan.node_info, 1)
        plan.reason += ", which gives PyTorch's default plan"
    else:
        saved = reader.nodes_to_save(chosen.saved)
    return plan.obligations.added_to(saved, plan.node_info)


def _best_plan(planner: Planner, plan: Planning, options: Options) -> Plan:
    limit, margin = options.peak_limit, _margin()
    if options.planner == "peak" or limit is None:
        chosen = planner.for_budget(plan.budget)
        if limit is None or chosen.peak * margin <= limit:
            plan.reason = "planned for that share of the range of peaks"
            return chosen
    chosen = planner.within(int(limit / margin))
    plan.reason = f"planned for a peak of at most {format_bytes(limit)}"
    if (lowest := math.ceil(chosen.peak * margin)) > limit:
        plan.reason = f"the lowest plan, since {format_bytes(limit)} is out of reach"
        plan.warnings.append(
            f"peak_limit is {format_bytes(limit)} ({limit} bytes), but the lowest peak "
            f"found is {format_bytes(lowest)} ({lowest} bytes). That plan is used."
        )
    return chosen


def _margin() -> float:
    # The partitioner is not told who called it, but only Inductor sets this.
    return 1 if isinstance(V.fake_mode, NullHandler) else INDUCTOR_MARGIN


def predicted_peak(plan: Planning, saved: list[fx.Node]) -> int | None:
    """Return the peak of any plan, or None for a graph that cannot be modelled."""
    try:
        reader = plan.reader or StepReader(
            plan.graph, plan.node_info, plan.obligations, lambda _: 0
        )
    except CannotModel:
        return None
    return math.ceil(simulate(reader.graph, reader.tensors_in(saved)).peak * _margin())
