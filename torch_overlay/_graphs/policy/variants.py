"""Choosing between a joint graph as it was traced, and its rewritten variants."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from ..graph.joint import JointGraph
from ..planner.liveness import Plan
from ..planner.sweeps import frontier_plans, plan_for_budget
from ..rewrites.editor import CannotTile
from ..rewrites.embeddings import sparse_tables, with_compact_sums
from ..rewrites.seeds import heads_in, mlps_in
from ..rewrites.tiling import Tiled, tiled, TileOptions
from .peak import PeakChoice, PeakPlanning


# The shares of a limit that a loop over tiles may take. Larger tiles pass over the
# weights less often, which counts on a GPU. A CPU's are quicker if they stay cached.
_GPU_TILE_SHARES, _CPU_TILE_SHARES = (0.6, 0.3, 0.15, 0), (0.15, 0)
# The time model is rough, so a variant must cut a peak or a time to this share.
_WORTHWHILE = 0.95
# A frugal plan tiles an MLP only if one of its wide tensors is this share of the room.
_FELT_SHARE = 1 / 32


class Variant(NamedTuple):
    planning: PeakPlanning
    rerun_flops: int = 0
    extra_time: int = 0  # whatever its plan
    description: str = ""  # empty for the graph as it was traced
    is_tiled: bool = False

    def cost(self, plan: Plan) -> float:
        return plan.cost + self.rerun_flops


class Variants:
    """A graph's variants. A rewritten one is made only when it may help."""

    def __init__(
        self,
        joint: JointGraph,
        plan: Callable[[JointGraph, bool], PeakPlanning],
        may_tile: bool = True,
    ) -> None:
        """``plan`` is told whether the graph is rewritten."""
        self._joint, self._plan = joint, plan
        self.plain = Variant(plan(joint, False))
        self._costs = self.plain.planning.costs
        self._has_heads = may_tile and bool(heads_in(joint))
        self._has_mlps = may_tile and bool(mlps_in(joint))
        self._tables = sparse_tables(joint) if may_tile and self._costs.inductor else []
        self.refusal = ""
        self._made: dict[TileOptions, Variant | None] = {}
        # Different options may lead to the same tiles, which are planned once.
        self._planned: dict[tuple[int, int, str], Variant] = {}

    def choose(self, limit: int | None, budget: float | None = None) -> PeakChoice:
        """Return a choice that meets both the limit and the budget, where given."""
        if budget is not None:
            variant, share = self._for_budget(budget)
            plan = plan_for_budget(variant.planning.planner, share)
            if limit is None or variant.planning.true_peak(plan) <= limit:
                return self._finish(variant, variant.planning.choice_of(plan, None))
        if limit is None:
            raise ValueError("a limit or a budget is needed")
        variant = self._within(limit)
        plan = variant.planning.checked(limit)
        if (
            variant.planning.true_peak(plan) > limit
            and (lowest := self.lowest()) is not variant
        ):
            # The compiler may take more than the simulation said.
            other = lowest.planning.checked(limit)
            if lowest.planning.true_peak(other) < variant.planning.true_peak(plan):
                variant = lowest
        return self._finish(variant, variant.planning.choose(limit))

    def choose_frugal(self, room: int) -> PeakChoice:
        """Return the lowest plan that saves only cuts."""
        sizes = self._joint.sizes
        wide = (sizes.dense_bytes(n.meta["val"]) for n in mlps_in(self._joint))
        mlps = self._has_mlps and max(wide) >= _FELT_SHARE * room

        def plan(variant: Variant) -> Plan:
            return variant.planning.planner.cut_plans[0]

        variant = self._lowest_by(lambda each: plan(each).peak, mlps, False)
        # Other blocks' inputs, and what the model holds, take some of the room.
        if mlps and 2 * plan(variant).phases.peak > room:
            variant = self._lowest_by(lambda each: plan(each).peak, mlps)
        return self._finish(variant, variant.planning.choice_of(plan(variant), None))

    def choose_saving_at_most(self, limit: int, saved_bytes: int) -> PeakChoice:
        variant = self._within(limit)
        return self._finish(
            variant, variant.planning.choose_saving_at_most(limit, saved_bytes)
        )

    def lowest(self) -> Variant:
        return self._lowest_by(lambda f: f.planning.planner.lowest.peak, self._has_mlps)

    def frontier(self, progress: Callable[[str], None]) -> list[tuple[Variant, Plan]]:
        """Return plans of rising peak and falling cost, and then the default plan."""
        heads = self._lowest_by(
            lambda variant: variant.planning.planner.lowest.peak, False
        )
        variants = dict.fromkeys([self.lowest(), heads, self.plain])
        *others, default = (
            (variant, plan)
            for variant in variants
            for plan in frontier_plans(variant.planning.planner, progress)
        )
        kept: list[tuple[Variant, Plan]] = []
        for variant, plan in sorted(others, key=lambda p: (p[1].peak, p[0].cost(p[1]))):
            if not kept or variant.cost(plan) < kept[-1][0].cost(kept[-1][1]):
                kept.append((variant, plan))
        return [*kept, default]

    def rewritten(
        self, tile_bytes: int, mlps: bool, head_groups: bool = True
    ) -> Iterator[Variant]:
        """Yield the tiled variants, starting with the one that reruns no matmul."""
        is_tiled, ways = False, [TileOptions(tile_bytes, False, mlps)]
        if self._has_heads:
            ways.insert(0, TileOptions(tile_bytes, True, mlps))
        elif mlps:
            ways.append(TileOptions(tile_bytes, False, True, whole_block=True))
            ways += [ways[-1]._replace(head_groups=True)] * head_groups
        for options in ways if self._has_heads or mlps else ():
            if options not in self._made:
                self._made[options] = self._make_tiled(options)
            if variant := self._made[options]:
                is_tiled = True
                yield variant
        if not is_tiled and self._compact is not self._joint:
            yield self._variant_of(Tiled(self._compact, 0, 0, self.refusal), False)

    def _lowest_by(
        self, peak: Callable[[Variant], int], mlps: bool, head_groups: bool = True
    ) -> Variant:
        best = self.plain
        for variant in (
            *self.rewritten(0, False),
            *(self.rewritten(0, True, head_groups) if mlps else ()),
        ):
            best = variant if peak(variant) < _WORTHWHILE * peak(best) else best
        return best

    def _within(self, limit: int) -> Variant:
        """Return the variant whose plan fits in the least time, or else the lowest."""
        if not (self._has_heads or self._has_mlps or self._tables):
            return self.plain
        plain = self.plain.planning.planner.within(limit)
        if plain.peak <= limit and not plain.cost:
            return self.plain
        if self.plain.planning.default_fits_after_all(limit):
            return self.plain
        if plain.peak <= limit:
            return self._quickest(limit, False, _WORTHWHILE * plain.time) or self.plain
        # An MLP's tiles rerun its matmuls, as recomputing does, and take longer.
        best = self._quickest(limit, False, math.inf)
        if best is None and self._has_mlps:
            best = self._quickest(limit, True, math.inf)
            best = best or self._quickest(limit, True, math.inf, head_groups=True)
        return best or self.lowest()

    def _quickest(
        self, limit: int, mlps: bool, least: float, head_groups: bool = False
    ) -> Variant | None:
        """Return a rewritten variant that fits in less time than ``least``, if any."""
        best, on_gpu = None, self._costs.is_gpu(self._joint.limited_devices[0])
        for share in _GPU_TILE_SHARES if on_gpu else _CPU_TILE_SHARES:
            for variant in self.rewritten(int(share * limit), mlps, head_groups):
                if variant.extra_time >= least:
                    continue
                if (plan := variant.planning.planner.within(limit)).peak <= limit:
                    if (time := plan.time + variant.extra_time) < least:
                        best, least = variant, time
                    break
            if best and not on_gpu:
                break
        return best

    def _for_budget(self, budget: float) -> tuple[Variant, float]:
        """Return a variant and its budget. It is tiled only below all untiled peaks."""
        if budget == 1 or (variant := self.lowest()) is self.plain:
            return self.plain, budget
        low, high = variant.planning.planner, self.plain.planning.planner
        peak = low.lowest.peak + budget * (high.default.peak - low.lowest.peak)
        variant, planner = (
            (self.plain, high) if peak >= high.lowest.peak else (variant, low)
        )
        span = max(planner.default.peak - planner.lowest.peak, 1)
        return variant, min((peak - planner.lowest.peak) / span, 1)

    @cached_property
    def _compact(self) -> JointGraph:
        if self._tables:
            try:
                return with_compact_sums(self._joint, self._tables)
            except CannotTile:  # the number of tokens is no formula of the inputs
                self._tables = []
        return self._joint

    def _make_tiled(self, options: TileOptions) -> Variant | None:
        try:
            return self._variant_of(tiled(self._compact, options, self._costs), True)
        except CannotTile as cause:
            if not (options.early_gradients or options.whole_block):
                self.refusal = self.refusal or str(cause)
            return None

    def _variant_of(self, made: Tiled, is_tiled: bool) -> Variant:
        joint, rerun_flops, extra_time, tiling = made
        if (key := (rerun_flops, extra_time, tiling)) not in self._planned:
            shapes = (self._joint.sizes.shape(n.meta["val"]) for n in self._tables)
            words = [
                f"the gradient of a {rows} x {width} embedding is summed by token"
                for rows, width in dict.fromkeys(map(tuple, shapes))
            ]
            description = "; ".join(filter(None, [*words, tiling]))
            self._planned[key] = Variant(
                self._plan(joint, True), rerun_flops, extra_time, description, is_tiled
            )
        return self._planned[key]

    def _finish(self, variant: Variant, choice: PeakChoice) -> PeakChoice:
        if variant is self.plain:
            return choice._replace(rewrite=self.refusal)
        time = choice.time + variant.extra_time
        choice = choice._replace(
            is_default=False, time=time, rewrite=variant.description
        )
        return choice._replace(
            overhead=max(variant.extra_time - variant.rerun_flops, 0)
        )
