"""Train a small Llama-style model on stock PyTorch and under the overlay."""

import functools
import os
import textwrap
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch import config

from .._api import applied, revert, status
from .._patching import switch
from .._report.text import format_bytes, format_table
from .._state import Observer, Solve
from .models import build, checkpointed
from .probe import observe


LAYERS, STEPS, BUDGET, MEMORY_LIMIT = 12, 4, 0.1, "32MiB"


def main() -> None:
    print(
        f"Training a {LAYERS}-layer Llama-style model for {STEPS} steps on aot_eager."
    )
    # The user's own settings would change what is compared.
    revert()
    for option in ("COMPILE", "MEMORY_LIMIT", "PEAK_LIMIT", "PLANNER"):
        os.environ.pop(f"TORCH_OVERLAY_{option}", None)
    compile = functools.partial(torch.compile, backend="aot_eager")
    limit = {"memory_limit": MEMORY_LIMIT}
    runs = [
        _train("no checkpoints", lambda model: model),
        _train("each layer checkpointed", checkpointed),
        # The script itself compiles nothing.
        _train(f"memory_limit={MEMORY_LIMIT}", lambda model: model, **limit),
        _train("the same, with compile", lambda m: m, compile="aot_eager", **limit),
    ]
    with config.patch(activation_memory_budget=BUDGET):
        runs.append(_train(f"stock, budget {BUDGET}", compile))
        runs.append(_train(f"overlay, budget {BUDGET}", compile, replace_dp=True))

    print("\nThe step as the allocator saw it, with weights and optimizer state:")
    rows = [
        [
            run.name,
            format_bytes(run.peak),
            f"{run.recomputed:.0%}",
            f"{max(abs(a - b) for a, b in zip(run.weights, runs[0].weights)):.0e}",
            f"{run.losses[0]:.3f} -> {run.losses[-1]:.3f}",
        ]
        for run in runs
    ]
    print(format_table(["", "peak", "recomputed", "weight error", "loss"], rows))

    print(f"\nThe knapsack at activation_memory_budget = {BUDGET}:")
    rows = [
        [
            run.name.partition(",")[0],
            f"{solve.memory_used / BUDGET:.1%}",
            f"{solve.runtime_saved:.3g}",
            f"{solve.seconds * 1000:.1f} ms",
        ]
        for run in runs[-2:]
        for solve in run.solves
    ]
    print(format_table(["", "budget used", "FLOPs saved", "solver time"], rows))


class _Run(NamedTuple):
    name: str
    solves: list[Solve]
    peak: int
    recomputed: float
    weights: list[float]  # as a tensor, they would count against a later limit
    losses: list[float]


def _train(name: str, wrap: Callable[[Any], Any], **options: Any) -> _Run:
    print(f"  {name} ...", flush=True)
    model, batch = build("llama", LAYERS)
    optimizer = torch.optim.AdamW(model.parameters())
    _, forward_flops = observe(lambda: model(*batch))
    _, eager_flops = observe(lambda: model(*batch).backward())
    model.zero_grad()
    solves: list[Solve] = []
    losses: list[float] = []

    def step(loss_of: Callable[..., Tensor]) -> None:
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    torch.compiler.reset()
    with (
        applied(**options) if options else nullcontext(),
        switch.observing(Observer(on_solve=solves.append)),
    ):
        loss_of = wrap(model)
        for _ in range(STEPS - 1):
            step(loss_of)
        peak, flops = observe(lambda: step(loss_of))
        for found in status().models:
            print(textwrap.indent(str(found), "    "))
    moments = (each for state in optimizer.state.values() for each in state.values())
    resting = sum(each.nbytes for each in (*model.parameters(), *moments, *batch))
    recomputed = (flops - eager_flops) / forward_flops
    weights = torch.cat([w.detach().flatten() for w in model.parameters()])
    return _Run(name, solves, resting + peak, recomputed, weights.tolist(), losses)
