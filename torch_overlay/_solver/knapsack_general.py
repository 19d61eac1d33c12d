"""What the solver needs for knapsacks that no model produces.

Grid recovery makes the plan independent of the sizes' unit. Dense rows serve where the
fractional bound settles little. Coarsening narrows the gap at the limit of work.
"""

from __future__ import annotations

import math
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch.utils._mode_utils import no_dispatch

from .knapsack_hirschberg import (
    bundles,
    by_density,
    GAP_WARNING,
    Group,
    Point,
    removable,
    Rows,
    size_and_value,
    Solution,
    Solver,
    Span,
    Split,
    WORK_PER_GROUP,
    WORK_PER_POINT,
)


_FLOAT_NOISE = 2.0**-50
_INTEGER_BITS = 61  # the sum of two such integers fits in int64
# No plan comes near this many times the largest size.
_MOST_ITEMS = 2.0**40
# Rounding to a grid is safe while the noise stays below this share of a step.
_MOST_BLUR = 1 / 8
_POINTS_AT_ONCE = 4096


def dp_knapsack_sliding_hirschberg(
    memory: Sequence[float],
    runtime: Sequence[float],
    max_memory: float,
    *,
    exact: bool = False,
) -> Solution:
    """Choose the items of greatest total runtime that fit in ``max_memory``.

    Returns their total runtime, their indices in ascending order, and the other
    indices in descending order. The saved sizes sum to at most
    ``max_memory * (1 + 1e-12)``. Of several best plans the smallest wins, and of
    identical items the first. An item whose runtime is not positive is never saved.

    The plan is optimal: exactly so for whole runtimes that sum below 2**53, otherwise
    to 1e-12. If proving that would pass 256 MiB or a fixed amount of work, the best
    plan found is returned with a ``RuntimeWarning`` that bounds its distance from the
    optimum. ``exact=True`` lifts both limits.

    Raises ``ValueError`` for unequal lengths, NaN, a negative or infinite size, an
    infinite runtime, or a budget that is negative or no number.
    """
    with no_dispatch():
        sizes, runtimes = _read("memory", memory), _read("runtime", runtime)
        budget = _read_budget(max_memory)
        saved, others, gap = GeneralSolver(exact).solve(sizes, runtimes, budget)
    if gap:
        advice = " A direct call can pass exact=True to lift the limits."
        warnings.warn(GAP_WARNING.format(gap) + advice, RuntimeWarning, stacklevel=2)
    return _total([runtimes[i] for i in saved]), saved, others


