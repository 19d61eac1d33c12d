"""Asking the core for a peak plan, and recording what that plan will hold."""

import dataclasses
import functools
from typing import Any

from torch import fx
from torch._functorch import config

from .._graphs.graph.nodes import tensors_of
from .._graphs.graph.ops import subgraphs_of
from .._graphs.planner.other_memory import Phases
from .._graphs.policy import setting
from .._graphs.policy.budget import StockChoice
from .._graphs.policy.choose import Policy
from .._graphs.policy.limits import Limiter
from .._graphs.policy.peak import peak_of, PeakChoice
from .._graphs.policy.requests import Frugal, Share
from .._graphs.prediction.footprint import Footprint, footprint_of, unknown_footprint
from .._graphs.prediction.profile import profile_of
from .._graphs.prediction.reader import CannotModel, GraphReader, ReaderBug
from .._graphs.rewrites.own_costs import own_costs
from .._graphs.rewrites.seeds import heads_in
from .._graphs.rules.draws import is_random
from .._measure import allocator
from .._options import Options
from .._state import Partitioning, state
from .dispatch import counted_solver
from .traced_frame import raise_if_strict


class _Limiter(Limiter):
    def dry_run(self, *args: Any, **kwargs: Any) -> Phases:
        # A dry run splits the graph too. That split must not be recorded as the real
        # one.
        token = state.partitioning.set(None)
        donates = config.donated_buffer and not state.block.get()
        try:
            with config.patch(donated_buffer=donates):
                forward, held, backward = super().dry_run(*args, **kwargs)
        finally:
            state.partitioning.reset(token)
        device, is_recorded = self.joint.limited_devices[0], setting.uses_cuda_graphs()
        workspace = allocator.workspace_bytes(device) if is_recorded else 0
        return Phases(forward + workspace, held, backward + workspace)

    def could_not_ask(self, error: Exception) -> None:
        raise_if_strict(error)
        super().could_not_ask(error)


def choose_for_peak(
    stock: StockChoice, current: Partitioning, options: Options
) -> PeakChoice | None:
    """Return None for a graph that cannot be modelled."""
    joint, constraints, limit = current.joint, current.constraints, options.peak_limit
    # peak_limit must also hold in a pass that has no earlier gradients to add to.
    costs = own_costs(limit is None, may_run_ops=options.memory_limit is not None)
    current.limiter = limiter = _Limiter(
        joint, constraints, current.budget, stock, costs, counted_solver
    )
    budget = current.budget if options.planner == "peak" else None
    is_measured = options.memory_limit is not None
    policy = Policy(limiter, current.request, limit, budget, is_measured, may_tile())
    if isinstance(current.request, (Frugal, Share)):
        default = stock(joint.graph, joint.node_info, 1)
        current.default = constraints.added_to(default, joint)
    try:
        return policy.choose(current.default)
    except CannotModel as cause:
        _raise_if_bug(cause)
        if state.block.get():
            raise  # a block is then checkpointed eagerly, which holds the limit
        current.unplanned_because = str(cause)
        return None


def may_tile() -> bool:
    """False if ranks exchange plans, which name nodes of the untiled graph."""
    return not setting.ranks_exchange_plans()


def predicted_peak(current: Partitioning, saved: list[fx.Node]) -> int | None:
    """Return the peak for these saved tensors, which may be another rank's choice."""
    choice = current.choice
    is_inflated = (
        isinstance(current.request, Frugal) and not current.limiter.largest_sizes
    )
    is_own = set(filter(tensors_of, choice.saved)) == set(filter(tensors_of, saved))
    if is_own and isinstance(choice, PeakChoice) and not is_inflated:
        return choice.peak
    try:
        return peak_of(saved, current.joint, current.constraints, own_costs())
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
            if isinstance(current.request, Frugal)
            else None
        )
    untiled = (
        heads_in(dataclasses.replace(current.traced, sizes=current.choice.joint.sizes))
        if current.traced
        else []
    )
    default = saved if current.choice.is_default else current.default
    choice, request = current.choice._replace(saved=saved), current.request
    drops_outputs = isinstance(request, Share) and request.drops_outputs
    inputs = choice.constraints.inputs
    found = footprint_of(choice.joint, saved, default, untiled, drops_outputs, inputs)
    growth_to = functools.partial(found.growth, ())
    costs, nodes = current.limiter.costs, choice.joint.graph.nodes
    profile = profile_of(choice, costs, request, found.planned, growth_to)
    if current.traced:  # a loop over tiles hides the time of its ops
        traced = dataclasses.replace(current.traced, sizes=choice.joint.sizes)
        whole = GraphReader(traced, current.limiter.constraints, costs).graph
        profile = profile._replace(forward_time=whole.forward_time)
    return dataclasses.replace(
        found,
        profile=profile,
        retains_graph=isinstance(request, Share) and request.retains_graph,
        runs_alike_uncompiled=not any(is_random(n) or subgraphs_of(n) for n in nodes),
    )


def _raise_if_bug(cause: CannotModel) -> None:
    if isinstance(cause, ReaderBug):
        raise_if_strict(cause)
