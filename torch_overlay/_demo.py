"""Train a small Llama-style model on stock PyTorch and under the overlay."""

from contextlib import AbstractContextManager, nullcontext

import torch

from ._api import applied, revert
from ._hooks.observe import observed_solves
from ._probe import Probe
from ._report.text import format_table
from ._small_models import build


LAYERS, STEPS, BUDGET = 12, 3, 0.1


def main() -> None:
    print(
        f"Training a {LAYERS}-layer Llama-style model for {STEPS} steps on aot_eager, "
        f"with activation_memory_budget = {BUDGET}."
    )
    revert()  # in case TORCH_OVERLAY is set
    rows = [_train("stock", nullcontext()), _train("overlay", applied())]
    header = ["", "budget used", "FLOPs saved", "solver time", "gradient error", "loss"]
    print(f"\n{format_table(header, rows)}")


def _train(name: str, context: AbstractContextManager[None]) -> list[str]:
    print(f"  {name} ...", flush=True)
    model, batch = build("llama", LAYERS)
    torch.compiler.reset()
    with context, observed_solves(BUDGET) as solves:
        compiled = torch.compile(model, backend="aot_eager")
        step = Probe(model, batch).measure(compiled)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(STEPS):
        losses.append(compiled(*batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    (solve,) = solves
    return [
        name,
        f"{solve.memory_used / BUDGET:.1%}",
        f"{solve.runtime_saved:.3g}",
        f"{solve.seconds * 1000:.1f} ms",
        f"{step.gradient_error:.0e}",
        f"{losses[0].item():.3f} -> {losses[-1].item():.3f}",
    ]