class GeneralSolver(Solver):
    """Work is counted in cells of a dense row."""

    most_cells: float = 3_000_000  # which, with scratch space, stay within 256 MiB

    def __init__(self, exact: bool) -> None:
        if exact:
            self.work_left = self.most_points = self.most_cells = math.inf

    def solve_floats(self, groups: list[Group], limit: float) -> tuple[Counter, float]:
        labels, sizes, runtimes, counts = map(list, zip(*groups))
        weights, capacities = _integer_sizes(sizes, limit)
        values = _integer_values(runtimes, counts)
        whole, work = list(map(Group, labels, weights, values, counts)), self.work_left
        for capacity in capacities:
            self.work_left = work
            plan, gap = self.solve_tiers(whole, capacity)
            held = chain.from_iterable([g.size] * plan.get(g.label, 0) for g in groups)
            if _total(held) <= limit:
                break
        return plan, gap

    def solve_tier(self, groups: list[Group], capacity: int) -> tuple[Counter, int]:
        plan, bound = super().solve_tier(groups, capacity)
        if not bound:
            return plan, 0
        plans = [plan, Counter(Split(groups, capacity).greedy)]

        # Rounding the values down narrows a row indexed by value until it is
        # affordable, and costs a plan less than one step for each of its items.
        steps = sum(group.copies.bit_length() for group in groups)
        work_per_step = self.allowance() / (2 * steps + 4 * WORK_PER_POINT)
        cells = int(min(self.most_cells / 2, work_per_step - WORK_PER_GROUP))
        if cells > 0 and bound // cells < bound - size_and_value(groups, plan)[1]:
            step = bound // cells + 1
            coarse = [
                g._replace(value=g.value // step) for g in groups if g.value >= step
            ]
            plan, unproven = super().solve_tier(coarse, capacity)
            if not unproven:
                rounded_away = sum(g.value % step * g.copies for g in groups)
                bound = min(
                    bound, size_and_value(coarse, plan)[1] * step + rounded_away
                )
            plans.append(plan)

        densest = by_density(groups, capacity)
        for plan in plans:
            room = capacity - size_and_value(groups, plan)[0]
            for label, size, _, copies in densest:
                added = min(copies - plan[label], room // size)
                plan[label] += added
                room -= added * size
        return max(plans, key=lambda plan: size_and_value(groups, plan)[1]), bound

    def search(self, split: Split) -> bool:
        rows = Rows(split, self.allowance(), self.most_points)

        def goes_on(span: Span) -> bool:
            """After each join, dense rows may have become the cheaper way."""
            due = rows.next_join
            return rows.add(span) and not (
                rows.next_join > due and self._prefers_dense(split, rows.work)
            )

        finished = all(map(goes_on, split.spans()))
        rows.join()
        self.work_left -= rows.work
        if finished or split.max_loss < 0:
            return True
        if not self._can_afford(dense := DenseRows(split)):
            return False
        self.work_left -= dense.work
        dense.search()
        return True

    def _prefers_dense(self, split: Split, work: int) -> bool:
        if work <= WORK_PER_GROUP * len(split.open) or split.max_loss < 0:
            return False
        dense = DenseRows(split)
        return dense.work <= 4 * work and self._can_afford(dense)

    def _can_afford(self, dense: DenseRows) -> bool:
        return dense.cells <= self.most_cells and dense.work <= self.allowance()


def _total(numbers: Iterable[float]) -> float:
    try:
        return math.fsum(numbers)
    except OverflowError:
        return math.inf


def _read(name: str, numbers: Sequence[float]) -> list[float]:
    if getattr(numbers, "ndim", 1) != 1:
        raise ValueError(f"{name} must have one dimension")
    listed = numbers.tolist() if hasattr(numbers, "tolist") else list(numbers)
    floats = array("d")
    try:
        floats.extend(listed)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name}[{len(floats)}] is not a float: {error}") from None
    return floats.tolist()


def _read_budget(max_memory: float) -> float:
    try:
        if max_memory >= 0:
            return float(max_memory)
    except (TypeError, OverflowError, RuntimeError) as error:
        raise ValueError(f"max_memory is not a float: {error}") from None
    raise ValueError(f"max_memory must be 0 or more, got {max_memory}")


def _integer_sizes(sizes: list[float], limit: float) -> tuple[list[int], list[int]]:
    """Return the sizes as integers, and two capacities on the same scale.

    Float noise blurs the limit. The first capacity admits every plan that fits, and
    the second admits only plans that fit.
    """
    # This keeps the arithmetic below finite.
    limit = min(limit, max(sizes) * _MOST_ITEMS)
    if limit < 2.0**_INTEGER_BITS and all(map(float.is_integer, sizes)):
        return list(map(int, sizes)), [int(limit)]
    smallest = min(sizes)
    steps = _grid_steps(sizes)
    if steps and limit / smallest * steps < 2.0**_INTEGER_BITS:
        integers = [round(size / smallest * steps) for size in sizes]
        capacity = limit / smallest * steps
    else:
        shift = _INTEGER_BITS - math.frexp(limit)[1]
        integers = [math.ceil(math.ldexp(size, shift)) or 1 for size in sizes]
        capacity = math.ldexp(limit, shift)
    return integers, [int(capacity * (1 + sign * 4 * _FLOAT_NOISE)) for sign in (1, -1)]


def _integer_values(runtimes: list[float], counts: list[int]) -> list[int]:
    """Return integers in proportion to the runtimes, whose total fits in int64."""
    exponent = math.frexp(max(runtimes))[1]
    total = sum(math.ldexp(r, -exponent) * n for r, n in zip(runtimes, counts))
    shift = _INTEGER_BITS - exponent - math.frexp(total)[1]
    if shift >= 0 and all(map(float.is_integer, runtimes)):
        return list(map(int, runtimes))
    smallest = min(runtimes)
    steps = _grid_steps(runtimes)
    if steps and math.ldexp(smallest, shift) >= steps:
        return [round(runtime / smallest * steps) for runtime in runtimes]
    return [round(math.ldexp(runtime, shift)) or 1 for runtime in runtimes]


def _grid_steps(numbers: list[float]) -> int | None:
    """Return how many steps make the smallest number, on a grid that holds them all.

    This undoes a change of units, such as bytes to fractions, and with it the float
    noise that would decide between equal plans. None means that there is no grid.
    """
    smallest, largest = min(numbers), max(numbers)
    steps = 1
    for number in sorted(numbers):
        if largest / smallest * steps * _FLOAT_NOISE > _MOST_BLUR:
            return None
        # The continued fraction gives the least multiplier that makes it whole.
        ratio = rest = number / smallest * steps
        previous, multiplier = 0, 1
        while rest % 1 and not _is_nearly_whole(ratio * multiplier):
            rest = 1 / (rest % 1)
            previous, multiplier = multiplier, previous + int(rest) * multiplier
        steps *= multiplier
    return steps if largest / smallest * steps * _FLOAT_NOISE <= _MOST_BLUR else None


def _is_nearly_whole(number: float) -> bool:
    return abs(number - round(number)) <= number * _FLOAT_NOISE


class DenseRows:
    """Rows held as tensors, indexed by size or by value: the narrower."""

    def __init__(self, split: Split) -> None:
        self.split, self.spans = split, list(split.spans())
        size, value = removable(self.spans)
        self.capacity, most_value = size + split.room, value + split.most_value
        self.by_size = self.capacity <= most_value
        self.cells = min(self.capacity, most_value) + 1
        steps = sum((span.high - span.low).bit_length() for span in self.spans)
        self.work = steps * (self.cells + WORK_PER_GROUP) + self.cells * WORK_PER_POINT

    def search(self) -> None:
        halves = [self.spans[::2], self.spans[1::2]]
        down = self._points(halves[0], descending=True)
        self.split.join(halves, down, self._points(halves[1], descending=False))

    def _row(self, spans: list[Span]) -> torch.Tensor:
        """Return the most value within each size, or minus the least size per value."""
        row = torch.zeros(self.cells, dtype=torch.int64, device="cpu")
        scratch = torch.empty_like(row)
        if not self.by_size:
            row[1:] = -self.capacity - 1
        for group, low, _, high in spans:
            for copies in bundles(min(high - low, self.capacity // group.size)):
                size, value = group.size * copies, group.value * copies
                offset, gain = (size, value) if self.by_size else (value, -size)
                if offset < self.cells:
                    shifted = torch.add(row[:-offset], gain, out=scratch[offset:])
                    tail = row[offset:]
                    torch.maximum(tail, shifted, out=tail)
                if not self.by_size:
                    row[:offset].clamp_(min=gain)
        return row

    def _points(self, spans: list[Span], descending: bool) -> Iterator[Point]:
        row = self._row(spans)
        steps = (row[1:] != row[:-1]).nonzero().flatten()
        if self.by_size:
            indices = torch.cat([steps.new_zeros(1), steps.add_(1)])
        else:
            indices = torch.cat([steps, steps.new_full((1,), self.cells - 1)])
        del steps
        freed, lost = removable(spans)
        # Python objects for a whole row at once would pass the memory limit.
        for chunk in (indices.flip(0) if descending else indices).split(
            _POINTS_AT_ONCE
        ):
            sizes, values = (
                (chunk, row[chunk]) if self.by_size else (-row[chunk], chunk)
            )
            yield from zip((sizes - freed).tolist(), (values - lost).tolist())
