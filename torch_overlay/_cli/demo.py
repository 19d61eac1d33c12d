"""Train a small Llama-style model on stock PyTorch and under the overlay."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch
from torch._functorch import config

from .._api import applied, revert
from .._patching import switch
from .._report.text import format_bytes, format_table
from .._state import Observer, Solve
from .models import build
from .probe import Probe, Step


LAYERS, STEPS, BUDGET, PEAK_LIMIT = 12, 3, 0.1, "12MiB"


def main() -> None:
    print(
        f"Training a {LAYERS}-layer Llama-style model for {STEPS} steps on aot_eager."
    )
    # The user's own settings would change what is compared.
    revert()
    for variable in ("TORCH_OVERLAY_PEAK_LIMIT", "TORCH_OVERLAY_PLANNER"):
        os.environ.pop(variable, None)
    stock = _train("stock", nullcontext())
    overlay = _train("overlay", applied())
    limited = _train(f"peak_limit={PEAK_LIMIT}", applied(peak_limit=PEAK_LIMIT))

    print(f"\nThe knapsack at activation_memory_budget = {BUDGET}:")
    rows = [
        [
            name,
            f"{solve.memory_used / BUDGET:.1%}",
            f"{solve.runtime_saved:.3g}",
            f"{solve.seconds * 1000:.1f} ms",
        ]
        for name, solves, _, _ in (stock, overlay)
        for solve in solves
    ]
    print(format_table(["", "budget used", "FLOPs saved", "solver time"], rows))

    print("\nThe step, as the allocator saw it:")
    rows = [
        [
            name,
            format_bytes(step.peak),
            f"{step.recomputed:.0%}",
            f"{step.gradient_error:.0e}",
            f"{losses[0]:.3f} -> {losses[-1]:.3f}",
        ]
        for name, _, step, losses in (stock, overlay, limited)
    ]
    print(format_table(["", "peak", "recomputed", "gradient error", "loss"], rows))


def _train(
    name: str, context: AbstractContextManager[None]
) -> tuple[str, list[Solve], Step, list[float]]:
    print(f"  {name} ...", flush=True)
    model, batch = build("llama", LAYERS)
    torch.compiler.reset()
    solves: list[Solve] = []
    with (
        context,
        switch.observing(Observer(on_solve=solves.append)),
        config.patch(activation_memory_budget=BUDGET),
    ):
        compiled = torch.compile(model, backend="aot_eager")
        step = Probe(model, batch).measure(compiled)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(STEPS):
        loss = compiled(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return name, solves, step, losses
