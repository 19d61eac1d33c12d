"""Running one solver on one case, in its own process, under caps. Linux only."""

import math
import multiprocessing
import os
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch._functorch._activation_checkpointing import knapsack
from torch_overlay._solver.knapsack_hirschberg import (
    dp_knapsack_sliding_hirschberg as first_patch,
)
from torch_overlay.solver import dp_knapsack_sliding_hirschberg

from .solver_cases import Case


def _or_tools(case: Case) -> list[int]:
    from ortools.sat.python import cp_model

    model = cp_model.CpModel()
    picks = [model.new_bool_var("") for _ in case.memory]
    sizes = [round(size * case.to_integer) for size in case.memory]
    capacity = math.floor(case.budget * case.to_integer * (1 + 1e-12))
    model.add(cp_model.LinearExpr.weighted_sum(picks, sizes) <= capacity)
    scale = 1 if all(value % 1 == 0 for value in case.runtime) else 10**6
    values = [round(value * scale) for value in case.runtime]
    model.maximize(cp_model.LinearExpr.weighted_sum(picks, values))
    search = cp_model.CpSolver()
    search.parameters.num_workers = 1
    search.solve(model)
    return [index for index, pick in enumerate(picks) if search.value(pick)]


def _stock(name: str) -> Callable[[Case], list[int]]:
    return lambda case: getattr(knapsack, name)(*case[2:5])[1]


PEERS: dict[str, Callable[[Case], list[int]]] = {
    "ours": lambda case: dp_knapsack_sliding_hirschberg(*case[2:5])[1],
    "ours, first patch": lambda case: first_patch(*case[2:5])[1],
    "dp": _stock("dp_knapsack"),
    "stock Hirschberg": _stock("dp_knapsack_sliding_hirschberg"),
    "ilp": _stock("ilp_knapsack"),
    "greedy": _stock("greedy_knapsack"),
    "OR-Tools": _or_tools,
}


def measure(peer: str, case: Case, seconds: float, mebibytes: int) -> dict[str, Any]:
    """Return the peer's time, memory and plan quality, or its ``failure``."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_child, args=(peer, case, mebibytes, sender)
    )
    child.start()
    sender.close()
    try:
        ready = receiver.recv()
        if ready is not None:
            return ready
        return receiver.recv() if receiver.poll(seconds) else {"failure": "time cap"}
    except EOFError:
        return {"failure": "crashed"}
    finally:
        child.kill()
        child.join()


def _child(peer: str, case: Case, mebibytes: int, sender: Connection) -> None:
    # HiGHS prints from C.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)
    try:
        PEERS[peer](Case("", "warm-up", [0.2, 0.3, 0.4], [2, 3, 5], 0.6, 10))
        mapped = int(Path("/proc/self/statm").read_text().split()[0])
        cap = mapped * resource.getpagesize() + mebibytes * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        sender.send(None)
        sender.send(_timed(PEERS[peer], case))
    except Exception as error:
        no_memory = isinstance(error, MemoryError) or "alloc" in str(error)
        sender.send({"failure": "memory cap" if no_memory else repr(error)})


def _timed(solve: Callable[[Case], list[int]], case: Case) -> dict[str, Any]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times: list[float] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        while len(times) < 7 and sum(times) < 0.5:
            start = time.perf_counter()
            saved = solve(case)
            times.append(time.perf_counter() - start)
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    overrun = math.fsum(case.memory[i] for i in saved) / case.budget - 1
    return {
        "seconds": float(f"{statistics.median(times):.4g}"),
        "added_mib": round(added / 1024, 1),
        "overrun": overrun if overrun > 1e-12 else 0,
        "value": math.fsum(case.runtime[i] for i in saved),
        "warned": any(each.category is RuntimeWarning for each in caught),
    }
