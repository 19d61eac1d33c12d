#!/usr/bin/env python3
"""What the overlay adds on the host to a steady step of 32 compiled blocks.

The blocks are too small for their arithmetic to count, and nothing is recomputed. Stock
PyTorch compiles the same blocks one by one. The ways take turns, a process each.
"""

import argparse
import subprocess
import sys
import time
from typing import Any

import torch
import torch_overlay
from torch import nn, Tensor


WAYS: dict[str, dict[str, Any]] = {
    "stock": {},
    "memory_limit": {"memory_limit": "1GiB"},
    "compile": {"memory_limit": "1GiB", "compile": "aot_eager"},
}
BLOCKS, STEPS_IN_A_TURN, REFERENCE_MS = 32, 10, 50


class Block(nn.Module):
    """It has as many modules as a Llama layer."""

    def __init__(self) -> None:
        super().__init__()
        self.parts = nn.Sequential(*(nn.Identity() for _ in range(10)))
        self.linear = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.parts(self.linear(x)).tanh()


def serve(way: str) -> None:
    """Answer each line with the quickest step of one turn, in milliseconds."""
    torch.set_num_threads(1)
    if WAYS[way]:
        torch_overlay.apply(**WAYS[way])
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    for block in model if way != "compile" else ():
        block.compile(backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0)
    x = torch.ones(4, 8, requires_grad=True)

    def step() -> float:
        start = time.perf_counter()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return 1000 * (time.perf_counter() - start)

    for _ in sys.stdin:
        print(min(step() for _ in range(STEPS_IN_A_TURN)), flush=True)


def race(turns: int) -> dict[str, float]:
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers: dict[str, Any] = {
        way: subprocess.Popen([sys.executable, __file__, "--serve", way], **pipes)
        for way in WAYS
    }
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    for _ in range(turns):
        for way, worker in workers.items():
            print(file=worker.stdin, flush=True)
            times[way].append(float(worker.stdout.readline()))
    for worker in workers.values():
        worker.communicate()
    return {way: min(each) for way, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--serve", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    times = race(args.turns)
    for way, milliseconds in times.items():
        added = milliseconds - times["stock"]
        print(
            f"{way:13}{milliseconds:6.2f} ms, {milliseconds / times['stock']:.2f} of "
            f"stock's; adds {added / REFERENCE_MS:.2%} of a {REFERENCE_MS} ms step"
        )


if __name__ == "__main__":
    main()
