"""The decision, against brute force on small passes and a MILP on recorded ones."""

import itertools
import json
import random
import statistics
from pathlib import Path

import pytest

from torch_overlay._schedule import decision
from torch_overlay._schedule.decision import IDLE_WEIGHT, schedule
from torch_overlay._schedule.terms import Choice, Limit, Machine, Option, Slot, Way


RECORDED = sorted(Path(__file__).with_name("recorded").glob("*.json"))
GPU = Machine(1, 1, is_asynchronous=True, hides_copies=True)
KEEP = Option(Way.KEEP, 100, 120, 130, 300, 10, cover=40)
REPLAY = KEEP._replace(way=Way.REPLAY, held=0, device_time=400, host_time=20, dropped=1)
SPAN = REPLAY._replace(held=-10, device_time=500, is_spanned=True)


@pytest.fixture(autouse=True)
def stock_pytorch():
    """Nothing is compiled here, so nothing need be reset."""


def run(slots, choices, machine):
    """Follow a pass moment by moment. Return its peak and its time."""
    peak = device = host = 0
    for depth, (slot, (option, is_hidden)) in enumerate(zip(slots, choices)):
        earlier = sum(each.option.held for each in choices[:depth])
        before = choices[depth - 1] if depth else Choice(option)
        on_its_way = before.option.link_bytes if before.is_hidden else 0
        own = option.held + (option.link_bytes if is_hidden else 0)
        peak = max(
            peak,
            earlier + on_its_way + slot.forward + option.forward,
            earlier + on_its_way + slot.backward + option.backward,
            earlier + own + slot.after,
        )
        copy = option.link_bytes * machine.link_time
        covers = (option.cover, 2 * option.cover) if is_hidden else (0, 0)
        device += option.device_time + sum(max(copy - each, 0) for each in covers)
        host += option.host_time
    if machine.is_asynchronous:
        return peak, max(device, host) + IDLE_WEIGHT * min(device, host)
    return peak, device + host


def random_pass(rng, calls):
    def option():
        held, link = rng.randint(0, 100), rng.choice([0, 0, rng.randint(1, 40)])
        peaks = (rng.randint(100, 130) for _ in range(2))
        times = 400 - held + rng.randint(0, 30), rng.randint(0, 600)
        return Option(Way.REPLAY, held - link, *peaks, *times, rng.randint(0, 40), link)

    slots = [
        Slot([option() for _ in range(3)], *(rng.randint(0, 60) for _ in range(3)))
        for _ in range(calls)
    ]
    return slots, GPU._replace(is_asynchronous=rng.random() < 0.5)


def all_runs(slots, machine):
    menus = (
        [Choice(o, bool(n)) for o in s.options for n in range(1 + bool(o.link_bytes))]
        for s in slots
    )
    return [run(slots, each, machine) for each in itertools.product(*menus)]


def over_the_optimum(seed, calls):
    slots, machine = random_pass(rng := random.Random(seed), calls)
    runs = all_runs(slots, machine)
    limit = rng.randint(min(runs)[0], max(runs)[0])
    found = schedule(slots, machine, Limit(limit))
    peak, time = run(slots, found.choices, machine)
    assert (peak, time) == pytest.approx((found.peak, found.time)) and peak <= limit
    return time / min(time for peak, time in runs if peak <= limit)


def test_a_small_pass_gets_the_optimum():
    found = [over_the_optimum(seed, 3) for seed in range(300)]
    assert found == [pytest.approx(1)] * len(found)


def test_the_greedy_search_alone_is_near_the_optimum(monkeypatch):
    monkeypatch.setattr(decision, "_MOST_TRIED", 0)
    ratios = [over_the_optimum(seed, 5) for seed in range(100)]
    assert statistics.mean(ratios) < 1.03


