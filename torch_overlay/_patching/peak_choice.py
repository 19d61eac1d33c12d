"""Asking the core for a peak plan, with Inductor's dry run where it is the backend."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners

from .._core.budget import choose_for_budget, StockChoice
from .._core.costs.model import CostModel
from .._core.dry_run import lowered_phases
from .._core.footprint import Footprint, footprint_of, unknown_footprint
from .._core.forms import Forms
from .._core.graph.halves import Halves
from .._core.graph.joint import JointGraph
from .._core.graph.nodes import tensors_of
from .._core.graph.sizes import Sizes
from .._core.orders import Frugal, Order, Repeated, Share
from .._core.peak import peak_of, PeakChoice, PeakPlanning, phases_of
from .._core.planner.surroundings import Phases, Surroundings
from .._core.reader import CannotModel, ReaderBug
from .._core.rewrites.regions import widening_matmuls
from .._core.rules.obligations import find_obligations, Obligations
from .._core.size_range import SizeSearch
from .._core.split import split
from .._options import Options
from .._state import Partitioning, state
from . import inductor, lowering, setting
from .dispatch import counted_solver
from .size_guards import DynamicSizes, headroom


# Added to the simulated peak if Inductor cannot be asked.
_UNCHECKED_MARGIN = 1.3
# Under Inductor, a default plan whose simulated peak is within this share of the limit
# will most likely pass its dry run.
_TRUSTED_SHARE = 0.9
_MOST_DOUBLINGS = 8


def choose_for_peak(
    stock: StockChoice, current: Partitioning, options: Options
) -> PeakChoice | None:
    """Return None for a graph that cannot be modelled."""
    choose = functools.partial(_choose_at, stock, current, options)
    joint, order = current.joint, current.order
    try:
        if isinstance(order, Share):
            sizes = dict(order.sizes)
            names = DynamicSizes(joint)
            current.largest_sizes = {
                names.name_of(s): sizes[s] for s in sizes if s in names
            }
            return choose(Sizes(sizes))
        if isinstance(order, Frugal):
            default = stock(joint.graph, joint.node_info, 1)
            current.default = current.obligations.added_to(default, joint)
        if options.peak_limit is not None and (dynamic := DynamicSizes(joint)):
            return _choose_for_range(
                stock, current, options.peak_limit, dynamic, choose
            )
        if isinstance(order, Frugal):
            return choose(_sizes_near(order.limit, current))
        return choose(joint.sizes)
    except CannotModel as cause:
        _raise_if_bug(cause)
        current.unplanned_because = str(cause)
        return None


def _choose_at(
    stock: StockChoice, current: Partitioning, options: Options, sizes: Sizes
) -> PeakChoice:
    joint = dataclasses.replace(current.joint, sizes=sizes)
    limit, order = options.peak_limit, current.order
    # peak_limit must hold for a pass with no old gradients too.
    costs = dataclasses.replace(setting.cost_model(), accumulates=limit is None)
    # The step is measured anyway, and a first compile should be quick.
    is_quick = options.memory_limit and not isinstance(order, Share) and limit is None

    def plan(order: Order, form: JointGraph, is_tiled: bool) -> PeakPlanning:
        obligations, dry_run = current.obligations, None
        if is_tiled:
            obligations = find_obligations(form, True, setting.replay_devices(form))
        if costs.inductor and not is_quick:
            dry_run = functools.partial(
                _dry_run, current, form, obligations, costs, is_tiled
            )
        return PeakPlanning(
            form, obligations, costs, stock, counted_solver, dry_run, order
        )

    def planning(order: Order) -> Forms:
        planner = functools.partial(plan, order)
        return Forms(joint, planner, costs.inductor, setting.may_tile())

    budget = current.budget if options.planner == "peak" else None
    if isinstance(order, Share):
        order = order._replace(own_limit=limit)
        return _choose_within(
            planning(order), order.limit, budget, stock, current, joint
        )
    if isinstance(order, Frugal):
        choice = planning(order).choose_frugal()
    elif isinstance(order, Repeated) and order.runs > 1:
        choice = planning(order).choose(None, budget)
    else:
        return _choose_within(planning(None), limit, budget, stock, current, joint)
    if limit is None or choice.peak <= limit:
        return choice
    return planning(None).choose(limit, 0 if isinstance(order, Frugal) else None)


def _choose_within(
    planning: Forms,
    limit: int | None,
    budget: float | None,
    stock: StockChoice,
    current: Partitioning,
    joint: JointGraph,
) -> PeakChoice:
    if budget is None and current.is_region:
        own = choose_for_budget(joint, current.obligations, current.budget, stock)
        current.region_bytes = own.budget_bytes
        if own.budget_bytes is not None:
            return planning.choose_saving_at_most(
                limit or sys.maxsize, own.budget_bytes
            )
    return planning.choose(limit, 1 if limit is None and budget is None else budget)


def _sizes_near(limit: int, current: Partitioning) -> Sizes:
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
        if sizes.total_bytes(made) * current.order.runs >= limit:
            break
    return sizes


def _choose_for_range(
    stock: StockChoice,
    current: Partitioning,
    limit: int,
    dynamic: DynamicSizes,
    choose: Callable[[Sizes], PeakChoice],
) -> PeakChoice:
    joint, costs = current.joint, setting.cost_model()

    @functools.cache
    def default() -> list[fx.Node]:
        return stock(joint.graph, joint.node_info, 1)

    def simulated_peak(choice: PeakChoice | None, sizes: Sizes) -> int:
        resized = dataclasses.replace(choice.joint if choice else joint, sizes=sizes)
        if choice is None:
            return peak_of(default(), resized, current.obligations, costs)
        return peak_of(choice.saved, resized, choice.obligations, costs)

    if dynamic.varying:
        search = SizeSearch(dynamic.varying, dynamic.fixed, choose, simulated_peak)
        default_limit = int(limit * _TRUSTED_SHARE) if costs.inductor else limit
        choice, sizes = search.choice_and_range(limit, default_limit, headroom())
        dynamic.keep_to(sizes)
        most = {**sizes.most, **dynamic.fixed}
    else:
        choice, most = choose(Sizes(dynamic.fixed)), dynamic.fixed
    current.largest_sizes = {dynamic.name_of(s): size for s, size in most.items()}
    if dynamic.unbounded:
        current.warnings.append(
            f"peak_limit holds only until {dynamic.name_of(dynamic.unbounded[0])} "
            "grows past its traced value: a graph cannot be compiled again for a size "
            "whose range you declared, or under _sync_decision_cross_ranks. Give "
            "torch._dynamo.mark_dynamic a max, and the plan is made for that."
        )
    return choice


def predicted_peak(current: Partitioning, saved: list[fx.Node]) -> int | None:
    """Return the peak for these saved tensors, which may be another rank's choice."""
    choice = current.choice
    is_inflated = isinstance(current.order, Frugal) and not current.largest_sizes
    is_own = set(filter(tensors_of, choice.saved)) == set(filter(tensors_of, saved))
    if is_own and isinstance(choice, PeakChoice) and not is_inflated:
        return choice.peak
    try:
        return peak_of(saved, current.joint, current.obligations, setting.cost_model())
    except CannotModel as cause:
        _raise_if_bug(cause)
        return None


