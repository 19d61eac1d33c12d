"""How long a saved value takes to make again, in the units of ``costs.timing``."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from .._graphs.costs.timing import overhead_time
from .values import Step, Value


# On the CPU, a replay finds its operands in the cache, from the ops before it.
_CACHE_SPEEDUP = 4
_MATMULS = ("mm", "matmul", "gemm_4bit", "gemv_4bit", "linear")
_ADDED_MATMULS = ("addmm", "baddbmm", "addmm_")
_ATTENTIONS = ("attention", "flash_attn")


def replay_times(saved: Collection[Value], on_gpu: bool) -> list[float]:
    """Return each value's time, while all the others are kept.

    That is its own step's, and those of the unsaved values before it. Values that share
    a step share its time by their bytes, so that they tend to be dropped together.
    """
    sharers: Counter[Step] = Counter()
    times: dict[Step, int] = {}
    steps_of = []
    for value in saved:
        pending, steps = [value], set()
        for each in pending:
            if (step := each.step) is not None and step not in steps:
                steps.add(step)
                sharers[step] += value.bytes
                if step not in times:
                    times[step] = _time_of(step, each.bytes, on_gpu)
                pending += (
                    r for r in step.reads if type(r) is Value and r not in saved
                )
        steps_of.append(steps)
    return [
        value.bytes * sum(times[each] / max(sharers[each], 1) for each in steps)
        for value, steps in zip(saved, steps_of)
    ]


def _time_of(step: Step, made_bytes: int, on_gpu: bool) -> int:
    views = [each for each in step.args if type(each) is tuple]
    moved = made_bytes + sum(math.prod(each[2]) * each[1].itemsize for each in views)
    flops = _flops(step.facts.name, views, made_bytes) if len(views) > 1 else 0
    return flops + overhead_time(
        0, moved if on_gpu else moved // _CACHE_SPEEDUP, on_gpu
    )


def _flops(name: str, views: list[Any], made_bytes: int) -> int:
    first, second, *_ = (each[2] for each in views[name in _ADDED_MATMULS :])
    made = made_bytes // views[0][1].itemsize
    if name in _ADDED_MATMULS or name.endswith(_MATMULS):
        return 2 * made * first[-1]
    if name == "convolution":
        return 2 * made * math.prod(second[1:])
    if any(each in name for each in _ATTENTIONS):
        # Libraries differ in whether heads or tokens come first.
        return 4 * math.prod(first) * max(second[-3:-1], default=1)
    return 0