@pytest.mark.parametrize("most_tried", [0, 512])
def test_a_limit_out_of_reach_gets_the_lowest_peak(monkeypatch, most_tried):
    monkeypatch.setattr(decision, "_MOST_TRIED", most_tried)
    for seed in range(100):
        slots, machine = random_pass(random.Random(seed), 4)
        found = schedule(slots, machine, Limit(1, reached=10**6))
        assert found.peak == found.aim == min(all_runs(slots, machine))[0]


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_a_recorded_pass_is_within_3_percent_of_a_milps_bound(path):
    record = json.loads(path.read_text())
    machine = Machine(*record["machine"])
    menus = [[Option(Way[way], *rest) for way, *rest in m] for m in record["menus"]]
    slots = [Slot(menus[menu], *rest) for menu, *rest in record["slots"]]
    for limit, bound in record["lower bounds"]:
        peak, time = run(slots, schedule(slots, machine, Limit(limit)).choices, machine)
        assert peak <= limit and 0.999 < time / bound <= 1.03


def ways_of(options, limit, calls=40, machine=GPU):
    found = schedule([Slot(options, 0, 0, 0)] * calls, machine, limit)
    return [each.option for each in found.choices], found


def test_the_later_calls_keep_theirs():
    ways, _ = ways_of([KEEP, REPLAY], Limit(1030))
    assert ways == [REPLAY] * 30 + [KEEP] * 10


def test_a_way_that_cannot_lower_the_peak_is_not_used():
    """The optimizer's update has passed the limit by more than any call would."""
    ways, found = ways_of([KEEP, REPLAY, SPAN], Limit(100, rest=5000, reached=5000))
    assert set(ways) == {KEEP} and found.aim == 5000


def test_no_span_is_spent_on_the_slack():
    options = [KEEP, REPLAY._replace(held=10), SPAN._replace(held=0)]
    floor = 39 * 10 + 130
    assert options[2] not in ways_of(options, Limit(floor, slack=20))[0]
    near, cpu = Limit(floor - 15, slack=20), Machine(1)
    assert options[2] not in ways_of(options, near, machine=cpu)[0]
    assert options[2] in ways_of(options, near)[0]  # a GPU's bytes are in no doubt
    ways, found = ways_of(options, Limit(floor - 15, slack=20, reached=floor))
    assert options[2] in ways and found.peak <= floor - 15


def test_a_hidden_copy_is_spent_on_the_slack():
    away = REPLAY._replace(held=0, link_bytes=10, host_time=21)
    _, found = ways_of([REPLAY._replace(held=10), away], Limit(520, slack=20))
    assert found.peak <= 500 and found.bound_by == "device"


def test_a_copy_that_hides_comes_before_a_replay_and_one_that_does_not_after():
    options = [KEEP, REPLAY, KEEP._replace(held=0, link_bytes=100)]
    for link_time, wanted in ((0.3, options[2]), (3, REPLAY)):
        ways, _ = ways_of(
            options, Limit(1030), machine=GPU._replace(link_time=link_time)
        )
        assert ways.count(wanted) >= 30


def test_a_step_that_the_host_bounds_tapes_few_calls():
    """Dropping a little of each would take the least of the device's time."""
    little = KEEP._replace(way=Way.REPLAY, held=50, device_time=301)
    options = [KEEP, little, REPLAY]
    for host_time, bound_by, taped in ((20, "device", 39), (5000, "host", 20)):
        slow = [
            o._replace(host_time=host_time) if o.way is Way.REPLAY else o
            for o in options
        ]
        ways, found = ways_of(slow, Limit(2080))
        assert found.bound_by == bound_by
        assert sum(each.way is Way.REPLAY for each in ways) == taped


def test_the_script_as_written_is_always_a_choice(monkeypatch):
    monkeypatch.setattr(decision, "_MOST_TRIED", 0)
    for seed in range(200):
        slots, machine = random_pass(random.Random(seed), 8)
        peak, time = run(slots, [Choice(each.options[0]) for each in slots], machine)
        assert schedule(slots, machine, Limit(peak)).time <= time * (1 + 1e-9)


def test_the_slack_is_not_worth_a_step_that_is_clearly_slower():
    away = REPLAY._replace(held=0, link_bytes=10, device_time=600)
    ways, found = ways_of([REPLAY._replace(held=10), away], Limit(520, slack=20))
    assert away not in ways and found.peak == 520