def footprint(current: Partitioning, saved: list[fx.Node]) -> Footprint | None:
    """Return None unless the step follows this graph."""
    if state.variant.get() is None:
        return None
    if not isinstance(current.choice, PeakChoice):
        return (
            unknown_footprint(current.joint)
            if isinstance(current.order, Frugal)
            else None
        )
    untiled = (
        widening_matmuls(
            dataclasses.replace(current.traced, sizes=current.choice.joint.sizes)
        )
        if current.traced
        else []
    )
    default = saved if current.choice.is_default else current.default
    return footprint_of(current.joint, saved, default, untiled)


def needs_protection(joint: JointGraph, is_default: bool) -> bool:
    """Only on the CPU does a dry run see the buffers that Inductor keeps for reuse."""
    return not is_default or joint.limited_devices != [torch.device("cpu")]


def _dry_run(
    current: Partitioning,
    joint: JointGraph,
    obligations: Obligations,
    costs: CostModel,
    is_tiled: bool,
    saved: list[fx.Node],
    is_default: bool,
    surroundings: Surroundings,
) -> Phases:
    # Inductor partitions small graphs of its own, for its patterns.
    token = state.partitioning.set(None)
    try:
        halves = _split_aside(joint, obligations, saved)
        if needs_protection(joint, is_default and not is_tiled):
            inductor.protect(halves)
        return lowered_phases(joint, halves, costs, surroundings, lowering.lower)
    except Exception as error:
        _raise_if_strict(error)
        current.warnings.append(
            f"Inductor could not be asked for a graph's peak ({error!r:.200}), so it "
            f"is taken to be {_UNCHECKED_MARGIN} times the simulated one."
        )
        simulated = phases_of(saved, joint, obligations, costs)
        return Phases(*(int(_UNCHECKED_MARGIN * each) for each in simulated))
    finally:
        state.partitioning.reset(token)


def _split_aside(
    joint: JointGraph, obligations: Obligations, saved: list[fx.Node]
) -> Halves:
    tensors = [n for n in saved if isinstance(n.meta.get("val"), torch.Tensor)]
    sizes = [n for n in saved if partitioners.is_sym_node(n)]
    module: Any = joint.graph.owning_module
    plain = {*tensors, *sizes}
    opaque = [n for n in saved if n not in plain]

    def extract(tensors: list[fx.Node]) -> Halves:
        modules = partitioners._extract_fwd_bwd_modules(
            module,
            tensors + opaque,
            sizes,
            num_fwd_outputs=joint.output_count,
        )
        # PyTorch lets an input share its metadata with the joint graph's node.
        for node in (node for half in modules for node in half.graph.nodes):
            node.meta = dict(node.meta)
        return Halves(*modules, joint.output_count)

    return split(joint, obligations, tensors, extract)


def _raise_if_bug(cause: CannotModel) -> None:
    if isinstance(cause, ReaderBug):
        _raise_if_strict(cause)


def _raise_if_strict(bug: Exception) -> None:
    """A bug of ours must not stop a user's compile, but it must fail the tests."""
    if os.environ.get("_TORCH_OVERLAY_STRICT"):
        raise bug
