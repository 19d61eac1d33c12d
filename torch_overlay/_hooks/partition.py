"""Wrappers around the partitioner's two steps: choose what to save, then cut."""

import math
from collections.abc import Callable
from typing import Any

from torch import fx

from .._options import Options
from .._report.status import GraphPlan, ledger
from .._report.text import format_bytes
from . import (
    budget_plan,
    cache,
    graph_count,
    mutation,
    peak_plan,
    planning,
    randomness,
    valuation,
)
from .joint_graph import backward_nodes
from .obligations import find_obligations
from .planning import Planning
from .tensors import storages_of


Modules = tuple[fx.GraphModule, fx.GraphModule]


def choose_saved_values(
    options: Options,
    stock: budget_plan.Chooser,
    joint_graph: fx.Graph,
    node_info: Any,
    memory_budget: float = 1,
) -> list[fx.Node]:
    if math.isnan(memory_budget):
        raise ValueError("activation_memory_budget must be from 0 to 1, got nan")
    if not 0 <= memory_budget <= 1:
        return stock(joint_graph, node_info, memory_budget)  # raises PyTorch's error
    # The default plan already keeps what is forced.
    forced_saves = memory_budget < 1 or options.plans_peak
    obligations = find_obligations(joint_graph, node_info, forced_saves)
    plan = Planning(joint_graph, node_info, memory_budget, obligations)
    planning.current.set(plan)
    try:
        if options.plans_peak:
            return peak_plan.choose(stock, plan, options)
        return budget_plan.choose(stock, plan)
    except BaseException:
        planning.current.set(None)
        raise


def extract_modules(
    stock: Callable[..., Modules],
    joint_module: fx.GraphModule,
    saved_values: list[fx.Node],
    saved_sym_nodes: list[fx.Node],
    *args: Any,
    **kwargs: Any,
) -> Modules:
    """Edit the graphs only here, after the ranks may have exchanged their plans."""
    plan = planning.current.get()
    planning.current.set(None)
    if plan is None or plan.graph is not joint_module.graph:
        return stock(joint_module, saved_values, saved_sym_nodes, *args, **kwargs)

    in_backward = backward_nodes(plan.node_info, saved_values + saved_sym_nodes)
    peak = peak_plan.predicted_peak(plan, saved_values)
    mutation.save_old_values(plan.graph, plan.node_info, saved_values)
    forward, backward = stock(
        joint_module, saved_values, saved_sym_nodes, *args, **kwargs
    )
    mutation.drop_repeated_updates(backward)
    saved_bytes = _saved_bytes(forward.graph, kwargs["num_fwd_outputs"])
    saved_bytes += randomness.replay_repeated_draws(
        joint_module, forward, backward, in_backward, len(saved_sym_nodes)
    )
    record = _record(plan, saved_bytes, peak, in_backward)
    cache.remember(record)
    ledger.add(record)
    graph_count.note_graph(record.name)
    return forward, backward


def _saved_bytes(forward: fx.Graph, user_outputs: int) -> int:
    """Return the bytes that the forward keeps for the backward, beyond its inputs."""
    outputs = forward.find_nodes(op="output")[0].args[0]
    inputs = storages_of(forward.find_nodes(op="placeholder"))
    saved = storages_of(outputs[user_outputs:])
    return sum(size for storage, size in saved.items() if storage not in inputs)


def _record(
    plan: Planning, saved_bytes: int, peak: int | None, in_backward: set[fx.Node]
) -> GraphPlan:
    reason = plan.reason
    if plan.budget_bytes is not None and saved_bytes > plan.budget_bytes:
        excess = format_bytes(saved_bytes - plan.budget_bytes)
        reason += f"; over the budget by {excess}, {_why_over_budget(plan)}"
    recomputed = filter(plan.node_info.is_required_fw, in_backward)
    return GraphPlan(
        name=planning.graph_name(),
        budget=plan.budget,
        budget_bytes=plan.budget_bytes,
        saved_bytes=saved_bytes,
        predicted_peak=peak,
        solver_ran=plan.solver_calls > 0,
        reason=reason,
        warnings=(
            *plan.warnings,
            *valuation.unvalued_op_warnings(recomputed, plan.reader is not None),
        ),
    )


def _why_over_budget(plan: Planning) -> str:
    obligations = plan.obligations
    needs = []
    if obligations.random_bytes:
        needs.append("the random draws")
    if obligations.records.keys() - obligations.random_bytes.keys():
        needs.append("the forced saves")
    if needs:
        return f"since correctness needs {' and '.join(needs)}"
    return "for tensors that are not the solver's items"
