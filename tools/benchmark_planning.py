"""Time the peak planner beside PyTorch's choice of saved values, on the same graph."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reporting import describe_machine, markdown_table, RESULTS

import torch
from torch import fx, Tensor
from torch_overlay._cli.models import build
from torch_overlay._graphs.costs.model import CostModel
from torch_overlay._graphs.graph.joint import JointGraph
from torch_overlay._graphs.policy.budget import StockChoice
from torch_overlay._graphs.policy.peak import peak_of, PeakPlanning
from torch_overlay._graphs.policy.variants import Variants
from torch_overlay._graphs.rules.constraints import find_constraints
from torch_overlay._sizing.explain import tracing
from torch_overlay.solver import dp_knapsack_sliding_hirschberg


BUDGET, ROUNDS = 0.05, 3


def unrolled_rnn(inputs: Tensor, weight: Tensor) -> Tensor:
    """Its states are stacked, so ever more tensors cross each point of the forward."""
    states = [inputs[0]]
    for step in inputs[1:].unbind():
        states.append((step + states[-1] @ weight).tanh())
    return torch.stack(states).square().sum()


def time_planners(stock: StockChoice, joint: JointGraph) -> list[str]:
    def stock_choice() -> list[fx.Node]:
        return stock(joint.graph, joint.node_info, BUDGET)

    def ours(limit: int | None, budget: float | None) -> object:
        constraints = find_constraints(joint, forced_saves=True)
        planning = PeakPlanning(
            joint, constraints, CostModel(), stock, dp_knapsack_sliding_hirschberg
        )
        return Variants(joint, lambda *_: planning, may_tile=False).choose(
            limit, budget
        )

    constraints = find_constraints(joint, forced_saves=True)
    stock_peak = peak_of(stock_choice(), joint, constraints, CostModel())
    planners: list[Callable[[], object]] = [
        stock_choice,
        lambda: ours(stock_peak, None),
        lambda: ours(None, BUDGET),
    ]
    best = [float("inf")] * len(planners)
    for _ in range(ROUNDS):
        for index, planner in enumerate(planners):
            start = time.process_time()
            planner()
            best[index] = min(best[index], time.process_time() - start)
    return [f"{seconds:.2f} s ({seconds / best[0]:.2f}x)" for seconds in best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="*", type=int, default=[32, 80])
    parser.add_argument("--rnn-steps", nargs="*", type=int, default=[125, 250, 500])
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases: dict[str, Any] = {
        f"Llama-style, {layers} layers": build("llama", layers)
        for layers in arguments.layers
    }
    for steps in arguments.rnn_steps:
        inputs = torch.randn(steps, 64, 32), torch.randn(32, 32, requires_grad=True)
        cases[f"Unrolled RNN, {steps} steps"] = unrolled_rnn, inputs
    rows = []
    for name, (model, batch) in cases.items():
        print(name, file=sys.stderr)
        rows.append([name, *tracing.study(model, batch, {}, time_planners)])
    header = ["Model", "Stock", "`peak_limit` at stock's peak", '`planner="peak"`']
    page = (
        "# Planning time\n\nWritten by `tools/benchmark_planning.py`; "
        f"[the method](../benchmarks.md). At budget {BUDGET}, on "
        f"{describe_machine()}.\n\n{markdown_table(header, rows)}\n"
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "planning.md").write_text(page)
    print(page)


if __name__ == "__main__":
    main()
