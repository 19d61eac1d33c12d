"""Train at each length that ``fit`` names for this GPU, and at 10% more.

    GPU_GIB=22.35 GPU_HOST_GIB=256 tools/emulator/python tools/check_fit.py
    GPU_GIB=6 tools/emulator/python tools/check_fit.py --model llama:8 --adapters LoRA

A row holds if the named length stays within the limit in each step, and ends
with that row's means alone, and if the longer one does not. Otherwise it exits with 1.
"""

import argparse
import contextlib
import io
import math
import multiprocessing
import os
import sys
import warnings
from typing import NamedTuple

from benchmarks.full_size import FAMILIES, GIB, Machine, Model, Way
from benchmarks.full_size_runs import Loop, Step
from race import family_and_layers

import torch
import torch_overlay
from torch_overlay._cli import from_config
from torch_overlay._measure.capacity import host_bytes
from torch_overlay._measure.segments import EXPANDABLE
from torch_overlay._sizing.answer import WhatFits
from torch_overlay._sizing.quantized import packing_of


# Our line is cautious until its plans are measured, which takes a few steps.
_FEWEST_STEPS, _MOST_STEPS = 4, 8
# Each row's script, and what our line may do for it beyond replays.
_ROWS = {
    "no recomputation": (Way(), ""),
    "checkpointing": (Way(checkpointed=True), ""),
    "memory_limit": (Way(), ""),
    "memory_limit, spans": (Way(), "spans"),
    "memory_limit, tiles": (Way(), "spans tiles"),
    "compile=True": (Way(compiled=True), "tiles"),
    "compile=True, spans": (Way(compiled=True), "spans tiles"),
    "compile=True, offloading": (Way(compiled=True), "spans tiles offloading"),
}


class Outcome(NamedTuple):
    peak: int
    seconds: float  # of the last step
    means: set[str]  # that it took

    def __str__(self) -> str:
        means = ", ".join(sorted(self.means)) or "-"
        return f"{self.peak / GIB:.2f} GiB, {self.seconds:.2f} s, {means}"


def ask(spec: Model) -> WhatFits:
    """Build the model as the command does, with stand-ins for libraries' layers."""
    with torch.device("meta"):
        config = FAMILIES[spec.family](spec.layers).config
    model = from_config.build(config, torch.bfloat16)
    if spec.adapters == "QLoRA":
        how = {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
        from_config.quantize(model, packing_of({"load_in_4bit": True, **how}), False)
    from_config.add_lora(model, 16, spec.dropout, has_autocast=True)
    target = torch_overlay.Target("cuda", autocast=torch.bfloat16)
    with contextlib.redirect_stderr(io.StringIO()):
        card = torch.cuda.mem_get_info()[1]
        return target.what_fits(model, card, "adamw_torch_fused", host=host_bytes())


def train(spec: Model, row: str) -> Outcome:
    way, allowed = _ROWS[row]
    offload, is_ours = "offloading" in allowed, row.startswith(("memory", "compile"))
    machine = Machine(_FEWEST_STEPS if is_ours else 2)
    if is_ours:
        torch_overlay.apply(memory_limit="auto", compile=way.compiled, offload=offload)
    else:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = EXPANDABLE
    with machine.without_values(spec.tokens), contextlib.redirect_stdout(io.StringIO()):
        loop = Loop(spec, way._replace(compiled=False), machine)
        steps = [loop.step() for _ in range(machine.steps)]
        while is_ours and len(steps) < _MOST_STEPS and not _is_steady(steps):
            steps.append(loop.step())
    status = torch_overlay.status()
    used = {
        "spans": status.work and status.work.reruns,
        "offloading": status.work and status.work.offloaded,
        "tiles": any(each.tiling for each in status.graphs),
        "resting weights": status.host,
    }
    means = {name for name, is_used in used.items() if is_used}
    return Outcome(max(each.peak for each in steps), steps[-1].seconds, means)


def _is_steady(steps: list[Step]) -> bool:
    return math.isclose(steps[-1].seconds, steps[-2].seconds, rel_tol=0.005)


def in_a_new_process(spec: Model, row: str) -> Outcome | None:
    """Return None if it runs out of memory."""
    with multiprocessing.get_context("spawn").Pool(
        1, warnings.simplefilter, ["ignore"]
    ) as pool:
        try:
            return pool.apply(train, (spec, row))
        except torch.OutOfMemoryError:
            return None


def main() -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    add = parser.add_argument
    add("--model", type=family_and_layers, default="llama-8b:32", metavar="NAME:LAYERS")
    add("--adapters", choices=["LoRA", "QLoRA"], default="QLoRA")
    add("--dropout", type=float, default=0.05)
    add("--ways", nargs="+", choices=_ROWS, default=list(_ROWS), metavar="ROW")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU; start this with tools/emulator/python")
    warnings.simplefilter("ignore")
    family, layers = flags.model
    spec = Model(family, layers, 1, adapters=flags.adapters, dropout=flags.dropout)
    fits, failures = ask(spec), 0
    print(f"The limit is {fits.limit / GIB:.2f} GiB.")
    for row in flags.ways:
        named, allowed = fits.ways[row], set(_ROWS[row][1].split())
        assert named.length and named.length_seconds
        print(
            f"{row}: {named.length:,} tokens, {named.length_seconds:.2f} s on an H100"
        )
        for tokens in (named.length, int(1.1 * named.length)):
            found = in_a_new_process(spec._replace(tokens=tokens), row)
            is_within = found and found.peak <= fits.limit and found.means <= allowed
            failures += (fails := bool(is_within) != (tokens == named.length))
            text = f"{tokens:,}: {found or 'out of memory'}"
            print(f"  {text}{'  FAILS' * fails}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
