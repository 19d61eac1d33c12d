"""Measure the peak planner beside stock PyTorch, and write tables and a plot."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import floor_report, peak_report, step_report
from benchmarks.loops import LOOPS
from benchmarks.named_models import build
from benchmarks.tensor_bytes import restart_with_the_counter
from reporting import describe_machine, RESULTS, save_run

import torch
import torch_overlay
from torch import Tensor
from torch._functorch import config
from torch_overlay._cli import models
from torch_overlay._cli.probe import Probe


MODELS = ["llama:32", "gpt2:32", "bert:32", "hf-t5:8", "hf-vit:12", "hf-resnet:12"]
LOOP_NAMES = [loop.__name__ for loop in LOOPS]
BUDGETS = [0, 0.05, 0.2, 0.4, 0.7, 1]

Row = dict[str, Any]


class Bench:
    def __init__(self, spec: str, backend: str, device: str) -> None:
        self.spec, self.backend = spec, backend
        self.model, self.batch = build(spec, device)
        self.probe = Probe(self.model, self.batch)

    def measured(self, kind: str, loss: Callable[..., Tensor]) -> Row:
        row = {"model": self.spec, "kind": kind, **self.probe.measure(loss)._asdict()}
        times = []
        for _ in range(3):
            start = time.perf_counter()
            loss(*self.batch).backward()
            if self.batch[0].is_cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
            self.model.zero_grad()
        return row | {"step_seconds": round(statistics.median(times), 4)}

    def compiled(self, kind: str, budget: float = 1, **options: Any) -> Row:
        print(f"{self.spec}: {kind} {options or ''} budget {budget}", file=sys.stderr)
        torch.compiler.reset()
        with (
            torch_overlay.applied(**options) if options else contextlib.nullcontext(),
            config.patch(activation_memory_budget=budget, enable_autograd_cache=False),
        ):
            loss = torch.compile(self.model, backend=self.backend, fullgraph=True)
            row = self.measured(kind, loss) | {"budget": budget, **options}
            for plan in torch_overlay.status().graphs:
                row["predicted"] = plan.predicted_peak
        return row

    def run(self, budgets: list[float]) -> Iterator[Row]:
        if isinstance(self.model, models.LanguageModel):
            yield self.measured("by hand", models.checkpointed(self.model))
        lowest = self.compiled("lowest", 0, planner="peak")
        yield lowest
        yield self.compiled("share", 0.05, planner="peak")
        yield self.compiled("tight", peak_limit=int(lowest["predicted"] * 1.1))
        for budget in budgets:
            stock = self.compiled("stock", budget)
            yield stock
            yield self.compiled("matched", peak_limit=stock["peak"]) | {
                "budget": budget
            }


def _rows(arguments: argparse.Namespace) -> tuple[str, Iterator[Row]]:
    where = arguments.backend, arguments.device
    if arguments.floor:
        return "floor", floor_report.rows(*where)
    if arguments.loops is not None:
        return "loops", step_report.rows(arguments.loops or LOOP_NAMES, *where)
    benches = (Bench(spec, *where) for spec in arguments.models)
    return "peak", (row for bench in benches for row in bench.run(arguments.budgets))


def _saved(folder: Path, kind: str) -> dict[str, Any]:
    paths = sorted(folder.glob(f"{kind}-*.json"))
    return {p.stem.partition("-")[2]: json.loads(p.read_text()) for p in paths}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, metavar="NAME:LAYERS")
    parser.add_argument(
        "--loops",
        nargs="*",
        choices=LOOP_NAMES,
        help="train under memory_limit instead, in these loops or in all",
    )
    parser.add_argument(
        "--floor",
        action="store_true",
        help="compare ways to fit a real vocabulary instead",
    )
    parser.add_argument("--budgets", nargs="+", type=float, default=BUDGETS)
    parser.add_argument(
        "--backend", choices=["aot_eager", "inductor"], default="aot_eager"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--name", help="of the saved run (default: DEVICE-BACKEND)")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of PyTorch")
    if arguments.loops is not None and arguments.device == "cpu":
        restart_with_the_counter()
    torch.set_num_threads(1)

    name = arguments.name or f"{arguments.device}-{arguments.backend}"
    where = torch.cuda.get_device_name() if arguments.device == "cuda" else "one thread"
    facts = {"machine": f"{describe_machine()}, {where}", "backend": arguments.backend}
    facts["device"] = arguments.device
    kind, measured = _rows(arguments)
    rows: list[Row] = []
    for row in measured:
        rows.append(row)
        save_run(arguments.out / f"{kind}-{name}.json", facts, rows)

    runs = _saved(arguments.out, "peak")
    sections = [
        report.section(*run)
        for kind, report in [("floor", floor_report), ("loops", step_report)]
        for run in _saved(arguments.out, kind).items()
    ]
    if not runs and not sections:
        parser.error(f"no models were named, and {arguments.out} holds no saved run")
    page = peak_report.page(runs, sections)
    (arguments.out / "peak.md").write_text(page)
    if plotted := runs.get("cpu-aot_eager") or runs.get(name):
        peak_report.plot(plotted, arguments.out / "peak.png")
    print(page)


if __name__ == "__main__":
    main()
