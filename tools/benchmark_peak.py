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

from benchmarks import peak_report
from benchmarks.named_models import build
from reporting import describe_machine, RESULTS, save_run

import torch
import torch_overlay
from torch import Tensor
from torch._functorch import config
from torch_overlay._cli import models
from torch_overlay._cli.probe import Probe


MODELS = ["llama:32", "gpt2:32", "bert:32", "hf-t5:8", "hf-vit:12", "hf-resnet:12"]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, metavar="NAME:LAYERS")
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
    torch.set_num_threads(1)

    name = arguments.name or f"{arguments.device}-{arguments.backend}"
    where = torch.cuda.get_device_name() if arguments.device == "cuda" else "one thread"
    facts = {"machine": f"{describe_machine()}, {where}", "backend": arguments.backend}
    facts["device"] = arguments.device
    rows: list[Row] = []
    for spec in arguments.models:
        rows += Bench(spec, arguments.backend, arguments.device).run(arguments.budgets)
        save_run(arguments.out / f"peak-{name}.json", facts, rows)

    paths = sorted(arguments.out.glob("peak-*.json"))
    runs = {path.stem[5:]: json.loads(path.read_text()) for path in paths}
    if not runs:
        parser.error(f"no models were named, and {arguments.out} holds no saved run")
    page = peak_report.page(runs)
    (arguments.out / "peak.md").write_text(page)
    peak_report.plot(
        runs.get("cpu-aot_eager") or runs[name], arguments.out / "peak.png"
    )
    print(page)


if __name__ == "__main__":
    main()
