"""What the scheduler believes of a part's need, and of the CPU's heap."""

from torch_overlay._measure.heap_noise import Heap
from torch_overlay._measure.watch import Part
from torch_overlay._schedule.needs import Needs


SIZES, FORWARD = (64, 8, 8), Part("forward", None)


def test_the_highest_measurement_holds():
    needs = Needs()
    for rise in (900, 500):
        needs.forget_if_loose("forward", SIZES)
        needs.learn("forward", SIZES, rise)
    assert needs.of("forward", SIZES).bytes == 900


def test_a_loose_measurement_holds_only_until_the_next():
    needs = Needs()
    needs.learn("forward", SIZES, 900)
    needs.note_loose("forward", SIZES)
    assert needs.of("forward", SIZES).bytes == 900
    needs.forget_if_loose("forward", SIZES)
    needs.learn("forward", SIZES, 500)
    assert needs.of("forward", SIZES).bytes == 500


class Gauge:
    live = 10_000

    def count(self):
        return self.live

    def calibrate(self, live):
        self.live = live


def run_a_block(heap, gauge, tensors, objects, measured):
    heap.left.learn((FORWARD, FORWARD), SIZES, measured)
    heap.begin_part(FORWARD, SIZES, held=0)
    gauge.live += tensors + objects
    heap.note_tape(1)
    heap.end_part(FORWARD, held=0)


def test_freed_inputs_come_off_a_corrected_count():
    heap = Heap(gauge := Gauge(), slack=10)
    run_a_block(heap, gauge, tensors=0, objects=500, measured=0)
    assert gauge.live == 10_000
    gauge.live -= 3000 + 200  # an input, and objects that were not counted
    heap.note_freed_inputs(3000)
    heap.begin_part(FORWARD, SIZES, held=0)
    assert gauge.live == 7000


def test_a_correction_never_adds_to_the_heaps_own_count():
    heap = Heap(gauge := Gauge(), slack=10)
    run_a_block(heap, gauge, tensors=100, objects=0, measured=900)
    assert gauge.live == 10_100


def test_a_short_tape_explains_only_a_small_correction():
    heap = Heap(gauge := Gauge(), slack=10)
    run_a_block(heap, gauge, tensors=50_000, objects=0, measured=0)
    assert gauge.live > 55_000


def test_a_pass_under_the_floor_has_the_next_corrected():
    heap = Heap(Gauge(), slack=10)
    heap.note_freed_inputs(1)
    assert not heap.is_noisy
    heap.end_pass()
    assert heap.is_noisy
