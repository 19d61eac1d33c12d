"""Sending the partitioner's knapsacks to the overlay's solver."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch._functorch import config, partitioners

from .._state import Observer, Solve, state
from ..solver import dp_knapsack_sliding_hirschberg


_SOLVER_NAME = "dp_knapsack_sliding_hirschberg"

Solution = tuple[float, list[int], list[int]]


def counted_solver(
    memory: Sequence[float], runtime: Sequence[float], max_memory: float
) -> Solution:
    state.count_solver_call()
    if partitioning := state.partitioning.get():
        partitioning.solver_calls += 1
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
    start = time.perf_counter()
    # Releases before 2.10 have no branch for this name.
    if state.options and solver_in_effect() == _SOLVER_NAME:
        solution = getattr(partitioners, _SOLVER_NAME)(memory, runtimes, max_memory)
    else:
        solution = stock(joint_graph, memory, runtimes, max_memory, *args, **kwargs)
    seconds, kept = time.perf_counter() - start, solution[1]
    if on_solve := state.observer.get(Observer()).on_solve:
        used, saved = (math.fsum(each[i] for i in kept) for each in (memory, runtimes))
        on_solve(Solve(used, saved, seconds))
    if partitioning := state.partitioning.get():
        ours = partitioning.solver_calls > 0
        who = "the" if ours else f"PyTorch's {solver_in_effect()!r}"
        partitioning.last_solve = (
            f"{who} solver kept {len(kept)} of {len(memory)} items"
        )
    return solution
