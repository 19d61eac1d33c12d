"""How much of a model rests on the host, against trying every count."""

import random

import pytest

from torch_overlay._schedule.decision import schedule
from torch_overlay._schedule.placement import Bounds, Load, place, reserve_for, Role
from torch_overlay._schedule.terms import Limit, Machine, Option, Slot, Way


DEPTH, PIECES = 12, 4
KEEP = Option(Way.KEEP, 100, 120, 130, 3000, 1, cover=1000)
REPLAY = KEEP._replace(way=Way.REPLAY, held=10, device_time=4000, dropped=1)
SLOTS = [Slot((KEEP, REPLAY), 0, 0, 0)] * DEPTH
LOWEST = 10 * (DEPTH - 1) + 130


@pytest.fixture(autouse=True)
def stock_pytorch():
    """Nothing is compiled here, so nothing need be reset."""


def frozen(size=25):
    return [Load(Role.FROZEN, size, n) for _ in range(PIECES) for n in range(DEPTH)]


def gpu(link_time):
    return Machine(0, link_time, is_asynchronous=True, hides_copies=True)


def time_of(loads, count, machine, limit):
    """Each call waits for what its forward and its backward do not cover."""
    room = limit - reserve_for(loads[:count], loads[count:])
    fetch = sum(each.bytes for each in loads[:count]) // DEPTH * machine.link_time
    times = []
    for kept in range(DEPTH + 1):
        options = [REPLAY] * (DEPTH - kept) + [KEEP] * kept
        if sum(each.held for each in options[:-1]) + 130 <= room:
            halves = ((1000, each.device_time - 1000) for each in options)
            times.append(sum(max(a, fetch) + max(b, fetch) for a, b in halves))
    return min(times, default=float("inf"))


@pytest.mark.seeds(*range(20))
def test_it_is_nearly_the_quickest(seed):
    draws, loads = random.Random(seed), frozen()
    machine, limit = gpu(2 ** draws.uniform(0, 7)), draws.randint(LOWEST + 200, 1400)
    found = place(loads, SLOTS, machine, Limit(limit), 10**6)
    best = min(time_of(loads, n, machine, limit) for n in range(len(loads) + 1))
    assert found.fits and time_of(loads, found.count, machine, limit) <= 1.03 * best


def test_weights_leave_for_activations_only_where_their_copies_hide():
    quick, slow = (place(frozen(), SLOTS, gpu(n), Limit(1200), 10**6) for n in (1, 100))
    assert slow.count < 20 < 40 < quick.count


def test_the_host_bounds_what_leaves():
    found = place(frozen(), SLOTS, gpu(1), Limit(600), host_room=260)
    assert (found.count, found.fits) == (10, False)


def test_state_stays_before_activations_do_unless_updates_are_rare():
    loads = [Load(Role.STATE, 25)] * 48
    often, rarely = (
        place(loads, SLOTS, gpu(20), Limit(1200), 10**6, n) for n in (1, 64)
    )
    assert often.count == 10 and rarely.count > 40


def test_weights_and_offloaded_tensors_share_the_link():
    away = KEEP._replace(held=0, link_bytes=100)
    slots, limit = (
        [Slot((KEEP, REPLAY._replace(held=0), away), 0, 0, 0)] * DEPTH,
        Limit(240),
    )
    alone, shared = (
        schedule(slots, gpu(10)._replace(fetched=n), limit) for n in (0, 300)
    )
    assert alone.choices[0].option is away and shared.choices[0].option.dropped


@pytest.mark.parametrize(
    "limit, peak, movable, moves",
    [
        (900, 990, 500, False),  # a script that works today is left alone
        (900, 1010, 500, True),
        (900, 1900, 100, False),  # it would be slower, and still far over
        (1, 1010, 500, False),
        (1, 2010, 500, True),  # the card itself
    ],
)
def test_what_calls_for_moves(limit, peak, movable, moves):
    assert Bounds(limit, 2000).call_for_moves(peak, movable, largest=10) is moves
