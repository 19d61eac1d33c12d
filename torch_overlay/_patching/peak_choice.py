"""Asking the core for the peak plan that the options and the step's order call for."""

import dataclasses
import functools
import sys
from typing import Any

from torch import fx
from torch._functorch import config

from .._core import setting
from .._core.budget import StockChoice
from .._core.footprint import Footprint, footprint_of, unknown_footprint
from .._core.forms import Forms
from .._core.graph.joint import JointGraph
from .._core.graph.nodes import tensors_of
from .._core.graph.ops import subgraphs_of
from .._core.graph.sizes import Sizes
from .._core.limits import is_region, Limiter
from .._core.orders import Frugal, Order, Repeated, Share, surrounded
from .._core.peak import peak_of, PeakChoice, PeakPlanning
from .._core.planner.liveness import simulate
from .._core.planner.surroundings import Phases
from .._core.profile import profile_of, with_margin
from .._core.reader import CannotModel, ReaderBug
from .._core.rewrites.own_costs import own_costs
from .._core.rewrites.seeds import heads_in
from .._core.rewrites.tiling import obligations_of
from .._core.rules.draws import is_random
from .._core.size_guards import DynamicSizes
from .._options import Options
from .._state import Partitioning, state
from .dispatch import counted_solver
from .traced_frame import raise_if_strict


_MOST_DOUBLINGS = 8
# Dry runs take as long as a compile. They are worth it to spare this much of a forward.
_WORTH_DRY_RUNS = 0.1


class _Limiter(Limiter):
    def dry_run(self, *args: Any, **kwargs: Any) -> Phases:
        # Its split is not the graph's real one.
        token = state.partitioning.set(None)
        donates = config.donated_buffer and not state.block.get()
        try:
            with config.patch(donated_buffer=donates):
                return super().dry_run(*args, **kwargs)
        finally:
            state.partitioning.reset(token)

    def could_not_ask(self, error: Exception) -> None:
        raise_if_strict(error)
        super().could_not_ask(error)


def choose_for_peak(
    stock: StockChoice, current: Partitioning, options: Options
) -> PeakChoice | None:
    """Return None for a graph that cannot be modelled."""
    joint, order, limit = current.joint, current.order, options.peak_limit
    # peak_limit must hold for a pass with no old gradients too.
    costs = own_costs(accumulates=limit is None)
    limiter = _Limiter(joint, current.obligations, current.budget, stock, costs)
    current.limiter = limiter
    choose = functools.partial(_choose_at, limiter, order, options)
    try:
        if isinstance(order, Share):
            sizes, names = dict(order.sizes), DynamicSizes(joint)
            limiter.largest_sizes = {
                names.name_of(s): sizes[s] for s in sizes if s in names
            }
            return choose(Sizes(sizes))
        if isinstance(order, Frugal):
            default = stock(joint.graph, joint.node_info, 1)
            current.default = current.obligations.added_to(default, joint)
        if limit is not None:
            return limiter.for_all_sizes(limit, choose)
        if isinstance(order, Frugal):
            return choose(_sizes_near(order.room, current))
        return choose(joint.sizes)
    except CannotModel as cause:
        _raise_if_bug(cause)
        if state.block.get():
            raise  # a block is then checkpointed eagerly, which holds the limit
        current.unplanned_because = str(cause)
        return None


def may_tile() -> bool:
    """Ranks that exchange their choices name nodes of the graph as it was traced."""
    return not setting.ranks_exchange_plans()


