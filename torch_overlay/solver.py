"""An exact 0/1 knapsack solver that needs O(items + row) memory.

The dynamic program keeps only its current row (the sliding window) and recovers the
items by Hirschberg's split: build one row for each half of the items, find how an
optimal plan shares the capacity between them, and solve each half for its share.
Jędrzej Maczan brought that method to the partitioner (arXiv:2608.08740).

Sizes and runtimes become integers first, so that every comparison is exact. Identical
items form groups, and the fractional bound settles most groups before any row is built.
"""

from __future__ import annotations

import math
import warnings
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch


__all__ = ["dp_knapsack_sliding_hirschberg"]

_FIT_SLACK = 1e-12
_FLOAT_NOISE = 2.0**-50
_INTEGER_BITS = 61  # the sum of two such integers fits in int64

# Either kind of row, with its scratch space, stays within 256 MiB.
_MAX_SPARSE_POINTS = 200_000
_MAX_DENSE_CELLS = 3_000_000

# Work is counted, never timed, so that all ranks stop at the same plan. Its unit is
# one cell of a dense row.
_MAX_WORK = 10_000_000_000
_WORK_PER_POINT = 600
_WORK_PER_STEP = 8_000

# A row's point starts with (size, value). Both strictly ascend along the row.
_Point = tuple[int, ...]


class _Group(NamedTuple):
    """Identical items."""

    label: int
    size: int
    value: int
    copies: int


class _Problem(NamedTuple):
    groups: list[_Group]
    capacity: int
    known_optimum: int | None = None


@dataclass
class _Limits:
    work_left: float
    sparse_points: float
    dense_cells: float
    times_reached: int = 0

    def allowance(self) -> float:
        # The rest is kept for recovering the items, which can cost as much again.
        return self.work_left / 4


def dp_knapsack_sliding_hirschberg(
    memory: Sequence[float],
    runtime: Sequence[float],
    max_memory: float,
    *,
    exact: bool = False,
) -> tuple[float, list[int], list[int]]:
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
        if len(sizes) != len(runtimes):
            raise ValueError(
                f"memory has {len(sizes)} items but runtime has {len(runtimes)}"
            )
        limit = _read_budget(max_memory) * (1 + _FIT_SLACK)
        saved, gap = _choose_items(sizes, runtimes, limit, exact)
    if gap:
        # The added 1% keeps the bound true when it is rounded for printing.
        warnings.warn(
            "dp_knapsack_sliding_hirschberg reached its limit of work or memory. The "
            f"plan fits, and its runtime is within {gap * 1.01:.3g} of the optimum, as "
            "a fraction of it. Pass exact=True to lift the limits.",
            RuntimeWarning,
            stacklevel=2,
        )
    recomputed = [True] * len(sizes)
    for index in saved:
        recomputed[index] = False
    recomputable = list(compress(range(len(sizes)), recomputed))[::-1]
    return _total(runtimes, saved), sorted(saved), recomputable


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


def _total(numbers: list[float], indices: list[int]) -> float:
    try:
        return math.fsum(map(numbers.__getitem__, indices))
    except OverflowError:
        return math.inf


def _choose_items(
    sizes: list[float], runtimes: list[float], limit: float, exact: bool
) -> tuple[list[int], float]:
    """Return the indices to save, and a bound on the plan's relative gap."""
    identical: defaultdict[tuple[float, float], list[int]] = defaultdict(list)
    for index, item in enumerate(zip(sizes, runtimes)):
        identical[item].append(index)
    free: list[int] = []
    members: list[list[int]] = []
    for (size, runtime), indices in identical.items():
        if not 0 <= size < math.inf:
            raise ValueError(
                f"memory[{indices[0]}] must be finite and 0 or more, got {size}"
            )
        if not math.isfinite(runtime):
            raise ValueError(f"runtime[{indices[0]}] must be finite, got {runtime}")
        if runtime > 0 and (size == 0 or limit == math.inf):
            free += indices
        elif runtime > 0 and size <= limit:
            members.append(indices)
    del identical
    if not members:
        return free, 0.0

    counts = list(map(len, members))
    weights, capacities = _integer_sizes([sizes[m[0]] for m in members], limit)
    values = _integer_values([runtimes[m[0]] for m in members], counts)
    groups = list(map(_Group, range(len(members)), weights, values, counts))
    for capacity in capacities:
        limits = _Limits(_MAX_WORK, _MAX_SPARSE_POINTS, _MAX_DENSE_CELLS)
        if exact:
            limits = _Limits(math.inf, math.inf, math.inf)
        plan, gap = _solve_tiers(groups, capacity, limits)
        saved = free.copy()
        for label, copies in plan.items():
            saved += members[label][:copies]
        if _total(sizes, saved) <= limit:
            break
    return saved, gap


