"""Plans across the whole range of peaks: one for a budget, or a frontier."""

from collections.abc import Callable

from .liveness import Plan
from .search import Planner


# Limits tried for a frontier, evenly spaced on a logarithmic scale.
_FRONTIER_LIMITS = 12
# A budget is resolved to 1/128 of the range of peaks.
_BUDGET_HALVINGS = 7
# Each halving tries only as many cut plans as keeps its work near this many ops.
_OPS_PER_HALVING = 4000


def plan_for_budget(planner: Planner, budget: float) -> Plan:
    """Return a plan from the lowest, at 0, to the default, at 1.

    The peak never falls as the budget rises. A search for one limit cannot promise
    that, so the range is halved repeatedly and each plan is kept between its two
    neighbours.
    """
    if budget == 1:
        return planner.default
    low, high = planner.lowest, planner.default
    start, span = low.peak, high.peak - low.peak
    reached, step, ops = 0.0, 0.5, len(planner.graph.ops) + 1
    for _ in range(_BUDGET_HALVINGS):
        if reached == budget or low.peak == high.peak:
            break
        limit = min(start + int((reached + step) * span), high.peak)
        starts = planner.promising(limit)[: max(_OPS_PER_HALVING // ops, 1)]
        middle = planner.best_from([low, *starts], max(limit, low.peak))
        if middle.peak < low.peak:
            middle = low
        if reached + step <= budget:
            low, reached = middle, reached + step
        else:
            high = middle
        step /= 2
    return low


def frontier_plans(planner: Planner, progress: Callable[[str], None]) -> list[Plan]:
    """Return plans of rising peak and falling cost, and then the default plan."""
    low, high = max(planner.lowest.peak, 1), planner.default.peak
    plans = [planner.lowest]
    for step in range(1, _FRONTIER_LIMITS):
        progress(f"plan {step} of {_FRONTIER_LIMITS - 1}")
        plan = planner.within(int(low * (high / low) ** (step / _FRONTIER_LIMITS)))
        if plan.cost < plans[-1].cost and plan.peak > plans[-1].peak:
            plans.append(plan)
    return plans if plans[-1] is planner.default else [*plans, planner.default]
