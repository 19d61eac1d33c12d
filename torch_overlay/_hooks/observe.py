"""Watching and steering PyTorch's partitioner from outside, for the demo."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch._functorch import config, partitioners

from .dispatch import Solution
from .rebinding import Rebindings


class Solve(NamedTuple):
    memory_used: float
    runtime_saved: float
    seconds: float


@contextmanager
def observed_solves(budget: float) -> Iterator[list[Solve]]:
    """Set the budget, and list every knapsack solved, whoever solves it."""
    solves: list[Solve] = []
    name = "_optimize_runtime_with_given_memory"
    dispatch = getattr(partitioners, name)

    def timed(graph: Any, memory: Any, runtimes: Any, *args: Any) -> Solution:
        start = time.perf_counter()
        solution = dispatch(graph, memory, runtimes, *args)
        seconds = time.perf_counter() - start
        used, saved = (math.fsum(x[i] for i in solution[1]) for x in (memory, runtimes))
        solves.append(Solve(used, saved, seconds))
        return solution

    spy = Rebindings()
    spy.switch_to({(partitioners, name): timed})
    try:
        with config.patch(activation_memory_budget=budget):
            yield solves
    finally:
        spy.switch_to({})
