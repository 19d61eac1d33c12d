"""Choosing how much of a model rests on the host, for the least time within a limit.

What leaves has a fixed order, so the choice is one count. Each count that is tried gets
the pass's own schedule, in the room that it leaves and with its copies on the link.
"""

import bisect
import enum
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .decision import schedule
from .terms import Limit, Machine, Slot


# Moves slow a step down, so a peak may pass the limit by this share before any is made.
# That is what "auto" leaves of the card.
_LEEWAY = 1 / 9
# The least that a model takes of the device, in its largest tensors.
_LEAST_WINDOW = 2
_TRIED = 6  # shares of the most that could stay
# The host's memory is worth a step that takes this many times as long.
_PRICE_OF_THE_HOST = 1.01


class Role(enum.IntEnum):
    """In the order of leaving. Later ones cross the link more often, or unhidden."""

    LOOSE = enum.auto()  # it was loaded, and has had no use yet
    FROZEN = enum.auto()
    STATE = enum.auto()
    GRADIENT = enum.auto()
    TRAINED = enum.auto()


# How often an update waits for one. Clipping reads a gradient, and then scales it.
_CROSSINGS = {Role.STATE: 1, Role.GRADIENT: 3, Role.TRAINED: 1}


class Load(NamedTuple):
    role: Role
    bytes: int
    unit: int = -1  # that fetches it for a forward or a backward


class Bounds(NamedTuple):
    limit: int
    card: int  # what tensors can take before the device runs out

    def call_for_moves(self, peak: int, movable: int, largest: int) -> bool:
        """A slower step must remove most of the excess over the limit."""
        window, excess = _LEAST_WINDOW * largest, peak - self.limit
        is_of_use = window <= self.limit and 2 * (movable - window) >= excess
        is_over = is_of_use and excess > _LEEWAY * self.limit
        return movable > 0 and (is_over or peak > self.card)


class Placement(NamedTuple):
    count: int  # type: ignore[assignment]
    fetched: int  # bytes, for each forward of a call
    time: float
    fits: bool


def reserve_for(
    resting: Sequence[Load], staying: Sequence[Load], looks_ahead: bool = True
) -> int:
    """Two units are on the device at once, and a third one's gradients are leaving."""
    units, gradients = Counter[int](), Counter[int]()
    for each in resting:
        if each.unit >= 0:
            units[each.unit] += each.bytes
            gradients[each.unit] += each.bytes * (each.role is Role.GRADIENT)
    window = sum(size for _, size in units.most_common(1 + looks_ahead))
    return sum(e.bytes for e in staying) + window + max(gradients.values(), default=0)


def fetched_by_a_call(resting: Sequence[Load], calls: int) -> int:
    weights = (e for e in resting if e.unit >= 0 and e.role is not Role.GRADIENT)
    return sum(each.bytes for each in weights) // max(calls, 1)


def update_crossings(resting: Iterable[Load]) -> int:
    """Return the bytes that an update waits for."""
    return sum(each.bytes * _CROSSINGS.get(each.role, 0) for each in resting)


def lowest_peak(slots: Sequence[Slot], machine: Machine, rest: int) -> int:
    return schedule(slots, machine, Limit(0, rest=rest)).peak


def place(
    loads: Sequence[Load],
    slots: Sequence[Slot],
    machine: Machine,
    limit: Limit,
    host_room: int,
    passes: float = 1,
) -> Placement:
    """The slots leave the loads out. An update comes after so many ``passes``."""
    room = limit.bytes - limit.slack - lowest_peak(slots, machine, limit.rest)
    gone = list(itertools.accumulate((each.bytes for each in loads), initial=0))

    def reserve(count: int) -> int:
        return reserve_for(loads[:count], loads[count:])

    def timed(count: int) -> Placement:
        fetched = fetched_by_a_call(loads[:count], len(slots))
        left = limit._replace(bytes=limit.bytes - reserve(count), reached=0)
        time = schedule(slots, machine._replace(fetched=fetched), left).time
        crossings = update_crossings(loads[:count])
        time += crossings * machine.link_time / passes
        return Placement(count, fetched, time, reserve(count) <= room)

    most = max(bisect.bisect(gone, host_room) - 1, 0)
    least = bisect.bisect(range(most), False, key=lambda n: reserve(n) <= room)
    # More leaves in even steps of bytes, as far as any room could be of use.
    useful = schedule(slots, machine, Limit(2**62)).peak - (limit.bytes - room)
    span = min(gone[most] - gone[least], max(useful, 0))
    sizes = (gone[least] + span * step // _TRIED for step in range(_TRIED + 1))
    counts = sorted({min(bisect.bisect_left(gone, each), most) for each in sizes})
    found = [timed(n) for n in counts if n == least or reserve(n) <= room]
    quickest = min(each.time for each in found)
    return next(each for each in found if each.time <= _PRICE_OF_THE_HOST * quickest)
