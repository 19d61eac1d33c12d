"""Whole training loops under ``memory_limit``: their rows, and their table."""

import functools
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from reporting import markdown_table

import torch
import torch_overlay
from benchmarks import loops
from torch_overlay._cli.models import Shape


Row = dict[str, Any]

LAYERS, SHAPE = 6, Shape(vocabulary=256)
_TINY = Shape(width=8, vocabulary=16, batch=2, tokens=16)
_WARM_STEPS, _ROUNDS, _STEPS_IN_A_ROUND = 9, 100, 4


def trial_row(loop: loops.Loop, make_task: Callable[..., Any], backend: str) -> Row:
    trial = loops.trial(loop, make_task, backend)
    frames = Counter(graph.name.rpartition("/")[0] for graph in trial.status.graphs)
    return {
        "loop": loop.__name__,
        "first": trial.peaks[0] / trial.limit,
        "highest": max(trial.peaks) / trial.limit,
        "eager": trial.eager_peak / trial.limit,
        "by_hand": trial.by_hand_peak / trial.limit,
        "reported": trial.status.step.peak / max(trial.peaks),
        "recomputed": trial.recomputed,
        "error": trial.error,
        "compiles": max(frames.values()),
        "step_seconds": trial.seconds,
    }


def rows(names: list[str], backend: str, device: str) -> Iterator[Row]:
    make_task = functools.partial(loops.TransformersTask, LAYERS, SHAPE, device)
    for loop in loops.LOOPS:
        if loop.__name__ in names:
            print(f"loop: {loop.__name__}", file=sys.stderr)
            row = trial_row(loop, make_task, backend)
            yield row | {"watching_seconds": _watching_seconds(loop, device)}


def _watching_seconds(loop: loops.Loop, device: str) -> float:
    """Return what the overlay adds to a settled step, on PyTorch's default plans.

    It does not grow with the tensors, so tiny ones keep the noise down.
    """

    def warm_steps() -> loops.Steps:
        # Dynamo keeps the compiles of different backend objects apart.
        backend = functools.partial(torch._dynamo.lookup_backend("aot_eager"))
        task = loops.TransformersTask(LAYERS, _TINY, device)
        steps = loop(task, lambda function: torch.compile(function, backend=backend))
        for _ in range(_WARM_STEPS):
            next(steps)
        return steps

    def least_seconds(steps: loops.Steps) -> float:
        times = []
        for _ in range(_STEPS_IN_A_ROUND):
            start = time.thread_time()
            next(steps)
            times.append(time.thread_time() - start)
        return min(times)

    torch.compiler.reset()
    stock, added = warm_steps(), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_overlay was applied after")
        with torch_overlay.applied(memory_limit="100%"):
            watched = warm_steps()
            for _ in range(_ROUNDS):
                with torch_overlay.applied():
                    without = least_seconds(stock)
                added.append(least_seconds(watched) - without)
    return statistics.median(added)


def section(name: str, run: dict[str, Any]) -> str:
    header = (
        "Loop|Peak over limit: eager|By hand|Ours, first step|Ours, highest"
        "|Reported over counted|Recomputed, of by hand's|Weight error|Compiles|Watching"
    )
    cells = [
        [
            row["loop"],
            *(f"{row[key]:.2f}" for key in ("eager", "by_hand", "first")),
            *(f"{row[key]:.3f}" for key in ("highest", "reported")),
            f"{row['recomputed']:.0%}",
            f"{row['error']:.0e}",
            str(row["compiles"]),
            f"{row['watching_seconds'] / row['step_seconds']:.1%}",
        ]
        for row in run["rows"]
    ]
    return (
        f"## Loops under `memory_limit`, run `{name}`\n\n`{run['backend']}` on "
        f"{run['machine']}.\n\n{markdown_table(header.split('|'), cells)}"
    )
