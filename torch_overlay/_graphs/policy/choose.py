"""Which plan a graph gets, given the options and the step's request."""

import dataclasses
import functools
import sys
from typing import Literal

from torch import fx

from ..dynamic.size_guards import DynamicSizes
from ..graph.joint import JointGraph
from ..graph.sizes import Sizes
from ..planner.liveness import simulate
from ..planner.other_memory import OtherMemory, Phases
from ..prediction.profile import with_margin
from ..rewrites.tiling import constraints_of
from .limits import is_region, Limiter
from .peak import DryRun, PeakChoice, PeakPlanning
from .requests import Frugal, Repeated, Request, Share, with_other_memory
from .variants import Variants


# How a simulated peak is corrected for what Inductor does to the graph.
Check = Literal["dry run", "margin", "none"]

_MOST_DOUBLINGS = 8
# Dry runs take as long as a compile. They are worth it to spare this much of a forward.
_WORTH_DRY_RUNS = 0.1


@dataclasses.dataclass
class Policy:
    """With only ``peak_limit``, it is the patches' rule with tiled variants added."""

    limiter: Limiter
    request: Request = None
    peak_limit: int | None = None
    peak_budget: float | None = None  # the budget, if that is a share of the peak
    is_measured: bool = False  # whether the step's memory is, as under memory_limit
    may_tile: bool = True

    def choose(self, default: list[fx.Node]) -> PeakChoice:
        """``default`` is PyTorch's own plan. Only a frugal request reads it."""
        limiter, request, limit = self.limiter, self.request, self.peak_limit
        if isinstance(request, Share):
            sizes, names = dict(request.sizes), DynamicSizes(limiter.joint)
            limiter.largest_sizes = {
                names.name_of(s): sizes[s] for s in sizes if s in names
            }
            return self._at(Sizes(sizes))
        if limit is None:
            return self._at(self._sizes_to_plan_for(default))
        if request is None and self.peak_budget is None:
            return limiter.for_limit(limit, self.variants)
        return limiter.for_all_sizes(limit, self._at)

    def variants(
        self, joint: JointGraph, request: Request = None, check: Check = "dry run"
    ) -> Variants:
        # A first compile should be quick, and measuring will check its plan.
        if self.is_measured and self.peak_limit is None:
            check = check if isinstance(self.request, Share) else "none"
        add_other_memory = functools.partial(with_other_memory, request=request)

        def plan(variant: JointGraph, is_rewritten: bool) -> PeakPlanning:
            def estimate(saved: list[fx.Node], _: bool, __: OtherMemory) -> Phases:
                tensors = planning.reader.tensors_in(saved)
                return with_margin(simulate(planning.planner.graph, tensors).phases)

            limiter = self.limiter
            constraints = (
                constraints_of(variant) if is_rewritten else limiter.constraints
            )
            dry_run = functools.partial(limiter.dry_run, variant, constraints)
            checks: dict[Check, DryRun] = {"dry run": dry_run, "margin": estimate}
            planning = limiter.planning(
                variant, constraints, checks.get(check), add_other_memory
            )
            return planning

        return Variants(joint, plan, self.may_tile)

    def _at(self, sizes: Sizes) -> PeakChoice:
        joint = dataclasses.replace(self.limiter.joint, sizes=sizes)
        request, limit = self.request, self.peak_limit
        if isinstance(request, Share):
            return self._for_a_share(joint, request)
        if isinstance(request, Frugal):
            choice = self.variants(joint, request).choose_frugal(request.room)
        elif isinstance(request, Repeated) and request.runs > 1:
            choice = self.variants(joint, request).choose(None, self.peak_budget)
        else:
            return self._within(joint, None, limit)
        if limit is None or choice.peak <= limit:
            return choice
        budget = 0 if isinstance(request, Frugal) else None
        return self.variants(joint).choose(limit, budget)

    def _for_a_share(self, joint: JointGraph, share: Share) -> PeakChoice:
        """Dry runs are skipped if a plan with a safe margin is nearly as quick."""
        limiter = self.limiter
        if limiter.costs.inductor and self.peak_limit is self.peak_budget is None:
            unchecked = self.variants(joint, share, "none")
            safe, best = (
                limiter.within(each, joint, share.limit)
                for each in (self.variants(joint, share, "margin"), unchecked)
            )
            forward_time = unchecked.plain.planning.planner.graph.forward_time
            is_barred = best.peak <= share.limit < safe.peak  # by the margin alone
            if (
                not is_barred
                and safe.time - best.time <= _WORTH_DRY_RUNS * forward_time
            ):
                return safe
        return self._within(joint, share, share.limit)

    def _within(
        self, joint: JointGraph, request: Request, limit: int | None
    ) -> PeakChoice:
        variants = self.variants(joint, request)
        if self.peak_budget is not None:
            return variants.choose(limit, self.peak_budget)
        if limit is not None or is_region(joint.graph):
            return self.limiter.within(variants, joint, limit or sys.maxsize)
        return variants.choose(None, 1)

    def _sizes_to_plan_for(self, default: list[fx.Node]) -> Sizes:
        """A frugal plan is made for a large batch, where activations set the peak."""
        joint, request = self.limiter.joint, self.request
        if not isinstance(request, Frugal):
            return joint.sizes
        varying, sizes = DynamicSizes(joint).varying, joint.sizes
        for doublings in range(_MOST_DOUBLINGS if varying else 0):
            each = 2 ** (doublings / len(varying))
            sizes = Sizes(
                {s: int(min(v.traced * each, v.most)) for s, v in varying.items()}
            )
            made = (node for node in default if node.op != "placeholder")
            if sizes.total_bytes(made) * request.runs >= request.room:
                break
        return sizes
