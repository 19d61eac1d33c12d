"""What the guard may take beyond a schedule, and which batches share one."""

from types import SimpleNamespace

import pytest

from torch_overlay._schedule.spans import FEW_SWEEPS
from torch_overlay._schedule.terms import Limit, Machine, Option, Slot, Way
from torch_overlay._step.agenda import Agenda


MIB = 2**20
KEEP = Option(Way.KEEP, 100 * MIB, 120 * MIB, 130 * MIB, 300, 10, cover=40)
AWAY = KEEP._replace(held=0, link_bytes=100 * MIB)


@pytest.fixture(autouse=True)
def stock_pytorch():
    """Nothing is compiled here, so nothing need be reset."""


def agenda_of(options, limit):
    machine = Machine(1, 1e-7, is_asynchronous=True, hides_copies=True)
    slots = [Slot(options, 0, 0, 0)] * 4
    menus = SimpleNamespace(machine=machine, slots=lambda *_: slots)
    return Agenda(menus, 0, limit, (None,) * 4)


def top_of(agenda):
    """Return the level from which the guard frees more."""
    return agenda.limit.bytes - agenda.limit.slack + agenda.excess


def test_a_schedule_within_the_limit_keeps_half_of_the_slack_free():
    assert top_of(agenda_of([KEEP], Limit(500 * MIB, slack=8 * MIB))) == 496 * MIB


@pytest.mark.parametrize("card, peak", [(450, 430), (400, 330)])
def test_a_limit_out_of_reach_gets_more_sweeps_only_to_fit_the_card(card, peak):
    def slots(start, compiled, sweeps, guesses):
        return [Slot([KEEP], 0, 0, 0)] * (4 if sweeps == FEW_SWEEPS else 3)

    menus = SimpleNamespace(machine=Machine(1), slots=slots)
    agenda = Agenda(menus, 0, Limit(300 * MIB, card=card * MIB), ())
    assert agenda.schedule.peak == peak * MIB


def test_a_small_error_above_a_limit_out_of_reach_frees_nothing():
    agenda = agenda_of([KEEP], Limit(100 * MIB, slack=MIB, reached=430 * MIB))
    assert agenda.schedule.peak == 430 * MIB < top_of(agenda) < 435 * MIB


@pytest.mark.parametrize("mib, fetches_ahead", [(100, False), (130, True), (240, True)])
def test_above_the_limit_no_room_is_taken_to_fetch_ahead(mib, fetches_ahead):
    agenda = agenda_of([KEEP, AWAY], Limit(mib * MIB, reached=130 * MIB))
    assert agenda.fetches_ahead == fetches_ahead
