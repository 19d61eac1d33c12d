"""Which compiled plans a schedule asks for, and when. The plans are made up."""

from types import SimpleNamespace

import pytest

from torch_overlay._graphs.policy.requests import Frugal, Room, Share
from torch_overlay._schedule.demands import Demand, Outline, Outlines
from torch_overlay._schedule.needs import Needs
from torch_overlay._schedule.options import Costs, Rung, Timing
from torch_overlay._schedule.terms import Limit, Machine, Way
from torch_overlay._step import plan_picking, plan_requests
from torch_overlay._step.agenda import Agenda, Agendas, Opening
from torch_overlay._step.menus import Guess, Menus
from torch_overlay._step.traced import Compiled, Plan, Traced
from torch_overlay._ways.kind import Kind


MIB, CALLS, SIZES, TIME = 2**20, 8, (1000, 1000), 10**6
GPU = Machine(1, is_asynchronous=True)
COSTS = Costs(
    100 * MIB, (), (MIB,), Timing(TIME, TIME, TIME, 9), (Rung((100 * MIB,), TIME, 9),)
)


@pytest.fixture(autouse=True)
def stock_pytorch():
    """Nothing is compiled here, so nothing need be reset."""


def plan_of(mib, recomputed, request):
    """PyTorch's default plan would hold 100 MiB."""
    footprint = SimpleNamespace(
        held=lambda _: mib * MIB,
        held_by_default=lambda _: 100 * MIB,
        peak=lambda *_: 100 * MIB,
        outputs=lambda _: 0,
        untiled=lambda _: 0,
        time=lambda _: recomputed * TIME,
        forward_time=lambda _: TIME,
        is_default=False,
        accumulates_in_place=False,
        retains_graph=False,
        runs_alike_uncompiled=True,
    )
    return Plan("", request, footprint, None, has_run=True)


def share_of(mib):
    return Share((), (Room("between", CALLS, int(CALLS * mib * MIB)),), True, False)


def situation(mib, *plans, costs=None):
    """Return the agenda, kind and call of a pass whose limit is ``mib``."""
    kind = Kind("block", CALLS)
    traced = Traced(list(plans), None, 0, is_a_blocks=costs is not None)
    call = Compiled(traced, plans, (), SIZES) if plans else None
    outline = Outline(SIZES, 0, (Demand(kind, SIZES, costs),) * CALLS, 0, 0)
    menus = Menus(outline, SIZES, 1, False, Needs(), {}, GPU)
    return Agenda(menus, 0, Limit(int(mib * MIB)), (call,) * CALLS), kind, call


def wish_at(mib, *plans):
    return plan_requests.further_request(*situation(mib, *plans), spare=0)


def frugal():
    return plan_of(0, 1, Frugal(CALLS, 0))


@pytest.mark.parametrize("recomputed, is_wanted", [(0.03, False), (0.5, True)])
def test_a_plan_is_compiled_only_for_a_gain_that_shows(recomputed, is_wanted):
    assert (
        bool(wish_at(700, frugal(), plan_of(20, recomputed, share_of(20)))) == is_wanted
    )


def test_beside_spans_even_a_first_plan_must_show_a_gain():
    agenda, kind, call = situation(101, frugal())
    assert plan_requests.further_request(agenda, kind, call, spare=0)
    agenda.sweeps = 2
    assert not plan_requests.further_request(agenda, kind, call, spare=0)


def test_the_default_plan_is_asked_for_only_with_room_to_spare():
    assert wish_at(1000, frugal()).request is None
    assert isinstance(wish_at(940, frugal()).request, Share)


def test_guesses_lie_close_above_a_plan_and_gain_most_there():
    agenda, _, _ = situation(200, frugal())
    guesses = [e for e in agenda.slots(0, True)[0].options if isinstance(e.plan, Guess)]
    first = min(guesses)
    assert first.held < 8 * MIB and first.device_time < 3.9 * TIME


def test_a_request_repeats_under_a_slightly_other_limit_and_loses_little():
    first, second = (wish_at(mib, frugal()).request for mib in (500.01, 500.1))
    assert first == second and first.limit > 498 * MIB


@pytest.mark.parametrize("mib, is_alike", [(49, True), (40, False)])
def test_a_request_near_that_of_a_plan_in_use_is_not_new(mib, is_alike):
    assert plan_requests._is_alike(share_of(50), share_of(mib), True) == is_alike


