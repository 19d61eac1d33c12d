"""Wrappers around the partitioner's two steps: choose what to save, then cut."""

from collections.abc import Callable
from typing import Any

from torch import fx

from .._options import Options
from .._report.status import GraphPlan, ledger
from . import cache, planning
from .tensors import storages_of


Modules = tuple[fx.GraphModule, fx.GraphModule]


def choose_saved_values(
    options: Options,
    stock: Callable[..., list[fx.Node]],
    joint_graph: fx.Graph,
    node_info: Any,
    memory_budget: float = 1,
) -> list[fx.Node]:
    plan = planning.Planning(joint_graph, memory_budget)
    planning.current.set(plan)
    saved = stock(joint_graph, node_info, memory_budget)
    plan.reason = plan.reason or _why_no_solver_ran(memory_budget)
    return saved


def _why_no_solver_ran(budget: float) -> str:
    if budget == 1:
        return "no solver ran: budget 1 is PyTorch's default plan"
    if budget == 0:
        return "no solver ran: budget 0 recomputes all that it can"
    return "no solver ran: a min-cut met the budget, or left nothing to choose"


def extract_modules(
    stock: Callable[..., Modules],
    joint_module: fx.GraphModule,
    saved_values: list[fx.Node],
    saved_sym_nodes: list[fx.Node],
    *args: Any,
    **kwargs: Any,
) -> Modules:
    plan = planning.current.get()
    planning.current.set(None)
    forward, backward = stock(
        joint_module, saved_values, saved_sym_nodes, *args, **kwargs
    )
    if plan is not None and plan.graph is joint_module.graph:
        record = GraphPlan(
            name=planning.graph_name(),
            budget=plan.budget,
            saved_bytes=_saved_bytes(forward.graph, kwargs["num_fwd_outputs"]),
            solver_ran=plan.solver_calls > 0,
            reason=plan.reason,
        )
        cache.remember(record)
        ledger.add(record)
    return forward, backward


def _saved_bytes(forward: fx.Graph, user_outputs: int) -> int:
    """Return the bytes that the forward keeps for the backward, beyond its inputs."""
    outputs = forward.find_nodes(op="output")[0].args[0]
    inputs = storages_of(forward.find_nodes(op="placeholder"))
    saved = storages_of(outputs[user_outputs:])
    return sum(size for storage, size in saved.items() if storage not in inputs)
