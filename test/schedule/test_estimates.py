"""A call's options, and what a pass of other sizes is taken to hold."""

import pytest

from torch_overlay._schedule.demands import (
    Demand,
    estimate,
    Moment,
    outline_of,
    Outlines,
)
from torch_overlay._schedule.options import (
    Costs,
    eager_options,
    Rises,
    Rung,
    Timing,
)
from torch_overlay._schedule.terms import Machine, Way


RUNGS = Rung((60,), 10, 2), Rung((30, 10), 80, 3)
COSTS = Costs(100, (), (20,), Timing(100, 50, 90, 5), RUNGS, has_checkpoint=True)
RISES = Rises(forward=150, backward=30, has_replayed=True, lean=70)


@pytest.fixture(autouse=True)
def stock_pytorch():
    """Nothing is compiled here, so nothing need be reset."""


def options_on(machine, costs=COSTS):
    return eager_options(costs, RISES, machine, may_span=True)


def test_the_scripts_own_way_is_first_and_each_rung_follows():
    found = [o[:5] for o in options_on(Machine(0))]
    assert found == [
        (Way.CHECKPOINT, 0, 70, 150, 390),
        (Way.KEEP, 100, 150, 130, 300),
        (Way.REPLAY, 40, 150, 130, 310),
        (Way.REPLAY, 0, 70, 130, 390),
        (Way.REPLAY, -20, 70, 130, 490),
    ]
    plain = options_on(Machine(0), COSTS._replace(has_checkpoint=False))
    assert plain[0].way is Way.KEEP and {each.forward for each in plain} == {150}


def test_the_host_pays_least_to_keep_and_most_to_replay_all():
    checkpoint, keep, _, replay, _ = (o.host_time for o in options_on(Machine(1)))
    assert keep < checkpoint < replay


@pytest.mark.parametrize(
    "room, amounts", [(10**6, [50, 60, 120]), (100, [30, 100]), (0, [])]
)
def test_what_hides_is_offered_within_a_share_of_the_hosts_room(room, amounts):
    found = options_on(Machine(1, 1, True, True, room))
    kept = [each for each in found if each.way is Way.KEEP]
    assert [each.link_bytes for each in kept[1:]] == amounts
    assert all(each.host_time > kept[0].host_time for each in kept[1:])


def outline_for(length, gradients=0):
    """Its bytes have a fixed part, one that grows with the length, and a square."""
    size, sizes = 50 + 3 * length + length**2, (length, length)
    moments = [Moment("forward", 0, size), Moment("backward", 0, size + gradients)]
    return outline_of([Demand("block", sizes, None)], moments, 0, gradients)


@pytest.mark.parametrize("gradients", [0, 10**6])
def test_an_estimate_bounds_any_length_and_is_close_near_a_measured_one(gradients):
    outlines = Outlines()
    for length in (40, 60):
        outlines.learn("first", outline_for(length, gradients), False)
    for length in range(10, 100):
        (found,) = estimate(
            *outlines.around("first", (length,) * 2), (length,) * 2
        ).demands
        (true,) = outline_for(length, gradients).demands
        assert found.forward >= true.forward and found.backward >= true.backward
        assert found.backward < 1.05 * true.backward or length < 40


def test_a_warm_ups_outline_gives_way_to_the_next():
    outlines = Outlines()
    outlines.learn("first", outline_for(50, gradients=10**6), is_warm_up=True)
    outlines.learn("first", later := outline_for(60), is_warm_up=False)
    assert outlines.around("first", (40, 40)) == (None, later)


def test_the_hosts_time_orders_the_ways_as_it_was_measured():
    """Hooks cost least. Any replay costs more than the script's checkpoint."""
    machine = Machine(1, 1, True, True, link_room=10**6)
    own, keep, little, whole, *others = options_on(machine)
    assert 0 < keep.host_time < little.host_time
    assert 1.5 * keep.host_time < own.host_time < whole.host_time < 2.5 * keep.host_time
    assert own.host_time < little.host_time
    away = {e.way: e.host_time for e in others if e.link_bytes and not e.is_spanned}
    assert away[Way.KEEP] - keep.host_time > away[Way.CHECKPOINT] - own.host_time > 0
