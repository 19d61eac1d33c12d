"""The order in which a call drops what it saved, and the time that each step costs.

Times are in the units of ``costs.timing``. It takes time linear in the tape's length.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from .._graphs.costs.timing import attention_slowdown, overhead_time
from .._schedule.options import Rung, Timing
from .op_facts import argument
from .values import Step, Value


# On the CPU, a replay finds its operands in the cache, from the ops before it.
_CACHE_SPEEDUP = 4
_MATMULS = ("mm", "matmul", "gemm_4bit", "gemv_4bit", "linear")
_ADDED_MATMULS = ("addmm", "baddbmm", "addmm_")
_ATTENTIONS = ("attention", "flash_attn")
# Values are dropped together until they make up this share of all.
_LEAST_RUNG = 1 / 24


class Ladder(NamedTuple):
    timing: Timing
    rungs: tuple[Rung, ...]


def ladder_of(
    steps: Sequence[Step],
    made: Iterable[Value],
    saved: Sequence[Value],
    droppable: Collection[Value],
    on_gpu: bool,
) -> Ladder:
    """``made`` has the values that no step reads. Rungs number the ``saved`` ones."""
    read = {r for step in steps for r in step.reads if type(r) is Value}
    sizes = Counter[Step | None]()
    for value in read.union(made, saved):
        sizes[value.step] += value.bytes
    work = [_work_of(step, sizes[step], on_gpu) for step in steps]
    times = [max(each) if on_gpu else sum(each) for each in work]
    # A checkpoint stops as its last tensor is saved, which is before that op runs.
    is_saved = set(saved)
    last = max((s.index for s in steps if not is_saved.isdisjoint(s.reads)), default=0)
    last = max([last, *(v.step.index + 1 for v in saved if v.step)])
    timing = Timing(sum(times), sum(w[0] for w in work), sum(times[:last]), len(steps))
    groups: dict[Step, list[int]] = {}  # a step's results can only go together
    for place, value in enumerate(saved):
        if value in droppable and value.step is not None:
            groups.setdefault(value.step, []).append(place)
    prices = _prices(steps, times, groups, is_saved)
    weights = {s: sum(saved[n].bytes for n in group) for s, group in groups.items()}
    order = sorted(groups, key=lambda step: prices[step] / max(weights[step], 1))
    rungs: list[Rung] = []
    replayed: set[Step] = set()
    least = _LEAST_RUNG * sum(weights.values())
    for step in order:
        new = _steps_for(step, is_saved, replayed)
        own = tuple(saved[place].bytes for place in groups[step])
        rung = Rung(
            own, sum(times[s.index] for s in new), len(new), tuple(groups[step])
        )
        if rungs and sum(rungs[-1].sizes) < least:
            rung = Rung(*(a + b for a, b in zip(rungs.pop(), rung)))  # type: ignore[operator]
        rungs.append(rung)
    return Ladder(timing, tuple(rungs))


def _sources(step: Step, saved: Collection[Value]) -> set[Step]:
    """Return the steps that must run again before it, while all else is kept."""
    values = (each for each in step.reads if type(each) is Value and each not in saved)
    return {each.step for each in values if each.step is not None}


def _prices(
    steps: Sequence[Step],
    times: Sequence[float],
    wanted: Collection[Step],
    saved: Collection[Value],
) -> dict[Step, float]:
    """A step whose result is not saved divides its price among those that need it."""
    readers, sources = Counter[Step](), {}
    for step in reversed(steps):
        if step in wanted or readers[step]:
            sources[step] = _sources(step, saved)
            readers.update(sources[step])
    prices: dict[Step, float] = {}
    for step in reversed(sources):
        shares = (prices[each] / readers[each] for each in sources[step])
        prices[step] = times[step.index] + sum(shares)
    return prices


def _steps_for(last: Step, saved: Collection[Value], replayed: set[Step]) -> list[Step]:
    """Return those that it adds to ``replayed``."""
    found = [] if last in replayed else [last]
    replayed.add(last)
    for step in found:
        found += (new := _sources(step, saved) - replayed)
        replayed |= new
    return found


def _work_of(step: Step, made_bytes: int, on_gpu: bool) -> tuple[float, float]:
    """Return the time of its arithmetic, and of the bytes that it moves."""
    if step.facts.allocates:
        return 0, 0
    views = [each for each in step.args if type(each) is tuple]
    read = (min(math.prod(v[2]) * v[1].itemsize, v[0].bytes) for v in views)
    written = 0 if step.facts.is_launch else made_bytes  # its results are operands
    moved = (written + sum(read)) // (1 if on_gpu else _CACHE_SPEEDUP)
    flops = _flops(step, views, made_bytes, on_gpu) if len(views) > 1 else 0
    return flops, overhead_time(0, moved, on_gpu)


def _flops(step: Step, views: list[Any], made_bytes: int, on_gpu: bool) -> float:
    name = step.facts.name
    first, second, *_ = (each[2] for each in views[name in _ADDED_MATMULS :])
    made = made_bytes // views[0][1].itemsize
    if step.facts.is_launch:  # a product sums along a side of one of its operands
        sides = (side for each in views for side in each[2][1:][-2:])
        return 2 * made * max(sides, default=1) * step.facts.multiplies
    if name in _ADDED_MATMULS or name.endswith(_MATMULS):
        return 2 * made * math.prod(first[-1:])
    if name == "convolution":
        return 2 * made * math.prod(second[1:])
    if any(each in name for each in _ATTENTIONS):
        # Libraries differ in whether heads or tokens come first.
        keys, causal = max(second[-3:-1], default=1), step.facts.causal
        is_causal = causal is not None and argument(
            causal, step.args, step.kwargs or {}
        )
        return 4 * math.prod(first) * keys * attention_slowdown(keys, is_causal, on_gpu)
    return 0