def _choose_at(
    limiter: Limiter, order: Order, options: Options, sizes: Sizes
) -> PeakChoice:
    joint = dataclasses.replace(limiter.joint, sizes=sizes)
    costs, limit = limiter.costs, options.peak_limit
    # The step is measured anyway, and a first compile should be quick.
    is_quick = options.memory_limit and not isinstance(order, Share) and limit is None

    def plan(
        order: Order, check: str, form: JointGraph, is_tiled: bool
    ) -> PeakPlanning:
        def estimate(saved: list[fx.Node], *_: Any) -> Phases:
            tensors = planning.reader.tensors_in(saved)
            return with_margin(simulate(planning.planner.graph, tensors).phases)

        obligations = obligations_of(form) if is_tiled else limiter.obligations
        dry_run = functools.partial(limiter.dry_run, form, obligations)
        checks: Any = {"dry run": dry_run, "margin": estimate}
        chosen = checks.get(check) if costs.inductor and not is_quick else None
        surround = functools.partial(surrounded, order=order)
        planning = PeakPlanning(
            form, obligations, costs, limiter.stock, counted_solver, chosen, surround
        )
        return planning

    def forms(order: Order, check: str = "dry run") -> Forms:
        return Forms(joint, functools.partial(plan, order, check), may_tile())

    def within(order: Order, limit: int | None) -> PeakChoice:
        if budget is not None:
            return forms(order).choose(limit, budget)
        if limit is not None or is_region(joint.graph):
            return limiter.within(forms(order), joint, limit or sys.maxsize)
        return forms(order).choose(None, 1)

    budget = limiter.budget if options.planner == "peak" else None
    if isinstance(order, Share):
        if costs.inductor and limit is None and budget is None:
            unchecked = forms(order, "none")
            safe, best = (
                limiter.within(each, joint, order.limit)
                for each in (forms(order, "margin"), unchecked)
            )
            forward_time = unchecked.plain.planning.planner.graph.forward_time
            if safe.time - best.time <= _WORTH_DRY_RUNS * forward_time:
                return safe
        return within(order, order.limit)
    if isinstance(order, Frugal):
        choice = forms(order).choose_frugal(order.room)
    elif isinstance(order, Repeated) and order.runs > 1:
        choice = forms(order).choose(None, budget)
    else:
        return within(None, limit)
    if limit is None or choice.peak <= limit:
        return choice
    return forms(None).choose(limit, 0 if isinstance(order, Frugal) else None)


def _sizes_near(room: int, current: Partitioning) -> Sizes:
    """At a small batch, the gradients hide what a plan saves. Return a large one."""
    joint = current.joint
    varying = DynamicSizes(joint).varying
    sizes = joint.sizes
    for doublings in range(_MOST_DOUBLINGS if varying else 0):
        each = 2 ** (doublings / len(varying))
        sizes = Sizes(
            {s: int(min(v.traced * each, v.most)) for s, v in varying.items()}
        )
        made = (node for node in current.default if node.op != "placeholder")
        if sizes.total_bytes(made) * current.order.runs >= room:
            break
    return sizes


def predicted_peak(current: Partitioning, saved: list[fx.Node]) -> int | None:
    """Return the peak for these saved tensors, which may be another rank's choice."""
    choice = current.choice
    is_inflated = (
        isinstance(current.order, Frugal) and not current.limiter.largest_sizes
    )
    is_own = set(filter(tensors_of, choice.saved)) == set(filter(tensors_of, saved))
    if is_own and isinstance(choice, PeakChoice) and not is_inflated:
        return choice.peak
    try:
        return peak_of(saved, current.joint, current.obligations, own_costs())
    except CannotModel as cause:
        _raise_if_bug(cause)
        return None


def footprint(current: Partitioning, saved: list[fx.Node]) -> Footprint | None:
    """Return None unless the step follows this graph."""
    if state.compiling.get() is None:
        return None
    if not isinstance(current.choice, PeakChoice):
        return (
            unknown_footprint(current.joint)
            if isinstance(current.order, Frugal)
            else None
        )
    untiled = (
        heads_in(dataclasses.replace(current.traced, sizes=current.choice.joint.sizes))
        if current.traced
        else []
    )
    default = saved if current.choice.is_default else current.default
    choice, order = current.choice._replace(saved=saved), current.order
    drops_outputs = isinstance(order, Share) and order.drops_outputs
    found = footprint_of(choice.joint, saved, default, untiled, drops_outputs)
    growth_to = functools.partial(found.growth, ())
    costs, nodes = current.limiter.costs, choice.joint.graph.nodes
    return dataclasses.replace(
        found,
        profile=profile_of(choice, costs, order, found.planned, growth_to),
        retains_graph=isinstance(order, Share) and order.retains_graph,
        runs_alike_uncompiled=not any(is_random(n) or subgraphs_of(n) for n in nodes),
    )


def _raise_if_bug(cause: CannotModel) -> None:
    if isinstance(cause, ReaderBug):
        raise_if_strict(cause)
