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

from benchmarks import peak_report, step_report, time_report
from benchmarks.loops import LOOPS
from benchmarks.named_models import build
from benchmarks.probe import Probe
from benchmarks.subjects import SUBJECTS
from benchmarks.tensor_bytes import restart_with_the_counter
from reporting import describe_machine, RESULTS, save_run

import torch
import torch_overlay
from torch import Tensor
from torch._functorch import config
from torch_overlay._cli import models


MODELS = ["llama:32", "gpt2:32", "bert:32", "hf-t5:8", "hf-vit:12", "hf-resnet:12"]
LOOP_NAMES = [loop.__name__ for loop in LOOPS]
PLOTTED = [name for name in SUBJECTS if name != "floor"]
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


def _rows(arguments: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    """Yield each row with the kind of run that it is saved in."""
    where = arguments.backend, arguments.device
    if arguments.floor or arguments.time is not None:
        for name in ["floor"] if arguments.floor else arguments.time or PLOTTED:
            rows = time_report.rows(name, *where, arguments.rounds)
            yield from ((name, row) for row in rows)
    elif arguments.loops is not None:
        loops = step_report.rows(arguments.loops or LOOP_NAMES, *where)
        yield from (("loops", row) for row in loops)
    else:
        for spec in arguments.models:
            yield from (
                ("peak", row) for row in Bench(spec, *where).run(arguments.budgets)
            )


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
        "--time",
        nargs="*",
        choices=list(SUBJECTS),
        help="race the ways to fit these models instead, or those of the plot",
    )
    parser.add_argument("--floor", action="store_true", help="the same as --time floor")
    parser.add_argument("--rounds", type=int, default=41, help="of that race")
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
    if arguments.rounds < 2:
        parser.error("--rounds must be 2 or more, to give a spread")
    if arguments.loops is not None and arguments.device == "cpu":
        restart_with_the_counter()
    torch.set_num_threads(1)

    name = arguments.name or f"{arguments.device}-{arguments.backend}"
    where = torch.cuda.get_device_name() if arguments.device == "cuda" else "one thread"
    facts = {"machine": f"{describe_machine()}, {where}", "backend": arguments.backend}
    facts["device"] = arguments.device
    rows: dict[str, list[Row]] = {}
    for kind, row in _rows(arguments):
        rows.setdefault(kind, []).append(row)
        save_run(arguments.out / f"{kind}-{name}.json", facts, rows[kind])

    runs = _saved(arguments.out, "peak")
    races = {
        f"{kind}-{each}": run
        for kind in SUBJECTS
        for each, run in _saved(arguments.out, kind).items()
    }
    sections = [time_report.section(*each) for each in races.items()]
    sections += (
        step_report.section(*r) for r in _saved(arguments.out, "loops").items()
    )
    for each in (name, "cpu-inductor"):
        if raced := [races[key] for k in PLOTTED if (key := f"{k}-{each}") in races]:
            time_report.plot(raced, arguments.out / "time.png")
            break
    if not runs and not sections:
        parser.error(f"no models were named, and {arguments.out} holds no saved run")
    page = peak_report.page(runs, sections)
    (arguments.out / "peak.md").write_text(page)
    if plotted := runs.get("cpu-aot_eager") or runs.get(name):
        peak_report.plot(plotted, arguments.out / "peak.png")
    print(page)


if __name__ == "__main__":
    main()
