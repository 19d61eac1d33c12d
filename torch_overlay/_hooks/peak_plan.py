"""The peak planner's plan for a joint graph."""

from torch import fx

from .._options import Options
from .._planner.liveness import Plan, simulate
from .._planner.search import Planner
from .._planner.spending import Solver
from .._report.text import format_bytes
from . import budget_plan, inductor
from .dispatch import counted_solver
from .planning import Planning
from .step_graph import CannotModel, StepReader
from .valuation import RerunCosts


def make_planner(
    stock: budget_plan.Chooser, plan: Planning, solve: Solver = counted_solver
) -> tuple[StepReader, Planner]:
    reader = StepReader(plan.graph, plan.node_info, plan.obligations, RerunCosts().of)

    def default_saved() -> frozenset[int]:
        return reader.tensors_in(stock(plan.graph, plan.node_info, 1))

    return reader, Planner(reader.graph, default_saved, solve)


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
        if inductor.is_compiling():
            inductor.protect(plan.graph)
    return plan.obligations.added_to(saved, plan.node_info)


def _best_plan(planner: Planner, plan: Planning, options: Options) -> Plan:
    limit, margin = options.peak_limit, inductor.margin(planner.graph)
    if options.planner == "peak" or limit is None:
        chosen = planner.for_budget(plan.budget)
        if limit is None or margin.added_to(chosen.peak) <= limit:
            plan.reason = "planned for that share of the range of peaks"
            return chosen
    chosen = planner.within(margin.taken_from(limit))
    plan.reason = f"planned for a peak of at most {format_bytes(limit)}"
    if (lowest := margin.added_to(chosen.peak)) > limit:
        plan.reason = f"the lowest plan, since {format_bytes(limit)} is out of reach"
        plan.warnings.append(
            f"peak_limit is {format_bytes(limit)} ({limit} bytes), but the lowest peak "
            f"found is {format_bytes(lowest)} ({lowest} bytes). That plan is used."
        )
    return chosen


def predicted_peak(plan: Planning, saved: list[fx.Node]) -> int | None:
    """Return the peak of any plan, or None for a graph that cannot be modelled."""
    try:
        reader = plan.reader or StepReader(
            plan.graph, plan.node_info, plan.obligations, lambda _: 0
        )
    except CannotModel:
        return None
    peak = simulate(reader.graph, reader.tensors_in(saved)).peak
    return inductor.margin(reader.graph).added_to(peak)
