"""An exact 0/1 knapsack solver, by Jędrzej Maczan's method (arXiv:2608.08740).

It keeps only the current row of the dynamic program. Hirschberg's split recovers the
items: two rows tell each half of them its share of a best plan, and each is solved.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter, defaultdict, namedtuple
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from operator import itemgetter


FIT_SLACK = 1e-12  # for float noise in the sizes
WORK_PER_POINT, WORK_PER_GROUP = 600, 8_000
_SCATTER = 2_654_435_761  # a prime, to visit groups of equal loss in a mixed order
GAP_WARNING = (
    "dp_knapsack_sliding_hirschberg reached its limit of work or memory. The plan "
    "fits, and its runtime is within {:.3g} of the optimum, as a fraction of it."
)

Group = namedtuple("Group", "label size value copies")  # of identical items
# The copies of a group that a better plan may hold, around those of the base.
Span = namedtuple("Span", "group low base high")
Point = tuple[int, ...]  # (size, value, ...), and both strictly ascend along a row
Solution = tuple[float, list[int], list[int]]


def dp_knapsack_sliding_hirschberg(
    memory: Sequence[float], runtime: Sequence[float], max_memory: float
) -> Solution:
    """Return the most runtime that fits, its items ascending, and the rest descending.

    The smallest of the best plans wins. Past a fixed amount of work, a warning bounds
    the distance from the optimum. Invalid input raises ``ValueError``.
    """
    runtime = [*map(float, runtime)]
    saved, others, gap = Solver().solve([*map(float, memory)], runtime, max_memory)
    if gap:
        warnings.warn(GAP_WARNING.format(gap), RuntimeWarning, stacklevel=2)
    return math.fsum([runtime[i] for i in saved]), saved, others


class Solver:
    # Work is counted, never timed, so that all ranks stop at the same plan.
    work_left: float = 10**10
    most_points: float = 200_000  # in a row, which then stays within 256 MiB
    times_stopped = 0

    def solve(
        self, memory: Sequence[float], runtime: Sequence[float], max_memory: float
    ) -> tuple[list[int], list[int], float]:
        if len(memory) != len(runtime):
            raise ValueError(
                f"memory has {len(memory)} items but runtime has {len(runtime)}"
            )
        if not max_memory >= 0:
            raise ValueError(f"max_memory must be 0 or more, got {max_memory}")
        limit, identical = max_memory * (1 + FIT_SLACK), defaultdict(list)
        for index, item in enumerate(zip(memory, runtime)):
            identical[item].append(index)
        saved, groups = [], []
        for (size, value), indices in identical.items():
            i = indices[0]
            if not 0 <= size < math.inf:
                raise ValueError(f"memory[{i}] must be finite and >= 0, got {size}")
            if not math.isfinite(value):
                raise ValueError(f"runtime[{i}] must be finite, got {value}")
            if value > 0 and (size == 0 or limit == math.inf):
                saved += indices
            elif value > 0 and size <= limit:
                groups.append(Group(i, size, value, len(indices)))
        plan, gap = self.solve_floats(groups, limit) if groups else ({}, 0)
        for i, copies in plan.items():
            saved += identical[memory[i], runtime[i]][:copies]
        others = [*filterfalse(set(saved).__contains__, reversed(range(len(memory))))]
        return sorted(saved), others, gap * 1.01  # still a bound when it is rounded

    def solve_floats(self, groups: list[Group], limit: float) -> tuple[Counter, float]:
        """Floats are whole multiples of a power of two, so nothing is rounded."""
        labels, sizes, values, counts = zip(*groups)
        *weights, capacity = _integers([*sizes, limit])
        whole = map(Group, labels, weights, _integers(values), counts)
        return self.solve_tiers(list(whole), capacity)

    def solve_tiers(self, groups: list[Group], capacity: int) -> tuple[Counter, float]:
        """Return the copies to save of each label, and a bound on the relative gap.

        FLOP counts share a large divisor. Items that together are worth less than it,
        such as those of 1 FLOP, only fill the room that the others leave.
        """
        plan, tier, value, bound, divisor = Counter[int](), [], 0, 0, 0
        lesser_value = sum(group.value * group.copies for group in groups)
        for group in sorted(groups, key=itemgetter(2), reverse=True):
            tier.append(group)
            divisor = math.gcd(divisor, group.value)
            lesser_value -= group.value * group.copies
            if divisor > lesser_value:
                chosen, most = self.solve_tier(tier, capacity)
                bound = bound or (most and value + most + lesser_value)
                used, gained = size_and_value(tier, chosen)
                plan.update(chosen)
                capacity, value, tier, divisor = capacity - used, value + gained, [], 0
        return plan, (bound - value) / bound if bound else 0.0

    def solve_tier(self, groups: list[Group], capacity: int) -> tuple[Counter, int]:
        """Return a plan, and a bound on the optimum that is 0 if the plan is proven."""
        plan, stops = Counter[int](), self.times_stopped
        # A work list, since uneven splits could pass Python's recursion limit.
        pending = [whole := Split(groups, capacity)]
        while pending:
            if (split := pending.pop()).max_loss >= 0:
                self.work_left -= WORK_PER_GROUP * len(split.groups)
                self.times_stopped += not self.search(split)
            settled = dict(split.base if split.shares else split.greedy)
            for spans, (size, value, *_) in split.shares:
                settled.update((span.group.label, span.low) for span in spans)
                freed, lost = removable(spans)
                if lost + value:
                    half = [Group._make((*s[0][:3], s.high - s.low)) for s in spans]
                    pending.append(Split(half, freed + size, lost + value))
            plan.update(settled)
        return plan, whole.upper_bound * (self.times_stopped > stops)

    def search(self, split: Split) -> bool:
        """Say whether it finished."""
        rows = Rows(split, self.allowance(), self.most_points)
        finished = all(map(rows.add, split.spans()))
        rows.join()
        self.work_left -= rows.work
        return finished or split.max_loss < 0

    def allowance(self) -> float:
        return self.work_left / 4  # the rest is kept for recovering the items


class Rows:
    def __init__(self, split: Split, most_work: float, most_points: float) -> None:
        self.split, self.most_work, self.most_points = split, most_work, most_points
        self.rows: list[list[Point]] = [[(0, 0, 0)], [(0, 0, 0)]]
        self.halves: list[list[Span]] = [[], []]
        self.ceilings = [split.room + removable(split.spans())[0]] * 2
        self.work, self.next_join = 0, 64 * WORK_PER_POINT

    def add(self, span: Span) -> bool:
        """Add a group to the shorter row. Return False at a limit."""
        rows, halves = self.rows, self.halves
        side = (len(rows[1]), len(halves[1])) < (len(rows[0]), len(halves[0]))
        halves[side].append(span)
        removals = [-n for n in bundles(span.base - span.low)]
        for copies in (*removals, *bundles(span.high - span.base)):
            self.work += (len(rows[side]) + 8) * WORK_PER_POINT
            if len(rows[side]) > self.most_points or self.work > self.most_work:
                return False
            size, value = span.group.size * copies, span.group.value * copies
            self.ceilings[side] += min(size, 0)
            rows[side] = self.split.slide(rows[side], size, value, self.ceilings[side])
        if self.work >= self.next_join:
            # Joining as the work doubles tightens max_loss at a constant overhead.
            self.next_join = 2 * self.work
            self.join()
        return True

    def join(self) -> None:
        self.split.join(self.halves, reversed(self.rows[0]), iter(self.rows[1]))


class Split:
    """A plan is a set of changes to the base: the densest items, up to a pivot.

    Each change has a loss: how far its value lies from its size at the pivot's rate. A
    plan whose losses pass ``max_loss`` cannot win. Points are relative to the base.
    """

    def __init__(self, groups: list[Group], capacity: int, optimum: int = 0) -> None:
        fitting = by_density([g for g in groups if g.size <= capacity], capacity)
        step = math.gcd(*map(itemgetter(1), fitting)) or 1
        unit = math.gcd(*map(itemgetter(2), fitting)) or 1
        self.groups = [
            Group(label, size // step, value // unit, min(copies, capacity // size))
            for label, size, value, copies in fitting
        ]
        self.room = room = capacity // step
        self.pivot = Group(-1, 1, 0, 0)  # while all fits, room is worth nothing
        self.base, self.greedy, base_value, value = {}, {}, 0, 0
        for group in self.groups:
            label, size, worth, copies = group
            self.greedy[label] = copies = min(copies, room // size)
            room, value = room - copies * size, value + copies * worth
            if not self.pivot.value:
                self.base[label] = copies
                self.room, base_value = room, value
                self.pivot = group if copies < group.copies else self.pivot
        self.most_value = self.room * self.pivot.value // self.pivot.size
        self.upper_bound = (base_value + self.most_value) * unit
        self.goal = optimum // unit - base_value if optimum else None
        self.shares: list[tuple[list[Span], Point]] = []  # of each half, in the best
        self._record(self.room - room, value - base_value)
        self.open = self._open_groups() if self.max_loss >= 0 else []

    def loss(self, size: int, value: int) -> int:
        return size * self.pivot.value - value * self.pivot.size

    def _record(self, size: int, value: int) -> None:
        self.best, self.max_loss = (value, -size), -1
        if self.pivot.value and self.goal is None:
            worth_more = self.loss(self.room, value + 1)
            self.max_loss = max(worth_more, self.loss(size - 1, value))
        elif self.pivot.value and self.goal is not None and value < self.goal:
            self.max_loss = self.loss(self.room, self.goal)

    def _open_groups(self) -> list[tuple[int, int, int]]:
        taken, keyed = sum(map(bool, self.base.values())), []
        for position, (_, size, value, _) in enumerate(self.groups):
            if (loss := abs(self.loss(size, value))) <= self.max_loss:
                side = taken if position < taken else len(self.groups) - taken
                keyed.append((loss, position * _SCATTER % side, position))
        return sorted(keyed)

    def spans(self) -> Iterator[Span]:
        """Yield, least loss first, while ``max_loss`` allows a change. It may fall."""
        for loss, _, position in self.open:
            if loss > self.max_loss:
                return
            group = self.groups[position]
            base = self.base.get(group.label, 0)
            reach = self.max_loss // loss if loss else group.copies
            low, high = max(base - reach, 0), min(base + reach, group.copies)
            yield Span(group, low, base, high)

    def slide(self, row: list[Point], size: int, value: int, most: int) -> list[Point]:
        """Return the row that follows when every plan may also make this change."""
        loss = self.loss(size, value)
        top, worst = most - size, self.max_loss - loss
        moved: list[Point] = [
            (s + size, v + value, c + loss)
            for s, v, c in row
            if c <= worst and s <= top
        ]
        if not moved:
            return row
        following, last_size, last_value = list[Point](), -math.inf, -math.inf
        for point in sorted(moved + row, key=itemgetter(0)):
            if point[1] > last_value:
                if point[0] == last_size:
                    following.pop()
                following.append(point)
                last_size, last_value, _ = point
        return following

    def join(
        self, halves: list[list[Span]], down: Iterable[Point], up: Iterator[Point]
    ) -> None:
        """Record the best pair of points that fits, from a falling and a rising row."""
        right, upcoming, best, pair = next(up), next(up, None), self.best, None
        for left in down:
            while upcoming is not None and left[0] + upcoming[0] <= self.room:
                right, upcoming = upcoming, next(up, None)
            size, value = left[0] + right[0], left[1] + right[1]
            if value >= best[0] and size <= self.room and (value, -size) > best:
                best, pair = (value, -size), (left, right)
        if pair:
            self.shares = [(half.copy(), point) for half, point in zip(halves, pair)]
            self._record(-best[1], best[0])


def _integers(numbers: Sequence[float]) -> list[int]:
    ratios = [float(number).as_integer_ratio() for number in numbers]
    scale = max(denominator for _, denominator in ratios)
    return [numerator * scale // denominator for numerator, denominator in ratios]


def by_density(groups: list[Group], capacity: int) -> list[Group]:
    shift = 2 * capacity.bit_length()  # which keeps distinct ratios distinct
    return sorted(groups, key=lambda g: (-((g.value << shift) // g.size), g.label))


def size_and_value(groups: list[Group], plan: Counter) -> tuple[int, int]:
    held = [(group, plan[group.label]) for group in groups if group.label in plan]
    return sum(g.size * n for g, n in held), sum(g.value * n for g, n in held)


def removable(spans: Iterable[Span]) -> tuple[int, int]:
    size = value = 0
    for group, low, base, _ in spans:
        size += group.size * (base - low)
        value += group.value * (base - low)
    return size, value


def bundles(copies: int) -> Iterator[int]:
    """Yield 1, 2, 4, ... and a remainder: their subsets sum to each of 0..copies."""
    bundle = 1
    while copies > 0:
        yield min(bundle, copies)
        copies, bundle = copies - bundle, 2 * bundle
