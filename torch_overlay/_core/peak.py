"""Choosing what to save so that a joint graph's peak stays within a limit."""

from functools import cached_property
from typing import NamedTuple

from torch import fx

from .budget import StockChoice
from .costs.model import CostModel
from .graph.joint import JointGraph
from .planner.liveness import Plan, simulate
from .planner.search import Planner
from .planner.spending import Solver
from .reader import GraphReader
from .rules.obligations import Obligations


class PeakChoice(NamedTuple):
    saved: list[fx.Node]
    peak: int
    limit: int | None  # None if the budget decided; below the peak if out of reach
    is_default: bool


class PeakPlanning:
    """One graph's plans. Raises ``CannotModel`` if its memory cannot be told."""

    def __init__(
        self,
        joint: JointGraph,
        obligations: Obligations,
        costs: CostModel,
        stock: StockChoice,
        solve: Solver,
    ) -> None:
        self._joint, self._obligations, self._stock = joint, obligations, stock
        self.reader = GraphReader(joint, obligations, costs)
        self.planner = Planner(
            self.reader.graph, lambda: self.reader.tensors_in(self._default), solve
        )
        self._margin = costs.margin(self.reader.graph)

    def choose(self, limit: int | None, budget: float | None) -> PeakChoice:
        """Return a choice that meets both the limit and the budget, where given."""
        if budget is not None:
            choice = self._choice(self.planner.for_budget(budget), None)
            if limit is None or choice.peak <= limit:
                return choice
        if limit is None:
            raise ValueError("a limit or a budget is needed")
        return self._choice(self.planner.within(self._margin.taken_from(limit)), limit)

    @cached_property
    def _default(self) -> list[fx.Node]:
        return self._stock(self._joint.graph, self._joint.node_info, 1)

    def _choice(self, plan: Plan, limit: int | None) -> PeakChoice:
        is_default = self.planner.is_default(plan)
        nodes = self._default if is_default else self.reader.nodes_to_save(plan.saved)
        saved = self._obligations.added_to(nodes, self._joint)
        return PeakChoice(saved, self._margin.added_to(plan.peak), limit, is_default)


def peak_of(
    saved: list[fx.Node], joint: JointGraph, obligations: Obligations, costs: CostModel
) -> int:
    """Return the peak of anyone's choice. Raises ``CannotModel``."""
    reader = GraphReader(joint, obligations, costs)
    peak = simulate(reader.graph, reader.tensors_in(saved)).peak
    return costs.margin(reader.graph).added_to(peak)
