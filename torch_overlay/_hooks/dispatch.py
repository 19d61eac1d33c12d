"""Sending the partitioner's knapsacks to the overlay's solver."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._functorch import config, partitioners

from .._report.status import ledger
from ..solver import dp_knapsack_sliding_hirschberg
from . import planning


SOLVER_NAME = "dp_knapsack_sliding_hirschberg"

Solution = tuple[float, list[int], list[int]]


def counted_solver(
    memory: Sequence[float], runtime: Sequence[float], max_memory: float
) -> Solution:
    ledger.count_solver_call()
    if plan := planning.current.get():
        plan.solver_calls += 1
    return dp_knapsack_sliding_hirschberg(memory, runtime, max_memory)


def solver_in_effect() -> str:
    solver = config.activation_memory_budget_solver
    return solver if isinstance(solver, str) else "custom"


def run_solver(
    stock: Callable[..., Solution],
    joint_graph: Any,
    memory: list[float],
    runtimes: list[float],
    max_memory: float,
    *args: Any,
    **kwargs: Any,
) -> Solution:
    # Releases before 2.10 have no branch for this name.
    if solver_in_effect() == SOLVER_NAME:
        solution = getattr(partitioners, SOLVER_NAME)(memory, runtimes, max_memory)
    else:
        solution = stock(joint_graph, memory, runtimes, max_memory, *args, **kwargs)
    if plan := planning.current.get():
        who = "the" if plan.solver_calls else f"PyTorch's {solver_in_effect()!r}"
        plan.reason = f"{who} solver kept {len(solution[1])} of {len(memory)} items"
    return solution