def _integer_sizes(sizes: list[float], limit: float) -> tuple[list[int], list[int]]:
    """Return the sizes as integers, and two capacities on the same scale.

    Float noise blurs the limit. The first capacity admits every plan that fits, and
    the second admits only plans that fit.
    """
    # No plan comes near this, and it keeps the arithmetic below finite.
    limit = min(limit, max(sizes) * 2.0**40)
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
        if largest / smallest * steps * _FLOAT_NOISE > 1 / 8:
            return None
        # The continued fraction gives the least multiplier that makes it whole.
        ratio = rest = number / smallest * steps
        previous, multiplier = 0, 1
        while rest % 1 and not _is_nearly_whole(ratio * multiplier):
            rest = 1 / (rest % 1)
            previous, multiplier = multiplier, previous + int(rest) * multiplier
        steps *= multiplier
    return steps if largest / smallest * steps * _FLOAT_NOISE <= 1 / 8 else None


def _is_nearly_whole(number: float) -> bool:
    return abs(number - round(number)) <= number * _FLOAT_NOISE


def _solve_tiers(
    groups: list[_Group], capacity: int, limits: _Limits
) -> tuple[dict[int, int], float]:
    """Return the copies to save of each label, and a bound on the relative gap.

    FLOP counts share a large divisor once the 1-FLOP items are set aside. Where all
    the lesser items together are worth less than that divisor, the greater ones are
    solved first and the rest fill the room that they leave.
    """
    plan: dict[int, int] = {}
    lesser_value = sum(group.value * group.copies for group in groups)
    value = bound = divisor = 0
    tier: list[_Group] = []
    for group in sorted(groups, key=itemgetter(2), reverse=True):
        tier.append(group)
        divisor = math.gcd(divisor, group.value)
        lesser_value -= group.value * group.copies
        if divisor <= lesser_value:
            continue
        chosen, tier_bound = _solve_within_limits(tier, capacity, limits)
        if tier_bound and not bound:
            bound = value + tier_bound + lesser_value
        used, gained = _size_and_value(tier, chosen)
        plan.update(chosen)
        capacity, value, tier, divisor = capacity - used, value + gained, [], 0
    return plan, (bound - value) / bound if bound else 0.0


def _size_and_value(groups: list[_Group], plan: Counter[int]) -> tuple[int, int]:
    size = value = 0
    for group in groups:
        copies = plan.get(group.label, 0)
        size += group.size * copies
        value += group.value * copies
    return size, value


