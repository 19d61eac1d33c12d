"""Wrappers around the partitioner's two steps: choose what to save, then cut."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

from torch import fx

from .._core.budget import choose_for_budget, StockChoice
from .._core.costs.model import CostModel
from .._core.graph.joint import JointGraph
from .._core.graph.nodes import tensors_of
from .._core.peak import peak_of, PeakChoice, PeakPlanning
from .._core.reader import CannotModel, ReaderBug
from .._core.rules import mutation, randomness
from .._core.rules.obligations import find_obligations
from .._options import Options
from .._state import Observer, Partitioning, state
from . import cache, compiles, inductor, records
from .dispatch import counted_solver
from .valuation import configured_estimator


Modules = tuple[fx.GraphModule, fx.GraphModule]


def choose_saved_values(
    stock: StockChoice, joint_graph: fx.Graph, node_info: Any, memory_budget: float = 1
) -> list[fx.Node]:
    joint, options = JointGraph(joint_graph, node_info), state.options
    if on_graph := state.observer.get(Observer()).on_graph:
        on_graph(stock, joint)
    if options is None or memory_budget < 0 or memory_budget > 1:
        return stock(joint_graph, node_info, memory_budget)
    if math.isnan(memory_budget):
        raise ValueError("activation_memory_budget must be from 0 to 1, got nan")
    # The default plan already keeps what is forced.
    forced_saves = memory_budget < 1 or options.plans_peak
    obligations = find_obligations(joint, forced_saves)
    current = Partitioning(joint, obligations, memory_budget)
    state.partitioning.set(current)
    try:
        choice = _choose_for_peak(stock, current, options)
        current.choice = choice or choose_for_budget(
            joint, obligations, memory_budget, stock
        )
    except BaseException:
        state.partitioning.set(None)
        raise
    return list(current.choice.saved)


def _choose_for_peak(
    stock: StockChoice, current: Partitioning, options: Options
) -> PeakChoice | None:
    if not options.plans_peak:
        return None
    costs = CostModel(inductor.is_compiling(), configured_estimator())
    try:
        planning = PeakPlanning(
            current.joint, current.obligations, costs, stock, counted_solver
        )
    except CannotModel as cause:
        _raise_if_strict(cause)
        current.unplanned_because = str(cause)
        return None
    budget = current.budget if options.planner == "peak" else None
    choice = planning.choose(options.peak_limit, budget)
    if costs.inductor and not choice.is_default:
        inductor.protect(current.joint.graph)
    return choice


def _raise_if_strict(cause: CannotModel) -> None:
    """A bug of ours must not stop a user's compile, but it must fail the tests."""
    if isinstance(cause, ReaderBug) and os.environ.get("_TORCH_OVERLAY_STRICT"):
        raise cause


def solve_min_cut(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Solve each min-cut only once for a graph, however many budgets are tried."""
    current = state.partitioning.get()
    if not current or kwargs or len(args) != 3 or args[0] is not current.joint.graph:
        return stock(*args, **kwargs)
    options = dataclasses.astuple(args[2])
    if options not in current.min_cuts:
        saved, banned = stock(*args)
        # Only tensors can be knapsack items; see the note in choose_for_budget().
        current.min_cuts[options] = saved, type(banned)(filter(tensors_of, banned))
    return current.min_cuts[options]


def extract_modules(
    stock: Callable[..., Modules],
    joint_module: fx.GraphModule,
    saved_values: list[fx.Node],
    saved_sym_nodes: list[fx.Node],
    *args: Any,
    **kwargs: Any,
) -> Modules:
    """Edit the graphs only here, after the ranks may have exchanged their choices."""
    current = state.partitioning.get()
    state.partitioning.set(None)
    if current is None or current.joint.graph is not joint_module.graph:
        return stock(joint_module, saved_values, saved_sym_nodes, *args, **kwargs)

    joint = current.joint
    in_backward = joint.backward_nodes(saved_values + saved_sym_nodes)
    peak = _predicted_peak(current, saved_values)
    mutation.save_old_values(joint, current.obligations.overwritten, saved_values)
    forward, backward = stock(
        joint_module, saved_values, saved_sym_nodes, *args, **kwargs
    )
    mutation.drop_repeated_updates(backward)
    saved_bytes = _saved_bytes(joint, forward.graph, kwargs["num_fwd_outputs"])
    saved_bytes += randomness.replay_repeated_draws(
        joint_module, forward, backward, in_backward, len(saved_sym_nodes)
    )
    record = records.describe(current, saved_bytes, peak, in_backward)
    cache.remember(record)
    compiles.report(record)
    return forward, backward


def _predicted_peak(current: Partitioning, saved: list[fx.Node]) -> int | None:
    choice = current.choice
    if isinstance(choice, PeakChoice):
        is_own = set(filter(tensors_of, choice.saved)) == set(filter(tensors_of, saved))
        if is_own:
            return choice.peak
    costs = CostModel(inductor.is_compiling())
    try:
        return peak_of(saved, current.joint, current.obligations, costs)
    except CannotModel as cause:
        _raise_if_strict(cause)
        return None


def _saved_bytes(joint: JointGraph, forward: fx.Graph, user_outputs: int) -> int:
    """Return the bytes that the forward keeps for the backward, beyond its inputs."""
    outputs = forward.find_nodes(op="output")[0].args[0]
    inputs = joint.sizes.storages(forward.find_nodes(op="placeholder"))
    saved = joint.sizes.storages(outputs[user_outputs:])
    return sum(size for storage, size in saved.items() if storage not in inputs)
