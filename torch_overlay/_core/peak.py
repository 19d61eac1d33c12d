"""Choosing what to save so that a joint graph's peak stays within a limit."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from torch import fx

from .budget import StockChoice
from .costs.model import CostModel
from .graph.joint import JointGraph
from .planner.checked import checked_within
from .planner.liveness import Plan, simulate
from .planner.search import Planner
from .planner.spending import Solver
from .reader import GraphReader
from .rules.obligations import Obligations


# The compiler's own peak for these saved nodes, given whether PyTorch chose them.
DryRun = Callable[[list[fx.Node], bool], int]

# A region's budget is met by halving the range of limits this often.
_SAVED_BYTES_HALVINGS = 6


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
        dry_run: DryRun | None = None,
    ) -> None:
        self._joint, self._obligations, self._stock = joint, obligations, stock
        self._dry_run = dry_run
        self._peaks: dict[tuple[frozenset[int], bool], int] = {}
        self.reader = GraphReader(joint, obligations, costs)
        self.planner = Planner(
            self.reader.graph, lambda: self.reader.tensors_in(self._default), solve
        )

    def choose(self, limit: int | None, budget: float | None) -> PeakChoice:
        """Return a choice that meets both the limit and the budget, where given."""
        if budget is not None:
            choice = self._choice(self.planner.for_budget(budget), None)
            if limit is None or choice.peak <= limit:
                return choice
        if limit is None:
            raise ValueError("a limit or a budget is needed")
        return self._choice(checked_within(self.planner, limit, self._true_peak), limit)

    def choose_saving_at_most(self, limit: int, saved_bytes: int) -> PeakChoice:
        """Return a choice within the limit that, if possible, saves no more."""
        planner, sizes = self.planner, self.reader.graph.sizes

        def meets_both(plan: Plan) -> bool:
            saves_little = sum(sizes[tensor] for tensor in plan.saved) <= saved_bytes
            return saves_little and self._true_peak(plan) <= limit

        best = checked_within(planner, limit, self._true_peak)
        if not meets_both(best):
            low, high = planner.lowest.peak, best.peak
            sparse = (*planner.skeletons, simulate(planner.graph, frozenset()))
            best = next(filter(meets_both, sparse), best)
            for _ in range(_SAVED_BYTES_HALVINGS):
                middle = (low + high) // 2
                if meets_both(plan := planner.within(middle)):
                    best, low = plan, middle
                else:
                    high = middle
        return self._choice(best, limit)

    @cached_property
    def _default(self) -> list[fx.Node]:
        return self._stock(self._joint.graph, self._joint.node_info, 1)

    def _nodes(self, plan: Plan) -> list[fx.Node]:
        is_default = self.planner.is_default(plan)
        nodes = self._default if is_default else self.reader.nodes_to_save(plan.saved)
        return self._obligations.added_to(nodes, self._joint)

    def _true_peak(self, plan: Plan) -> int:
        if self._dry_run is None:
            return plan.peak
        key = plan.saved, self.planner.is_default(plan)
        if key not in self._peaks:
            self._peaks[key] = self._dry_run(self._nodes(plan), key[1])
        return self._peaks[key]

    def _choice(self, plan: Plan, limit: int | None) -> PeakChoice:
        is_default = self.planner.is_default(plan)
        return PeakChoice(self._nodes(plan), self._true_peak(plan), limit, is_default)


def peak_of(
    saved: list[fx.Node], joint: JointGraph, obligations: Obligations, costs: CostModel
) -> int:
    """Return the simulated peak of anyone's choice. Raises ``CannotModel``."""
    reader = GraphReader(joint, obligations, costs)
    return simulate(reader.graph, reader.tensors_in(saved)).peak
