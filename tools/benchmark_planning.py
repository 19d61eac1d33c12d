"""Time the peak planner beside PyTorch's choice of saved values, on the same graph."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path

from reporting import describe_machine, markdown_table, RESULTS

import torch
from torch_overlay._hooks import peak_plan, tracing
from torch_overlay._hooks.budget_plan import Chooser
from torch_overlay._hooks.planning import Planning
from torch_overlay._options import Options
from torch_overlay._small_models import build


BUDGET, ROUNDS = 0.05, 3


def time_planners(stock: Chooser, plan: Planning) -> list[str]:
    def ours(options: Options) -> Callable[[], object]:
        return lambda: peak_plan.choose(
            stock, dataclasses.replace(plan, budget=BUDGET), options
        )

    stock_peak = peak_plan.predicted_peak(
        plan, stock(plan.graph, plan.node_info, BUDGET)
    )
    planners = [
        lambda: stock(plan.graph, plan.node_info, BUDGET),
        ours(Options(peak_limit=stock_peak)),
        ours(Options(planner="peak")),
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
    parser.add_argument("--layers", nargs="+", type=int, default=[32, 80])
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for layers in arguments.layers:
        print(f"llama, {layers} layers", file=sys.stderr)
        model, batch = build("llama", layers)
        rows.append([str(layers), *tracing.study(model, batch, {}, time_planners)])
    header = ["Layers", "Stock", "`peak_limit` at stock's peak", '`planner="peak"`']
    page = (
        "# Planning time\n\nWritten by `tools/benchmark_planning.py`; "
        f"[the method](../benchmarks.md). The Llama-style model at budget {BUDGET}, on "
        f"{describe_machine()}.\n\n{markdown_table(header, rows)}\n"
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "planning.md").write_text(page)
    print(page)


if __name__ == "__main__":
    main()
