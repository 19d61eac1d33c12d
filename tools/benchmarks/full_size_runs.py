"""What a worker measures of one full-size model, trained in one way.

A run yields its figures as it learns them, and later ones replace earlier ones.
"""

import math
import random
import statistics
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch_overlay
from benchmarks import worker
from benchmarks.full_size import Machine, Model, Way
from benchmarks.tensor_bytes import start_afresh, take_peak
from torch._dynamo.utils import counters
from torch.profiler import profile, ProfilerActivity


Row = dict[str, Any]

# Steps are steady once this many in a row have compiled nothing.
_QUIET_STEPS, _MOST_WARM_STEPS = 5, 30
_UNTIMED_STEPS, _KERNELS_SHOWN = 2, 16


class Step(NamedTuple):
    seconds: float
    peak: int
    reserved: int
    loss: float
    traced: int  # graphs
    lowered: int  # forwards and backwards that reached Inductor


class Loop:
    def __init__(self, spec: Model, way: Way, machine: Machine) -> None:
        way.begin()
        self._spec, self._machine, self._clock = spec, machine, machine.clock
        self._model = spec.adapted(way.prepare(spec.build()))
        self._trained = [p for p in self._model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, 1e-5, fused=True)
        self._random = torch.Generator("cuda").manual_seed(1)
        start_afresh("cuda")

    def step(self, share: float = 1) -> Step:
        start, (traced, lowered) = self._clock(), _compile_counts()
        batch = self._spec.draw(self._model, self._random, share)
        with torch.autocast("cuda", torch.bfloat16, self._spec.autocasts):
            loss = self._model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        seconds, counts = self._clock() - start, _compile_counts()
        reserved, value = torch.cuda.max_memory_reserved(), loss.item()
        compiled = counts[0] - traced, counts[1] - lowered
        step = Step(seconds, take_peak("cuda"), reserved, value, *compiled)
        print(f"length {share:.2f}: {step}", flush=True)
        if not (math.isfinite(value) or self._machine.is_emulated):
            raise ArithmeticError(f"the loss is {value}")
        return step


def timed(spec: Model, way: Way, machine: Machine) -> Iterator[Row]:
    """Train until nothing more is compiled, and then time the step."""
    with machine.without_values(spec.batch * spec.tokens):
        loop = Loop(spec, way, machine)
        steps = yield from _warm_up(loop, way)
        # An emulated clock is its process's own.
        with nullcontext() if machine.is_emulated else worker.alone():
            steps += [loop.step() for _ in range(_UNTIMED_STEPS + machine.steps)]
        seconds = [step.seconds for step in steps[-machine.steps :]]
        yield _totals(steps) | {
            "peak": max(step.peak for step in steps[-machine.steps :]),
            "seconds": statistics.fmean(seconds),
            "slowest": max(seconds),
        }
        yield _status(way)
        if machine.profile and not machine.is_emulated:
            with worker.alone():
                kernels = _longest_kernels(loop.step)
            yield {"kernels": kernels}


def _warm_up(loop: Loop, way: Way) -> Generator[Row, None, list[Step]]:
    """A peer's steps are all alike once it has compiled."""
    steps: list[Step] = []
    quiet, needed = 0, 1 if way.limit is None else _QUIET_STEPS
    start = steady = worker.clock()
    while quiet < needed and len(steps) < _MOST_WARM_STEPS:
        steps.append(step := loop.step())
        quiet = 0 if step.traced or step.lowered else quiet + 1
        if not quiet or len(steps) == 1:
            steady = worker.clock()
        yield _totals(steps) | {"peak": step.peak, "until steady": steady - start}
    return steps


def changing_lengths(
    spec: Model, way: Way, machine: Machine, cap: int
) -> Iterator[Row]:
    """Short batches come first. The allocator may reserve only ``cap``."""
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    lengths = random.Random(0)
    later = [lengths.uniform(0.25, 1) for _ in range(machine.steps)]
    with machine.without_values(spec.batch * spec.tokens):
        loop, start, done = Loop(spec, way, machine), worker.clock(), []
        try:
            for share in (0.55, 0.7, 0.4, 1, *later):
                done.append(loop.step(share))
                took = {"steps": len(done), "in all": worker.clock() - start}
                yield _totals(done) | took
        except torch.OutOfMemoryError as error:
            print(error, flush=True)
            yield {"out of memory": True}
    yield _status(way)


def _compile_counts() -> tuple[int, int]:
    outcomes = ("hit", "miss", "bypass")
    lowered = sum(counters["inductor"][f"fxgraph_cache_{each}"] for each in outcomes)
    return counters["aot_autograd"]["total"], lowered


def _totals(steps: list[Step]) -> Row:
    return {
        "highest": max(step.peak for step in steps),
        "reserved": max(step.reserved for step in steps),
        "compiles": sum(step.traced for step in steps),
        "lowered": sum(step.lowered for step in steps),
    }


def _status(way: Way) -> Row:
    if way.limit is None:
        return {}
    status = torch_overlay.status()
    print(status, flush=True)
    planned = bool(status.graphs if way.compiled else status.work)
    return {"status": str(status), "planned": planned}


def _longest_kernels(step: Callable[[], object]) -> str:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
    kernels = profiler.key_averages()
    found = [(k.self_device_time_total / 1000, k.count, k.key) for k in kernels]
    lines = [f"{sum(ms for ms, _, _ in found):7.1f} ms in all"]
    for ms, count, name in sorted(found, reverse=True)[:_KERNELS_SHOWN]:
        lines.append(f"{ms:7.1f} ms {count:4} x {name[:80]}")
    return "\n".join(lines)
