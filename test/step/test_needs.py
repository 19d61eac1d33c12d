"""What the scheduler believes of a part's need, and of the CPU's heap."""

import pytest

from torch_overlay._measure.heap_noise import Heap
from torch_overlay._schedule.demands import Outline, Outlines
from torch_overlay._schedule.needs import Needs, Part


SIZES, FORWARD = (64, 8, 8), Part("forward", None)


def test_the_highest_measurement_holds():
    needs = Needs()
    for rise in (900, 500):
        needs.learn("forward", SIZES, rise)
    assert needs.of("forward", SIZES).bytes == 900


class Gauge:
    live = 10_000

    def count(self):
        return self.live

    def calibrate(self, live):
        self.live = live


def test_a_schedules_figure_stands_for_a_heap_that_its_ops_explain():
    heap = Heap(gauge := Gauge(), slack=10)
    heap.note_ops(100)
    gauge.live += 500_000
    assert heap.expect(10_000) and gauge.live == 10_000
    heap.end_pass()
    assert gauge.live == 510_000


def test_what_its_ops_do_not_explain_is_a_departure():
    heap = Heap(gauge := Gauge(), slack=10)
    gauge.live += 500_000
    assert not heap.expect(10_000) and gauge.live == 510_000


def test_a_correction_never_adds_to_the_heaps_own_count():
    heap = Heap(gauge := Gauge(), slack=10)
    assert heap.expect(20_000) and gauge.live == 10_000


def test_a_plan_that_took_less_than_predicted_is_trusted_only_at_those_sizes():
    needs = Needs()
    needs.learn(FORWARD, SIZES, -500)
    assert needs.excess(FORWARD, SIZES) == -500
    assert needs.excess(FORWARD, (56, 7, 8)) == 0


@pytest.mark.parametrize(
    "rows, is_bound, is_close",
    [(101, True, True), (115, True, False), (150, False, False)],
)
def test_a_measurement_bounds_only_batches_that_are_near(rows, is_bound, is_close):
    needs = Needs()
    needs.learn(FORWARD, (100, 100), 1000)
    assert needs.of(FORWARD, (rows, rows))[1:] == (is_bound, is_close)


def test_ever_new_sizes_take_no_more_memory():
    needs, outlines = Needs(), Outlines()
    for rows in range(1, 10_000):
        needs.of(FORWARD, (rows,))
        outlines.learn("first", Outline((rows,), 0, (), 0, 0), False)
    assert len(needs._cache) < 5000 and len(outlines._seen["first"]) < 100
