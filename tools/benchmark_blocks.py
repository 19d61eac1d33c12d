#!/usr/bin/env python3
"""A Llama that compiles nothing, under both lines, beside its own checkpointing.

Each way is a process, and they take turns at single steps. The script's checkpointing
is on in all but "eager". The limit is checkpointing's own peak, or a third of the way
from that to eager's. At the size "host", a step's arithmetic is too small to count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from typing import Any

from benchmarks import tensor_bytes
from reporting import describe_machine, markdown_table

import torch


# The width, the layers, and a batch's rows and tokens.
SIZES = {"host": (32, 16, 1, 32), "small": (256, 8, 4, 256)}
WORDS, WARM_STEPS = 256, 6


def serve(size: str, lora: bool, checkpoints: bool, options: dict[str, Any]) -> None:
    """Answer each line with one step's seconds and peak."""
    import transformers

    import torch_overlay

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if options:
        torch_overlay.apply(**options)
    width, layers, *batch = SIZES[size]
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        use_cache=False,
    )
    model: Any = transformers.LlamaForCausalLM(config).train()
    if checkpoints:
        model.gradient_checkpointing_enable()
    if lora:
        import peft

        adapters = peft.LoraConfig(r=8, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    tokens = torch.randint(WORDS, batch)
    tensor_bytes.start_afresh()
    for _ in sys.stdin:
        start = time.process_time()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.process_time() - start
        print(json.dumps([seconds, tensor_bytes.take_peak()]), flush=True)


class Way:
    def __init__(self, *job: Any, source: str | None = None) -> None:
        command = [sys.executable, __file__, "--serve", json.dumps(job)]
        variables = os.environ | ({"PYTHONPATH": source} if source else {})
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=variables
        )
        self.seconds: list[float] = []
        self.peak = 0
        for _ in range(WARM_STEPS):
            self.step()

    def step(self) -> None:
        print(file=self._process.stdin, flush=True)
        seconds, peak = json.loads(self._process.stdout.readline())
        self.seconds.append(seconds)
        self.peak = max(self.peak, peak)

    def end(self) -> None:
        self._process.communicate()


def rows_for(args: argparse.Namespace, lora: bool) -> list[list[str]]:
    eager, by_hand = (Way(args.size, lora, each, {}) for each in (False, True))
    ways = {"eager": eager, "checkpointing": by_hand}
    limits = {"its peak": by_hand.peak, "a third": (2 * by_hand.peak + eager.peak) // 3}
    for name, limit in (limits | {"ample": 16 * eager.peak}).items():
        if name not in args.limits:
            continue
        job = args.size, lora, True
        ways[f"limit: {name}"] = Way(*job, {"memory_limit": limit})
        if args.compile:
            options = {"memory_limit": limit, "compile": args.compile}
            ways[f"limit: {name}, compiled"] = Way(*job, options)
            if args.beside:
                ways[f"limit: {name}, beside"] = Way(*job, options, source=args.beside)
    for _ in range(args.steps):
        for way in ways.values():
            way.step()
    usual, rows = by_hand.seconds[WARM_STEPS:], []
    for name, way in ways.items():
        way.end()
        ratios = [a / b for a, b in zip(way.seconds[WARM_STEPS:], usual)]
        low, median, high = statistics.quantiles(ratios)
        first = way.seconds[0] / statistics.median(usual)
        rows.append(
            [
                "LoRA" if lora else "full",
                name,
                f"{way.peak / by_hand.peak:.3f}",
                f"{first:.2f}",
                f"{median:.2f} ({low:.2f} to {high:.2f})",
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--steps", type=int, default=20)
    limits = ["its peak", "a third", "ample"]
    parser.add_argument("--limits", nargs="+", choices=limits, default=limits)
    parser.add_argument("--compile", metavar="BACKEND", help="also with this backend")
    parser.add_argument("--beside", metavar="FOLDER", help="and another checkout's")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*json.loads(args.serve))
    tensor_bytes.restart_with_the_counter()
    header = ["Trained", "Way", "Peak", "First step", "Steady step (quartiles)"]
    rows = [row for lora in (False, True) for row in rows_for(args, lora)]
    print(f"Ratios to a checkpointed step. {describe_machine()}, one thread.\n")
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
