"""Compare predicted peaks with the allocator's under Inductor, on the CPU."""

import argparse
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.named_models import build
from reporting import describe_machine, markdown_table, RESULTS

import torch
import torch_overlay
from torch._functorch import config
from torch_overlay._cli.probe import observe


MODELS = [
    *("hf-smollm2:2", "hf-gpt2lm:2", "llama:4", "gpt2:4", "bert:4"),
    *("hf-t5:1", "hf-vit:2", "hf-resnet:3"),
]
TIGHT = 0.7  # of the default plan's peak


def measured_and_predicted(model: Any, batch: Any, limit: int) -> tuple[int, int]:
    torch.compiler.reset()
    with (
        torch_overlay.applied(peak_limit=limit),
        config.patch(enable_autograd_cache=False),
    ):
        loss = torch.compile(model, fullgraph=True)
        loss(*batch).backward()
        model.zero_grad()
        peak, _ = observe(lambda: loss(*batch).backward())
        model.zero_grad()
        return peak, torch_overlay.status().graphs[-1].predicted_peak or 0


def rows_for(spec: str) -> Iterator[list[str]]:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        print(spec, name, file=sys.stderr, flush=True)
        model, batch = build(spec, dtype=dtype)
        default, predicted = measured_and_predicted(model, batch, 2**60)
        limit = int(TIGHT * default)
        tight, tight_predicted = measured_and_predicted(model, batch, limit)
        yield [
            spec,
            name,
            f"{default / 2**20:.1f} MiB",
            f"{predicted / default:.3f}",
            f"{tight_predicted / tight:.3f}",
            f"{tight / limit:.3f}" + " (warned)" * (tight_predicted > limit),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME:LAYERS")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "torch_overlay: peak_limit")
    header = ["Model", "Type", "Default plan's peak", "Predicted over measured"]
    header += [f"The same, with a limit of {TIGHT} of it", "Peak over that limit"]
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows: list[list[str]] = []
    for spec in arguments.models:
        rows += rows_for(spec)
        page = (
            "# Predictions under Inductor\n\nWritten by "
            "`tools/benchmark_predictions.py`; [the method](../benchmarks.md). "
            f"On {describe_machine()}, one thread.\n\n"
            f"{markdown_table(header, rows)}\n"
        )
        (arguments.out / "predictions.md").write_text(page)
    print(page)


if __name__ == "__main__":
    main()
