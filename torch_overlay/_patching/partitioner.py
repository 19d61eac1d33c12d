"""Wrappers around the partitioner's two steps: choose what to save, then split."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo.utils import dynamo_timed

from .._graphs.graph.joint import JointGraph
from .._graphs.graph.nodes import tensors_of
from .._graphs.policy import limits, setting
from .._graphs.policy.budget import choose_for_budget, StockChoice
from .._graphs.policy.peak import PeakChoice
from .._graphs.policy.requests import accumulates_in_place, logits_get_gradients
from .._graphs.prediction.footprint import unknown_footprint
from .._graphs.rewrites.absent_tangents import (
    accept_zero_tensors,
    without_logits_tangent,
)
from .._graphs.rewrites.accumulation import with_accumulation
from .._graphs.rules.constraints import find_constraints
from .._graphs.rules.replay import clear_checkpoint_marks
from .._graphs.rules.split import split
from .._options import Options
from .._state import Observer, Partitioning, state
from . import cache, compiles, our_series, peak_choice, plans, records
from .input_names import leaves_among


Modules = tuple[fx.GraphModule, fx.GraphModule]


def count_outputs(
    stock: Callable[..., Any], joint_module: fx.GraphModule, *, num_fwd_outputs: int
) -> Any:
    """Note the number of outputs, which ``choose_saved_values_set`` is not given."""
    state.output_count.set(num_fwd_outputs)
    return stock(joint_module, num_fwd_outputs=num_fwd_outputs)


def choose_saved_values(*args: Any, **kwargs: Any) -> list[fx.Node]:
    with dynamo_timed("torch_overlay.plan"):
        return _choose_saved_values(*args, **kwargs)


def _choose_saved_values(
    stock: StockChoice, joint_graph: fx.Graph, node_info: Any, memory_budget: float = 1
) -> list[fx.Node]:
    joint = JointGraph(joint_graph, node_info, state.output_count.get())
    if on_graph := state.observer.get(Observer()).on_graph:
        on_graph(stock, joint)
    options, is_invalid = state.options, memory_budget < 0 or memory_budget > 1
    if options is None or is_invalid or our_series.has_a_limit():
        return stock(joint_graph, node_info, memory_budget)
    if math.isnan(memory_budget):
        raise ValueError("activation_memory_budget must be from 0 to 1, got nan")
    request = plans.current_request()
    # A CUDA graph's replay would skip the Python op that adds gradients in place.
    if accumulates_in_place(request) and not setting.uses_cuda_graphs():
        joint = with_accumulation(joint, leaves_among(joint.inputs))
    if _expects_no_gradient_for_logits(options):
        joint = without_logits_tangent(joint)
    # The default plan already keeps what is forced.
    forced_saves = memory_budget < 1 or options.plans_peak
    constraints = find_constraints(joint, forced_saves, setting.replay_devices(joint))
    current = Partitioning(joint, constraints, memory_budget)
    current.request = request
    state.partitioning.set(current)
    try:
        if options.plans_peak:
            current.choice = peak_choice.choose_for_peak(stock, current, options)
        if current.choice and current.choice.joint.graph is not joint_graph:
            current.traced, current.constraints = joint, current.choice.constraints
            current.joint = dataclasses.replace(current.choice.joint, sizes=joint.sizes)
        if current.choice is None:
            current.choice = choose_for_budget(joint, constraints, memory_budget, stock)
    except BaseException:
        state.partitioning.set(None)
        raise
    return list(current.choice.saved)


def _expects_no_gradient_for_logits(options: Options) -> bool:
    """Say whether to plan for returned logits whose gradient takes no memory.

    Not under ``peak_limit``, which must hold even if they get a real gradient, nor
    under CUDA graphs, which copy their inputs.
    """
    return (
        options.memory_limit is not None
        and options.peak_limit is None
        and state.compiling.get() is not None
        and not setting.uses_cuda_graphs()
        and not logits_get_gradients(plans.current_request())
    )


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
    if (
        current is None
        or (current.traced or current.joint).graph is not joint_module.graph
    ):
        modules = stock(joint_module, saved_values, saved_sym_nodes, *args, **kwargs)
        accept_zero_tensors(modules[1])  # a dry run's is edited as the real one will be
        return modules
    state.partitioning.set(None)

    joint, choice = current.joint, current.choice
    in_backward = joint.backward_nodes(saved_values + saved_sym_nodes)
    peak = peak_choice.predicted_peak(current, saved_values)
    footprint = peak_choice.footprint(current, saved_values)
    if footprint is not None and len(joint.limited_devices) > 1:
        # A footprint adds up all devices, and each has a limit of its own.
        footprint = unknown_footprint(joint)
    halves = split(
        joint,
        current.constraints,
        stock,
        saved_values,
        saved_sym_nodes,
        *args,
        **kwargs,
    )
    if footprint is not None and (width := accept_zero_tensors(halves.backward)):
        footprint = dataclasses.replace(footprint, logits_width=width)
    plans.keep_footprint(footprint)
    clear_checkpoint_marks(joint_module.graph)
    if isinstance(choice, PeakChoice) and setting.is_inductor_compiling():
        limits.protect(halves, joint, choice.is_default)
    record = records.describe(current, halves, peak, in_backward)
    cache.remember(record, footprint)
    compiles.report(record)
    return halves.forward, halves.backward