def test_a_blocks_first_plan_need_not_fit_its_last_backwards():
    agenda, kind, _ = situation(400, costs=COSTS)
    demands = agenda.menus.outline.demands
    piling_up = (d._replace(backward=(CALLS - n) * MIB) for n, d in enumerate(demands))
    agenda.menus.outline = agenda.menus.outline._replace(demands=tuple(piling_up))
    rooms = plan_requests.first_request(agenda, kind, (), 0).rooms
    assert min(each.copies for each in rooms if each.phase == "backward") == CALLS // 4


@pytest.mark.parametrize("recomputed, way", [(0.3, Way.COMPILED), (0.8, Way.KEEP)])
def test_an_eager_call_must_be_clearly_quicker_than_a_plan(recomputed, way):
    agenda, _, _ = situation(2000, plan_of(20, recomputed, share_of(20)), costs=COSTS)
    assert {each.option.way for each in agenda.schedule.choices} == {way}
    compiled, eager, *_ = agenda.slots(0)[0].options
    assert eager.host_time / 4 < compiled.host_time < eager.host_time / 2


def test_a_plan_that_has_yet_to_run_needs_room_for_its_autotuning():
    agenda, _, call = situation(500, frugal(), new := plan_of(20, 0.5, share_of(20)))
    new.has_run, call.traced.tuning = False, 7 * MIB
    agenda.menus._made.clear()
    assert [e.backward for e in agenda.slots(0)[0].options] == [100 * MIB, 107 * MIB]


def passes_until_a_wish(elements):
    agenda, kind, call = situation(700, frugal(), plan_of(20, 0.5, share_of(20)))
    watch = SimpleNamespace(lessons=2, has_measured=lambda _: True)
    current = SimpleNamespace(agenda=agenda, opening=None)
    device = SimpleNamespace(type="cpu")
    scheduler = SimpleNamespace(
        current=current, awaits_state=False, watch=watch, device=device
    )
    call.traced.lessons = 1
    for count, each in enumerate(elements, 1):
        call.traced.recent.append(each)
        if plan_picking._wish(scheduler, kind, call._replace(sizes=(each,))):
            return count
    return None


def test_a_quicker_plan_waits_for_a_few_passes_of_nearly_the_largest_recent_size():
    assert passes_until_a_wish([1000] * 9) == 3
    assert passes_until_a_wish([1000, 500, 950, 800, 950]) == 5
    assert 10 < passes_until_a_wish([1000] + [500] * 40) < 25


@pytest.mark.parametrize(
    "passes, mib, lacks_state, may",
    [
        (2, 200, False, True),
        (9, 200, False, False),
        (2, 130, False, False),
        (2, 200, True, False),
    ],
)
def test_a_frugal_plan_runs_op_by_op_briefly_and_with_room(
    passes, mib, lacks_state, may
):
    _, kind, call = situation(mib, plan := frugal())
    plan.calls, call.traced.trained = passes * CALLS, 3 * MIB
    watch = SimpleNamespace(lacks_state=lacks_state)
    scheduler = SimpleNamespace(free=lambda: mib * MIB, watch=watch)
    assert plan_picking._may_run_op_by_op(scheduler, kind, call) == may


def test_batches_of_nearly_one_size_share_a_schedule():
    agenda, kind, _ = situation(400, costs=COSTS)
    (outlines := Outlines()).learn((kind, False), agenda.menus.outline, False)
    known = {"outlines": outlines, "lessons": 1, "needs": Needs(), "eager": {}}
    watch = SimpleNamespace(limit_for_schedules=lambda: agenda.limit, slack=0, **known)
    agendas = Agendas(watch, lambda work: GPU)
    first, near, far = (
        agendas.first(Opening(kind, False, (each, each), 0, 0), None)
        for each in (910, 905, 870)
    )
    assert first is near is not far


@pytest.mark.parametrize("inputs, sweeps", [(100, 0), (20, 2), (8, 4), (1, 2)])
def test_spans_take_more_sweeps_only_to_meet_the_limit(inputs, sweeps):
    kind = Kind("block", 64)
    demands = (Demand(kind, SIZES, COSTS, *[n * MIB] * 3) for n in range(64))
    outline = Outline(SIZES, 0, tuple(demands), 0, 0)
    menus = Menus(outline, SIZES, 1, False, Needs(), {}, GPU)
    limit = Limit((100 + inputs) * MIB)
    assert Agenda(menus, 0, limit, (None,) * 64).sweeps == sweeps