def _solve_within_limits(
    groups: list[_Group], capacity: int, limits: _Limits
) -> tuple[Counter[int], int]:
    """Return a plan, and a bound on the optimum that is 0 if the plan is proven."""
    plan, proven = _hirschberg(_Problem(groups, capacity), limits)
    if proven:
        return plan, 0
    relaxation = _Relaxation(_Problem(groups, capacity))
    bound = relaxation.upper_bound()
    plans = [plan, Counter(relaxation.greedy_plan())]

    # Rounding the values down narrows a row indexed by value until it is affordable,
    # and costs a plan less than one step for each of its items.
    steps = sum(group.copies.bit_length() for group in groups)
    work_per_step = limits.allowance() / (2 * steps + 4 * _WORK_PER_POINT)
    cells = int(min(limits.dense_cells / 2, work_per_step - _WORK_PER_STEP))
    if cells > 0 and bound // cells < bound - _size_and_value(groups, plan)[1]:
        step = bound // cells + 1
        coarse = [g._replace(value=g.value // step) for g in groups if g.value >= step]
        plan, proven = _hirschberg(_Problem(coarse, capacity), limits)
        if proven:
            rounded_away = sum(g.value % step * g.copies for g in groups)
            bound = min(bound, _size_and_value(coarse, plan)[1] * step + rounded_away)
        plans.append(plan)

    by_density = _by_density(groups)
    for plan in plans:
        room = capacity - _size_and_value(groups, plan)[0]
        for label, size, _, copies in by_density:
            added = min(copies - plan[label], room // size)
            plan[label] += added
            room -= added * size
    return max(plans, key=lambda plan: _size_and_value(groups, plan)[1]), bound


def _hirschberg(problem: _Problem, limits: _Limits) -> tuple[Counter[int], bool]:
    """Return the copies to save of each label, and whether that is proven best."""
    times_reached = limits.times_reached
    plan: Counter[int] = Counter()
    # A work list, since uneven splits could pass Python's recursion limit.
    pending = [problem]
    while pending:
        settled, halves = _split(_Relaxation(pending.pop()), limits)
        for label, copies in settled.items():
            plan[label] = plan.get(label, 0) + copies
        pending += [half for half in halves if half.known_optimum]
    return plan, limits.times_reached == times_reached


def _by_density(groups: list[_Group]) -> list[_Group]:
    # The shift keeps distinct ratios of 62-bit integers distinct.
    return sorted(groups, key=lambda g: (-((g.value << 128) // g.size), g.label))


class _Span(NamedTuple):
    """The copies of a group that a better plan may hold, around the relaxation's."""

    group: _Group
    low: int
    base: int
    high: int


class _Relaxation:
    """The fractional optimum: whole items by value per size, up to a pivot.

    Any plan is a set of changes to those whole items, the base. Each item changed has
    a loss: how far its value lies from its size at the pivot's rate. Losses add up,
    and a plan whose loss passes ``max_loss`` cannot beat the best one found. Sizes and
    values here are relative to the base, and losses are scaled by the pivot's size.
    """

    def __init__(self, problem: _Problem) -> None:
        fitting = [group for group in problem.groups if group.size <= problem.capacity]
        size_unit = math.gcd(*map(itemgetter(1), fitting)) or 1
        self.value_unit = unit = math.gcd(*map(itemgetter(2), fitting)) or 1
        capacity = problem.capacity
        self.groups = [
            _Group(label, size // size_unit, value // unit, min(n, capacity // size))
            for label, size, value, n in _by_density(fitting)
        ]
        self.room = room = capacity // size_unit
        # While every item fits there is no pivot, and spare room is worth nothing.
        self.pivot = _Group(label=-1, size=1, value=0, copies=0)
        self.base: list[int] = []
        self.greedy: list[int] = []
        self.base_value = greedy_value = 0
        for group in self.groups:
            copies = min(group.copies, room // group.size)
            room -= copies * group.size
            greedy_value += copies * group.value
            self.greedy.append(copies)
            self.base.append(0 if self.pivot.value else copies)
            if not self.pivot.value:
                self.room, self.base_value = room, greedy_value
                if copies < group.copies:
                    self.pivot = group
        self.goal = None
        if problem.known_optimum is not None:
            self.goal = problem.known_optimum // unit - self.base_value
        self.best = (self.room - room, greedy_value - self.base_value)
        self.max_loss = self._loss_that_could_win()

    def greedy_plan(self) -> dict[int, int]:
        return dict(zip(map(itemgetter(0), self.groups), self.greedy))

    def fractional_value(self) -> int:
        return self.room * self.pivot.value // self.pivot.size

    def upper_bound(self) -> int:
        return (self.base_value + self.fractional_value()) * self.value_unit

    def loss(self, size: int, value: int) -> int:
        return size * self.pivot.value - value * self.pivot.size

    def offer(self, size: int, value: int) -> bool:
        """Record a plan that fits, and say whether it is the best so far."""
        if (value, -size) <= (self.best[1], -self.best[0]):
            return False
        self.best = (size, value)
        self.max_loss = self._loss_that_could_win()
        return True

    def _loss_that_could_win(self) -> int:
        size, value = self.best
        if not self.pivot.value:
            return -1
        if self.goal is not None:
            return self.loss(self.room, self.goal) if value < self.goal else -1
        return max(self.loss(self.room, value + 1), self.loss(size - 1, value))

    def open_positions(self) -> list[int]:
        """Return the groups that a better plan could change, least loss first."""
        taken = sum(map(bool, self.base))
        keyed = []
        for position, (_, size, value, _) in enumerate(self.groups):
            loss = abs(self.loss(size, value))
            if loss <= self.max_loss:
                # Among equal losses, alternating removals and additions of scattered
                # sizes finds an exact fill soonest.
                side = taken if position < taken else len(self.groups) - taken
                keyed.append((loss, position * 2_654_435_761 % side, position))
        return [position for _, _, position in sorted(keyed)]

    def spans(self, positions: list[int]) -> Iterator[_Span]:
        """Yield spans for as long as ``max_loss``, which may fall, allows a change."""
        for position in positions:
            group, base = self.groups[position], self.base[position]
            loss = abs(self.loss(group.size, group.value))
            if loss > self.max_loss:
                return
            reach = self.max_loss // loss if loss else group.copies
            low, high = max(base - reach, 0), min(base + reach, group.copies)
            yield _Span(group, low, base, high)


# Each half's spans, and the point of its row, relative to the base, in the best plan.
_Shares = list[tuple[list[_Span], _Point]]


def _split(
    relaxation: _Relaxation, limits: _Limits
) -> tuple[dict[int, int], list[_Problem]]:
    """Return the copies that a best plan surely holds, and two smaller problems."""
    shares = None
    if relaxation.max_loss >= 0:
        limits.work_left -= _WORK_PER_STEP * len(relaxation.groups)
        positions = relaxation.open_positions()
        shares, finished = _sparse_shares(relaxation, positions, limits)
        if not finished:
            dense = _DenseSearch(relaxation, positions)
            if dense.is_within(limits):
                limits.work_left -= dense.work
                shares = dense.shares() or shares
            else:
                limits.times_reached += 1
    if shares is None:
        return relaxation.greedy_plan(), []
    settled = dict(zip(map(itemgetter(0), relaxation.groups), relaxation.base))
    halves = []
    for spans, point in shares:
        settled.update((span.group.label, span.low) for span in spans)
        size, value = _removable(spans)
        groups = [_Group(*group[:3], high - low) for group, low, _, high in spans]
        halves.append(_Problem(groups, size + point[0], value + point[1]))
    return settled, halves


def _removable(spans: list[_Span]) -> tuple[int, int]:
    size = value = 0
    for group, low, base, _ in spans:
        size += group.size * (base - low)
        value += group.value * (base - low)
    return size, value


def _bundles(copies: int) -> Iterator[int]:
    """Yield 1, 2, 4, ... and a remainder: their subsets sum to each of 0..copies."""
    bundle = 1
    while copies > 0:
        yield min(bundle, copies)
        copies -= bundle
        bundle *= 2


def _best_pair(
    descending: Iterable[_Point], ascending: Iterator[_Point], room: int
) -> tuple[_Point, _Point]:
    """Return the points of two rows that fit with the most value, then least size."""
    best_size, best_value = 0, -math.inf
    right, upcoming = next(ascending), next(ascending, None)
    for left in descending:
        spare = room - left[0]
        while upcoming is not None and upcoming[0] <= spare:
            right, upcoming = upcoming, next(ascending, None)
        value = left[1] + right[1]
        if value >= best_value and right[0] <= spare:
            size = left[0] + right[0]
            if value > best_value or size < best_size:
                best_size, best_value, best = size, value, (left, right)
    return best


def _sparse_shares(
    relaxation: _Relaxation, positions: list[int], limits: _Limits
) -> tuple[_Shares | None, bool]:
    """Search with rows held as their undominated (size, value, loss) points.

    Each group joins the shorter row. Returns the best plan that beats the greedy one,
    and whether the search finished before a limit or a cheaper dense search.
    """
    rows: list[list[_Point]] = [[(0, 0, 0)], [(0, 0, 0)]]
    halves: list[list[_Span]] = [[], []]
    ceilings = [relaxation.room + _removable(list(relaxation.spans(positions)))[0]] * 2
    shares = None

    def join() -> None:
        nonlocal shares
        left, right = _best_pair(reversed(rows[0]), iter(rows[1]), relaxation.room)
        if relaxation.offer(left[0] + right[0], left[1] + right[1]):
            shares = [(halves[0].copy(), left), (halves[1].copy(), right)]

    work, next_join, finished = 0, 64 * _WORK_PER_POINT, True
    for span in relaxation.spans(positions):
        group, low, base, high = span
        side = (len(rows[1]), len(halves[1])) < (len(rows[0]), len(halves[0]))
        halves[side].append(span)
        for copies in [-n for n in _bundles(base - low)] + [*_bundles(high - base)]:
            work += (len(rows[side]) + 8) * _WORK_PER_POINT
            if len(rows[side]) > limits.sparse_points or work > limits.allowance():
                finished = False
                break
            size, value = group.size * copies, group.value * copies
            ceilings[side] += min(size, 0)
            change = (size, value, relaxation.loss(size, value))
            rows[side] = _slide(rows[side], change, ceilings[side], relaxation.max_loss)
        if finished and work >= next_join:
            # Joining as the work doubles tightens max_loss at a constant overhead.
            next_join = 2 * work
            join()
            if work > _WORK_PER_STEP * len(positions) and relaxation.max_loss >= 0:
                dense = _DenseSearch(relaxation, positions)
                finished = 4 * work < dense.work or not dense.is_within(limits)
        if not finished:
            break
    join()
    limits.work_left -= work
    return shares, finished or relaxation.max_loss < 0


def _slide(
    row: list[_Point], change: _Point, max_size: int, max_loss: int
) -> list[_Point]:
    """Return the row that follows when every plan may also make this change."""
    added_size, added_value, added_loss = change
    max_size, max_loss = max_size - added_size, max_loss - added_loss
    merged: list[_Point] = [
        (size + added_size, value + added_value, loss + added_loss)
        for size, value, loss in row
        if loss <= max_loss and size <= max_size
    ]
    if not merged:
        return row
    merged += row
    merged.sort(key=itemgetter(0))
    following = [merged[0]]
    last_size, last_value, _ = merged[0]
    for point in merged:
        if point[1] > last_value:
            if point[0] == last_size:
                following.pop()
            following.append(point)
            last_size, last_value, _ = point
    return following


class _DenseSearch:
    """Search with rows held as tensors, indexed by size or by value: the narrower."""

    def __init__(self, relaxation: _Relaxation, positions: list[int]) -> None:
        self.relaxation = relaxation
        self.spans = list(relaxation.spans(positions))
        size, value = _removable(self.spans)
        self.capacity = size + relaxation.room
        most_value = value + relaxation.fractional_value()
        self.by_size = self.capacity <= most_value
        self.cells = min(self.capacity, most_value) + 1
        steps = sum((span.high - span.low).bit_length() for span in self.spans)
        self.work = steps * (self.cells + _WORK_PER_STEP) + self.cells * _WORK_PER_POINT

    def is_within(self, limits: _Limits) -> bool:
        return self.cells <= limits.dense_cells and self.work <= limits.allowance()

    def shares(self) -> _Shares | None:
        halves = self.spans[::2], self.spans[1::2]
        pair = _best_pair(
            self._points(halves[0], descending=True),
            self._points(halves[1], descending=False),
            self.capacity,
        )
        shares: _Shares = []
        for spans, point in zip(halves, pair):
            size, value = _removable(spans)
            shares.append((spans, (point[0] - size, point[1] - value)))
        size, value = map(sum, zip(shares[0][1], shares[1][1]))
        return shares if self.relaxation.offer(size, value) else None

    def _row(self, spans: list[_Span]) -> torch.Tensor:
        """Return the most value within each size, or minus the least size per value."""
        row = torch.zeros(self.cells, dtype=torch.int64, device="cpu")
        scratch = torch.empty_like(row)
        if not self.by_size:
            row[1:] = -self.capacity - 1
        for group, low, _, high in spans:
            for copies in _bundles(min(high - low, self.capacity // group.size)):
                size, value = group.size * copies, group.value * copies
                offset, gain = (size, value) if self.by_size else (value, -size)
                if offset < self.cells:
                    shifted = torch.add(row[:-offset], gain, out=scratch[offset:])
                    tail = row[offset:]
                    torch.maximum(tail, shifted, out=tail)
                if not self.by_size:
                    row[:offset].clamp_(min=gain)
        return row

    def _points(self, spans: list[_Span], descending: bool) -> Iterator[_Point]:
        row = self._row(spans)
        steps = (row[1:] != row[:-1]).nonzero().flatten()
        if self.by_size:
            indices = torch.cat([steps.new_zeros(1), steps.add_(1)])
        else:
            indices = torch.cat([steps, steps.new_full((1,), self.cells - 1)])
        del steps
        # Python objects for a whole row at once would pass the memory limit.
        for chunk in (indices.flip(0) if descending else indices).split(4096):
            if self.by_size:
                yield from zip(chunk.tolist(), row[chunk].tolist())
            else:
                yield from zip(row[chunk].neg_().tolist(), chunk.tolist())
