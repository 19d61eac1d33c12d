"""Choosing between a joint graph as it was traced, and its tiled forms."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .graph.joint import JointGraph
from .peak import PeakChoice, PeakPlanning
from .planner.liveness import Plan
from .planner.sweeps import frontier_plans, plan_for_budget
from .rewrites.editor import CannotTile
from .rewrites.regions import widening_matmuls
from .rewrites.tiling import Request, tiled


# A tile may take this share of a limit. Larger ones read the weights less often.
_TILE_SHARE = 0.15
# Tiles take time of their own, so they must lower a peak or a time at least to this.
_WORTHWHILE = 0.95


class Form(NamedTuple):
    planning: PeakPlanning
    rerun_flops: int = 0
    description: str = ""  # empty for the graph as it was traced

    def cost(self, plan: Plan) -> float:
        return plan.cost + self.rerun_flops


class Forms:
    """A tiled form is made only when it may help."""

    def __init__(
        self,
        joint: JointGraph,
        plan: Callable[[JointGraph, bool], PeakPlanning],
        compiles: bool = False,
        may_tile: bool = True,
    ) -> None:
        """``plan`` is told whether the graph is tiled."""
        self._joint, self._plan, self._compiles = joint, plan, compiles
        self._may_tile = may_tile and bool(widening_matmuls(joint))
        self.plain = Form(plan(joint, False))
        self.refusal = ""
        self._made: dict[Request, Form | None] = {}

    def choose(self, limit: int | None, budget: float | None = None) -> PeakChoice:
        """Return a choice that meets both the limit and the budget, where given."""
        if budget is not None:
            form, share = self._for_budget(budget)
            plan = plan_for_budget(form.planning.planner, share)
            if limit is None or form.planning.true_peak(plan) <= limit:
                return self._finish(form, form.planning.choice_of(plan, None))
        if limit is None:
            raise ValueError("a limit or a budget is needed")
        form = self._within(limit)
        plan = form.planning.checked(limit)
        if (
            form.planning.true_peak(plan) > limit
            and (lowest := self.lowest()) is not form
        ):
            # The compiler may take more than the simulation said.
            other = lowest.planning.checked(limit)
            if lowest.planning.true_peak(other) < form.planning.true_peak(plan):
                form = lowest
        return self._finish(form, form.planning.choose(limit))

    def choose_frugal(self) -> PeakChoice:
        """Return the lowest skeleton, with none of its room spent."""
        form = self._lowest_by(lambda form: form.planning.planner.skeletons[0].peak)
        skeleton = form.planning.planner.skeletons[0]
        return self._finish(form, form.planning.choice_of(skeleton, None))

    def choose_saving_at_most(self, limit: int, saved_bytes: int) -> PeakChoice:
        form = self._within(limit)
        return self._finish(
            form, form.planning.choose_saving_at_most(limit, saved_bytes)
        )

    def lowest(self) -> Form:
        return self._lowest_by(lambda form: form.planning.planner.lowest.peak)

    def frontier(self, progress: Callable[[str], None]) -> list[tuple[Form, Plan]]:
        """Return plans of rising peak and falling cost, and then the default plan."""
        forms = (
            [self.plain] if self.lowest() is self.plain else [self.lowest(), self.plain]
        )
        *others, default = (
            (form, plan)
            for form in forms
            for plan in frontier_plans(form.planning.planner, progress)
        )
        kept: list[tuple[Form, Plan]] = []
        for form, plan in sorted(others, key=lambda p: (p[1].peak, p[0].cost(p[1]))):
            if not kept or form.cost(plan) < kept[-1][0].cost(kept[-1][1]):
                kept.append((form, plan))
        return [*kept, default]

    def tiled_forms(self, tile_bytes: int = 0) -> Iterator[Form]:
        """Yield the one that reruns nothing first."""
        for early_gradients in (True, False) if self._may_tile else ():
            request = Request(tile_bytes, early_gradients, self._compiles)
            if request not in self._made:
                self._made[request] = self._make_tiled(request)
            if form := self._made[request]:
                yield form

    def _lowest_by(self, peak: Callable[[Form], int]) -> Form:
        best = self.plain
        for form in self.tiled_forms():
            best = form if peak(form) < _WORTHWHILE * peak(best) else best
        return best

    def _within(self, limit: int) -> Form:
        """Return the form whose plan fits in the least time, or else the lowest."""
        if not self._may_tile:
            return self.plain
        plain = self.plain.planning.planner.within(limit)
        if plain.peak <= limit and not plain.cost:
            return self.plain
        if self.plain.planning.default_surprises(limit):
            return self.plain
        for tile_bytes in (int(_TILE_SHARE * limit), 0):
            for form in self.tiled_forms(tile_bytes):
                if plain.peak <= limit and form.rerun_flops >= plain.time:
                    continue
                if (plan := form.planning.planner.within(limit)).peak <= limit:
                    is_quicker = plan.time + form.rerun_flops < _WORTHWHILE * plain.time
                    return form if is_quicker or plain.peak > limit else self.plain
            if plain.peak <= limit:
                return self.plain
        return self.lowest()

    def _for_budget(self, budget: float) -> tuple[Form, float]:
        """Tiles serve the part of the range of peaks that nothing else reaches."""
        if budget == 1 or (form := self.lowest()) is self.plain:
            return self.plain, budget
        low, high = form.planning.planner, self.plain.planning.planner
        peak = low.lowest.peak + budget * (high.default.peak - low.lowest.peak)
        form, planner = (self.plain, high) if peak >= high.lowest.peak else (form, low)
        span = max(planner.default.peak - planner.lowest.peak, 1)
        return form, min((peak - planner.lowest.peak) / span, 1)

    def _make_tiled(self, request: Request) -> Form | None:
        try:
            joint, rerun_flops, description = tiled(self._joint, request)
        except CannotTile as cause:
            if not request.early_gradients:
                self.refusal = str(cause)
            return None
        return Form(self._plan(joint, True), rerun_flops, description)

    def _finish(self, form: Form, choice: PeakChoice) -> PeakChoice:
        if form is self.plain:
            return choice._replace(rewrite=self.refusal)
        return choice._replace(is_default=False, rewrite=form.description)
