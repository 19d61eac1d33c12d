"""Meeting a limit for every size that a graph may be called with, on its backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx
from torch._functorch import partitioners

from ..costs.model import CostModel
from ..dynamic.size_guards import DynamicSizes, headroom
from ..dynamic.size_range import SizeSearch
from ..graph.halves import Halves
from ..graph.joint import JointGraph
from ..graph.sizes import Sizes
from ..inductor import barrier
from ..inductor.dry_run import lowered_phases
from ..planner.op_graph import OpGraph
from ..planner.other_memory import OtherMemory, Phases
from ..planner.spending import Solver
from ..rules.constraints import Constraints
from ..rules.split import split
from .budget import choose_for_budget, StockChoice
from .peak import DryRun, peak_of, PeakChoice, PeakPlanning, phases_of


# Added to the simulated peak if Inductor cannot be asked.
_UNCHECKED_MARGIN = 1.3
# Under Inductor, a default plan whose simulated peak is within this share of the limit
# will most likely pass its dry run.
_TRUSTED_SHARE = 0.9


class Planning(Protocol):
    def choose(self, limit: int) -> PeakChoice: ...

    def choose_saving_at_most(self, limit: int, saved_bytes: int) -> PeakChoice: ...


@dataclasses.dataclass
class Limiter:
    """Serves one graph. Its last three fields are what the user should be told."""

    joint: JointGraph
    constraints: Constraints
    budget: float
    stock: StockChoice
    costs: CostModel
    solve: Solver
    warnings: list[str] = dataclasses.field(default_factory=list)
    largest_sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    region_bytes: int | None = None

    def for_limit(
        self, limit: int, plans_of: Callable[[JointGraph], Planning] | None = None
    ) -> PeakChoice:
        """Return the quickest plan within the limit, or else the lowest.

        ``plans_of`` is given the graph at the sizes to plan for, and may rewrite it.
        """

        def as_traced(joint: JointGraph) -> Planning:
            dry_run = functools.partial(self.dry_run, joint, self.constraints)
            return self.planning(joint, self.constraints, dry_run)

        def choose(sizes: Sizes) -> PeakChoice:
            joint = dataclasses.replace(self.joint, sizes=sizes)
            return self.within((plans_of or as_traced)(joint), joint, limit)

        return self.for_all_sizes(limit, choose)

    def planning(
        self,
        joint: JointGraph,
        constraints: Constraints,
        check: DryRun | None,
        add_other_memory: Callable[[OpGraph], OpGraph] = lambda graph: graph,
    ) -> PeakPlanning:
        """``check`` is used only under Inductor. Op by op, the simulation is exact."""
        check = check if self.costs.inductor else None
        tools = self.costs, self.stock, self.solve
        return PeakPlanning(joint, constraints, *tools, check, add_other_memory)

    def within(self, planning: Planning, joint: JointGraph, limit: int) -> PeakChoice:
        """A budget that the user's code set for this graph holds as well."""
        if is_region(joint.graph):
            own = choose_for_budget(joint, self.constraints, self.budget, self.stock)
            self.region_bytes = own.budget_bytes
            if own.budget_bytes is not None:
                return planning.choose_saving_at_most(limit, own.budget_bytes)
        return planning.choose(limit)

    def for_all_sizes(
        self, limit: int, choose: Callable[[Sizes], PeakChoice]
    ) -> PeakChoice:
        """Guard the compile with the sizes for which the choice holds."""
        joint, costs, dynamic = self.joint, self.costs, DynamicSizes(self.joint)
        if not dynamic:
            return choose(joint.sizes)

        @functools.cache
        def default() -> list[fx.Node]:
            return self.stock(joint.graph, joint.node_info, 1)

        def simulated_peak(choice: PeakChoice | None, sizes: Sizes) -> int:
            resized = dataclasses.replace(
                choice.joint if choice else joint, sizes=sizes
            )
            if choice is None:
                return peak_of(default(), resized, self.constraints, costs)
            return peak_of(choice.saved, resized, choice.constraints, costs)

        if dynamic.varying:
            search = SizeSearch(dynamic.varying, dynamic.fixed, choose, simulated_peak)
            default_limit = int(limit * _TRUSTED_SHARE) if costs.inductor else limit
            choice, sizes = search.choice_and_range(limit, default_limit, headroom())
            dynamic.keep_to(sizes)
            most = {**sizes.most, **dynamic.fixed}
        else:
            choice, most = choose(Sizes(dynamic.fixed)), dynamic.fixed
        self.largest_sizes = {dynamic.name_of(s): size for s, size in most.items()}
        if dynamic.unbounded:
            name = dynamic.name_of(dynamic.unbounded[0])
            self.warnings.append(
                f"the peak limit holds only until {name} grows past its traced value: "
                "a graph cannot be compiled again for a size whose range you declared, "
                "or under _sync_decision_cross_ranks. Give torch._dynamo.mark_dynamic "
                "a max, and the plan is made for that."
            )
        return choice

    def dry_run(
        self,
        joint: JointGraph,
        constraints: Constraints,
        saved: list[fx.Node],
        is_default: bool,
        other_memory: OtherMemory,
    ) -> Phases:
        try:
            halves = _split_aside(joint, constraints, saved)
            protect(halves, joint, is_default and joint.graph is self.joint.graph)
            return lowered_phases(joint, halves, self.costs, other_memory)
        except Exception as error:
            self.could_not_ask(error)
            simulated = phases_of(saved, joint, constraints, self.costs)
            return Phases(*(int(_UNCHECKED_MARGIN * each) for each in simulated))

    def could_not_ask(self, error: Exception) -> None:
        self.warnings.append(
            f"Inductor could not be asked for a graph's peak ({error!r:.200}), so it "
            f"is taken to be {_UNCHECKED_MARGIN} times the simulated one."
        )


def protect(halves: Halves, joint: JointGraph, is_default: bool) -> None:
    """Only on the CPU does a dry run see the buffers that Inductor keeps for reuse."""
    if not is_default or joint.limited_devices != [torch.device("cpu")]:
        barrier.protect(halves.forward, halves.backward)


def is_region(graph: fx.Graph) -> bool:
    marks = (key for n in graph.nodes for key in (*n.meta, *n.meta.get("custom", ())))
    return any(str(key).endswith("memory_budget") for key in marks)


def _split_aside(
    joint: JointGraph, constraints: Constraints, saved: list[fx.Node]
) -> Halves:
    def extract(*args: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        modules = partitioners._extract_fwd_bwd_modules(
            *args, num_fwd_outputs=joint.output_count
        )
        # PyTorch lets an input share its metadata with the joint graph's node.
        for node in (node for half in modules for node in half.graph.nodes):
            node.meta = dict(node.meta)
        return modules

    sizes = [n for n in saved if partitioners.is_sym_node(n)]
    others = [n for n in saved if not partitioners.is_sym_node(n)]
    others.sort(key=lambda n: not isinstance(n.meta.get("val"), torch.Tensor))
    return split(joint, constraints, extract, others, sizes)
