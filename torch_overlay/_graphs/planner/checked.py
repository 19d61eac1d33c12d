"""Meeting a limit on the true peak, which is slow to learn and near the simulated."""

from collections.abc import Callable

from .liveness import Plan
from .search import Planner


# Each check costs about as much as lowering the graph.
_MOST_CHECKS = 4
# A plan that leaves less than this share of the limit unused is not improved on.
_NEGLIGIBLE_ROOM = 0.04
# Nor is one that reruns only cheap ops, for this share of the forward's time.
_NEGLIGIBLE_TIME = 0.06
# After a miss, aim this share of the limit lower than the miss alone would say.
_EXTRA_ROOM = 0.005
_NEARLY_AS_LOW = 1.1


def checked_within(
    planner: Planner, limit: int, true_peak: Callable[[Plan], int]
) -> Plan:
    """Return the quickest plan found whose true peak fits, or else the lowest found.

    Each check moves the planner's aim by the error that it showed.
    """
    checked: list[Plan] = []
    aim, known_too_high = limit, None
    while len(checked) < _MOST_CHECKS:
        plan = planner.within(aim)
        if any(plan.saved == earlier.saved for earlier in checked):
            break
        checked.append(plan)
        room = limit - true_peak(plan)
        if room < 0:
            known_too_high = plan.peak
            aim = plan.peak + room - int(_EXTRA_ROOM * limit * len(checked))
        elif (
            _is_quick_enough(planner, plan)
            or room < _NEGLIGIBLE_ROOM * limit
            or plan.peak + room <= aim
        ):
            break
        elif known_too_high is None or plan.peak + room < known_too_high:
            aim = plan.peak + room
        else:
            aim = (plan.peak + known_too_high) // 2
    if all(true_peak(plan) > limit for plan in checked):
        checked.append(planner.lowest)
        # It fills the room under its simulated peak, which may not be there.
        if true_peak(planner.lowest) > planner.lowest.peak:
            checked.append(planner.cut_plans[0])
        # Where recomputing gains little, the simulation may have the order wrong.
        if planner.default.peak < _NEARLY_AS_LOW * planner.lowest.peak:
            checked.append(planner.default)
    return min(checked, key=lambda plan: (max(true_peak(plan), limit), plan.time))


def _is_quick_enough(planner: Planner, plan: Plan) -> bool:
    is_negligible = plan.time <= _NEGLIGIBLE_TIME * planner.graph.forward_time
    return planner.is_default(plan) or (is_negligible and not plan.cost)
