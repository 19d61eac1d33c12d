"""Choosing what to save so that a joint graph's peak stays within a limit."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from torch import fx

from ..costs.model import CostModel
from ..graph.joint import JointGraph
from ..planner.checked import checked_within
from ..planner.liveness import Plan, simulate
from ..planner.op_graph import OpGraph
from ..planner.other_memory import OtherMemory, Phases
from ..planner.search import Planner
from ..planner.spending import Solver
from ..prediction.reader import GraphReader
from ..rules.constraints import Constraints
from .budget import StockChoice


# The compiler's own count for these saved nodes, given whether PyTorch chose them.
DryRun = Callable[[list[fx.Node], bool, OtherMemory], Phases]

# A region's budget is met by halving the range of limits this often.
_SAVED_BYTES_HALVINGS = 6


class PeakChoice(NamedTuple):
    saved: list[fx.Node]
    phases: Phases  # of one run, without the step's other memory
    time: float  # of what it reruns
    limit: int | None  # None if the budget decided; below the peak if out of reach
    is_default: bool
    # The graph that ``saved`` belongs to, which may be a rewritten one.
    joint: JointGraph
    constraints: Constraints
    rewrite: str = ""  # what was rewritten, or why not
    overhead: float = 0  # of ``time``, what a rewrite adds without rerunning anything

    @property
    def peak(self) -> int:
        return self.phases.peak


class PeakPlanning:
    """One graph's plans. Raises ``CannotModel`` if its memory cannot be told."""

    def __init__(
        self,
        joint: JointGraph,
        constraints: Constraints,
        costs: CostModel,
        stock: StockChoice,
        solve: Solver,
        dry_run: DryRun | None = None,
        add_other_memory: Callable[[OpGraph], OpGraph] = lambda graph: graph,
    ) -> None:
        """``add_other_memory`` adds what else is live while the graph runs."""
        self._joint, self._constraints, self._stock = joint, constraints, stock
        self._dry_run, self.costs = dry_run, costs
        self._checked: dict[tuple[frozenset[int], bool], Phases] = {}
        self.reader = GraphReader(joint, constraints, costs)
        self.planner = Planner(
            add_other_memory(self.reader.graph),
            lambda: self.reader.tensors_in(self._default),
            solve,
        )

    def choose(self, limit: int) -> PeakChoice:
        """Return the best plan that fits the limit beside the other memory."""
        return self.choice_of(self.checked(limit), limit)

    def checked(self, limit: int) -> Plan:
        if self.default_fits_after_all(limit):
            return self.planner.default
        return checked_within(self.planner, limit, self.true_peak)

    def default_fits_after_all(self, limit: int) -> bool:
        """Say whether the default plan truly fits, though not in the simulation."""
        if self._dry_run is None:
            return False
        default = self.planner.default
        # Inductor may update the logits in place, and need little more than it saves.
        least = self.planner.graph.other_memory.peak(Phases(*[default.phases.held] * 3))
        return least <= limit < default.peak and self.true_peak(default) <= limit

    def choose_saving_at_most(self, limit: int, saved_bytes: int) -> PeakChoice:
        """Return a choice within the limit that, if possible, saves no more."""
        planner, sizes = self.planner, self.reader.graph.sizes

        def meets_both(plan: Plan) -> bool:
            saves_little = sum(sizes[tensor] for tensor in plan.saved) <= saved_bytes
            return saves_little and self.true_peak(plan) <= limit

        best = self.checked(limit)
        if not meets_both(best):
            low, high = planner.lowest.peak, best.peak
            sparse = (*planner.cut_plans, simulate(planner.graph, frozenset()))
            best = next(filter(meets_both, sparse), best)
            for _ in range(_SAVED_BYTES_HALVINGS):
                middle = (low + high) // 2
                if meets_both(plan := planner.within(middle)):
                    best, low = plan, middle
                else:
                    high = middle
        return self.choice_of(best, limit)

    @cached_property
    def _default(self) -> list[fx.Node]:
        return self._stock(self._joint.graph, self._joint.node_info, 1)

    def _nodes(self, plan: Plan) -> list[fx.Node]:
        is_default = self.planner.is_default(plan)
        nodes = self._default if is_default else self.reader.nodes_to_save(plan.saved)
        return self._constraints.added_to(nodes, self._joint)

    def _true_phases(self, plan: Plan) -> Phases:
        if self._dry_run is None:
            return plan.phases
        key = plan.saved, self.planner.is_default(plan)
        if key not in self._checked:
            other_memory = self.planner.graph.other_memory
            self._checked[key] = self._dry_run(self._nodes(plan), key[1], other_memory)
        return self._checked[key]

    def true_peak(self, plan: Plan) -> int:
        return self.planner.graph.other_memory.peak(self._true_phases(plan))

    def choice_of(self, plan: Plan, limit: int | None) -> PeakChoice:
        costs, is_default = (
            (self._true_phases(plan), plan.time),
            self.planner.is_default(plan),
        )
        return PeakChoice(
            self._nodes(plan), *costs, limit, is_default, self._joint, self._constraints
        )


def phases_of(
    saved: list[fx.Node], joint: JointGraph, constraints: Constraints, costs: CostModel
) -> Phases:
    """Simulate anyone's choice. Raises ``CannotModel``."""
    reader = GraphReader(joint, constraints, costs)
    return simulate(reader.graph, reader.tensors_in(saved)).phases


def peak_of(
    saved: list[fx.Node], joint: JointGraph, constraints: Constraints, costs: CostModel
) -> int:
    return phases_of(saved, joint, constraints, costs).peak
