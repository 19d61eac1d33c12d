"""The best plan for a limit on the peak."""

import sys
from collections.abc import Callable, Set
from functools import cached_property

from .cuts import Segments
from .descent import descend
from .liveness import Plan, simulate
from .op_graph import OpGraph
from .spending import all_ops, Candidates, costly_ops, Solver, spend


# Below this share of the forward's cost, a plan that reruns nothing costly may fit.
_NEARLY_FREE = 0.08
# Times are rough, so a plan that reruns more FLOPs must take under this share.
_CLEARLY_QUICKER = 0.9
# The segments' estimate is rough, so levels a little above its lowest are tried too.
_LEVEL_PERCENTS = (0, 2, 5, 10)
# Evenly spaced plans save every cut, every second one, and so on.
_EVEN_SPACINGS = (1, 2, 4, 8, 16)


class Planner:
    def __init__(
        self, graph: OpGraph, default_saved: Callable[[], Set[int]], solve: Solver
    ) -> None:
        """``default_saved`` gives PyTorch's own plan, which is slow to compute."""
        self.graph, self._default_saved, self._solve = graph, default_saved, solve
        self._segments = Segments(graph)
        self._within: dict[int, Plan] = {}

    @cached_property
    def default(self) -> Plan:
        return simulate(self.graph, self._default_saved())

    def is_default(self, plan: Plan) -> bool:
        return plan is vars(self).get("default")

    @cached_property
    def cut_plans(self) -> list[Plan]:
        """Plans that save cuts alone, the lowest first."""
        segments = self._segments
        level = segments.lowest_level()
        levels = [level + level * percent // 100 for percent in _LEVEL_PERCENTS]
        choices = [segments.within(each) or frozenset() for each in levels]
        count = len(segments.cuts)
        choices += [segments.evenly(max(count // each, 1)) for each in _EVEN_SPACINGS]
        if self.graph.other_memory.loads:
            choices.append(frozenset())
        plans = [simulate(self.graph, saved) for saved in dict.fromkeys(choices)]
        plans.sort(key=_peak_then_time)
        return [descend(self.graph, plans[0], segments.cuts), *plans[1:]]

    @cached_property
    def lowest(self) -> Plan:
        plan = self.cut_plans[0]
        while (richer := self._spend(plan, plan.peak, costly_ops)).peak < plan.peak:
            plan = richer
        richer = self._spend(richer, richer.peak, all_ops)
        return min(richer, self.default, key=_peak_then_time)

    @cached_property
    def _sparing_all(self) -> Plan:
        """A low plan that reruns no costly op. It may need other cuts, or none."""
        starts = simulate(self.graph, frozenset()), self.cut_plans[0]
        plans = (self._spend(start, sys.maxsize, costly_ops) for start in starts)
        lowered = (descend(self.graph, p, self._segments.cuts, p.cost) for p in plans)
        return min(lowered, key=_peak_then_time)

    def within(self, limit: int) -> Plan:
        """Return the quickest plan that fits, or else the lowest."""
        if limit not in self._within:
            starts = self.promising(limit)
            self._within[limit] = (
                self.best_from(starts, limit) if starts else self.lowest
            )
        return self._within[limit]

    def promising(self, limit: int) -> list[Plan]:
        """Return the cut plans that fit, by their likely time with room used."""
        rate = self.graph.forward_time / self._segments.activation_bytes
        fitting = (plan for plan in self.cut_plans if plan.peak <= limit)
        return sorted(fitting, key=lambda plan: plan.time + rate * plan.peak)

    def best_from(self, starts: list[Plan], limit: int) -> Plan:
        """Fill each plan's room, and return the quickest result.

        Costly ops are spared first, since cheap ones would use up the room.
        """
        spent = [(self._spend(plan, limit, costly_ops), plan) for plan in starts]
        best, start = min(spent, key=lambda pair: _time_then_peak(pair[0]))
        spares_all = not costly_ops(self.graph, best)
        is_near = not spares_all and best.cost < _NEARLY_FREE * self.graph.forward_cost
        if is_near and self._sparing_all.peak <= limit:
            best, spares_all = self._sparing_all, True
        if spares_all and self.default.peak <= limit and self.default.cost <= best.cost:
            return self.default
        best = self._spend(best, limit, all_ops)
        # A narrow matmul, such as an adapter's, can be quicker than a cheap op.
        mixed = self._spend(start, limit, all_ops)
        return mixed if mixed.time < _CLEARLY_QUICKER * best.time else best

    def _spend(self, plan: Plan, limit: int, candidates: Candidates) -> Plan:
        return spend(self.graph, plan, limit, candidates, self._solve)


def _time_then_peak(plan: Plan) -> tuple[float, int]:
    return plan.time, plan.peak


def _peak_then_time(plan: Plan) -> tuple[int, float]:
    return plan.peak, plan.time
