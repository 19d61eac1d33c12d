"""Measuring passes of blocks: when to, what each part needed, and what to warn of."""

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch

from .._report import step as words
from .._report.step import GraphUse, StepRecord
from .._runtime.engine import is_in_backward
from .._schedule.needs import Need, Needs, Sizes
from .._step.rooms import Moment, Rooms
from . import allocator, meter
from .allowance import Allowance
from .census import Census
from .credit import Credit, MOST_MARKS
from .gauges import CpuGauge, gauge_for
from .heap_noise import Heap
from .meter import Meter, Reading
from .recording import benchmarks_run


class Process(Protocol):
    is_on: bool  # False after ``revert()``, when nothing would stop a meter
    has_own_pools: bool


class Part(NamedTuple):
    """A stretch of a pass, from one chance to drop to the next."""

    phase: str  # "forward", "between", "backward", or "pass" for all of it
    kind: Any
    way: Any = None  # None if it is eager
    variant: bool = False  # as under create_graph


class Holding(NamedTuple):
    kind: Any
    run: object  # the same for the calls that one call of a block is divided into
    held: int
    dropped: int
    most: int  # that it could hold
    gone: int  # of its inputs, which a span makes again
    is_a_gap: bool


@dataclass
class _Mark:
    part: Part
    sizes: Sizes
    holding: list[Holding]
    running: Holding | None  # in its backward
    freed: int = 0  # by drops before the next mark

    @property
    def held(self) -> int:
        return sum(each.held for each in (*self.holding, self.running) if each)


@dataclass
class _Measured:
    meter: Meter
    census: Census
    kind: Hashable
    sizes: Sizes
    gradients: int  # as it began
    benchmarks: int
    awaits_update: bool
    marks: list[_Mark] = field(default_factory=list)
    has_backward: bool = False
    has_compiled: bool = False
    follows_an_update: bool = False  # so its gradients may yet be cleared
    is_a_guess: bool = False  # that a backward will run forwards


class Watch:
    def __init__(
        self,
        device: torch.device,
        limit: int,
        is_share: bool,
        process: Process,
    ) -> None:
        self._process = process
        self.device, self.needs, self.rooms = device, Needs(), Rooms()
        self.warnings: list[str] = []  # for the caller to take
        self.is_due = True  # the next pass that can be measured should be
        self.awaits_state = False  # an optimizer has yet to make its own
        self._allowance = Allowance(device, limit, is_share)
        self.limit, self.slack = limit, self._allowance.slack
        self.gauge = gauge_for(device)
        self.is_blind = self.gauge.is_blind
        self.live = self.gauge.count
        is_cpu = isinstance(self.gauge, CpuGauge)
        self.heap = Heap(self.gauge, self.slack) if is_cpu else None  # type: ignore[arg-type]
        self.workspace_to_come = allocator.workspace_to_come(device)
        self._is_metered = not meter.why_unmeasured(device)
        self._measured: _Measured | None = None
        self._metered_thread: threading.Thread | None = None  # until its meter stops
        self._record: StepRecord | None = None  # the highest
        self._credit = Credit(self.warnings)
        self._updates = self._last_said = self._expected = 0
        # The latest part, its sizes, and the live and the highest bytes as it began.
        self._unmeasured: tuple[Part, Sizes, int, int] | None = None
        self._is_far = self._has_dropped = self._has_updated = False

    @property
    def usable(self) -> int:
        reserve = self.heap.reserve if self.heap else self.workspace_to_come
        return self._allowance.usable - reserve

    @property
    def for_paging(self) -> int:
        """The bytes beyond ``usable`` that a step may take, and so become slower."""
        return self._allowance.for_paging

    @property
    def is_measuring(self) -> bool:
        return self._measured is not None

    def report(self) -> StepRecord | None:
        return self._allowance.report(self._record, self.gauge.highest())

    def note_paged(self, size: int) -> None:
        self._allowance.note_paged(size, self._record)

    def begin_pass(
        self, kind: Hashable, sizes: Sizes, is_a_guess: bool = False
    ) -> None:
        is_new = not self.needs.of(Part("pass", kind), sizes).is_bound
        is_wanted = (self.is_due or is_new) and self._is_metered and self._credit
        if (
            is_wanted
            and self._process.is_on
            and meter.can_start()
            and self._measured is None
        ):
            self._start(kind, sizes).is_a_guess = is_a_guess
            return
        if is_wanted and not is_in_backward():
            self._credit.note_refusal()
        if self.heap is not None and self.heap.has_moved():
            self.heap.settle(may_count := bool(self._credit))
            self._credit.add(-may_count / 2)

    def end_pass(self) -> None:
        self.stop()
        if self.heap is not None:
            self.heap.end_pass()
        elif self._process.has_own_pools:
            self.gauge.leave_out_what_sleeps()  # type: ignore[union-attr]
        self.is_due |= self._is_far and self._has_dropped
        self._is_far = self._has_dropped = False
        self._credit.note_pass()
        self._check_the_allocator()

    def note_use(self, need: Need) -> None:
        self.is_due |= not (need.is_bound or self._measured)
        self._is_far |= not (need.is_close or self._measured)

    def note_drop(self, size: int) -> None:
        self._has_dropped = True
        if self._measured and self._measured.marks:
            self._measured.marks[-1].freed += size

    def expect(self, part: Part, sizes: Sizes, live: int, rise: int) -> None:
        """Note that a part begins which is not measured."""
        self._learn_of_an_excess()
        self._unmeasured, peak = (
            (part, sizes, live, self.gauge.highest_read),
            live + rise,
        )
        # A step that may need a warning is measured, so that it can name the cause.
        if words.is_news(peak, self.limit, max(self._last_said, self._expected)):
            self.is_due, self._expected = True, peak

    def level(self) -> int | None:
        """Return the live bytes, if the meter's events may soon pass for tensors.

        They are on the CPU's heap, and a loop over tiles makes thousands.
        """
        return self.live() if self.heap is not None and self.is_measuring else None

    def note_growth(self, level: int | None, most: int) -> None:
        """Tensors have grown by no more than this since that ``level()``."""
        if self.heap is not None and level is not None:
            self.heap.holds_at_most(level + most)

    def live_before_a_compile(self) -> int | None:
        """Only the CPU's count needs it, since a compile grows the heap too."""
        return None if self.heap is None else self.live()

    def compiled(self, live: int | None) -> None:
        if self.heap is not None and live is not None:
            self.heap.compiled(live)
        if self._measured is not None:
            self._measured.has_compiled = True
        self.is_due = True
        self._credit.note_compile()

    def mark(
        self, part: Part, sizes: Sizes, holding: list[Holding], running: Holding | None
    ) -> None:
        if (measured := self._measured) is not None and measured.meter.mark():
            measured.marks.append(_Mark(part, sizes, holding, running))
            measured.has_backward |= part.kind == "backward"
            if len(measured.marks) > MOST_MARKS:
                self.failed(None)

    def backward_ended(self) -> None:
        self._has_updated = False
        is_main = threading.current_thread() is threading.main_thread()
        if (measured := self._measured) is None:
            self._check_the_allocator()
        elif measured.awaits_update and is_main:
            self.mark(Part("between", "update"), measured.sizes, [], None)
        else:
            self.stop()

    def optimizer_stepped(self) -> None:
        self._updates, self._has_updated = self._updates + 1, True
        if self._measured and self._measured.has_backward:
            self.stop()
        # The first update adds the optimizer's state to every later peak.
        self.is_due |= self._updates == 1
        self.awaits_state = False
        if self._measured is None:
            self._check_the_allocator()

    def failed(self, error: BaseException | None) -> None:
        """Discard the measurement of a pass that was cut short."""
        if allocator.is_out_of_memory(error) and self._allowance.retreat():
            self.warnings.append(words.RAN_OUT)
            self.needs = Needs()
        if (measured := self._take()) is not None:
            measured.meter.stop()
            self._metered_thread = None
        self._stop_an_orphan()

    def stop(self, unless_under_way: bool = False) -> None:
        if unless_under_way and self._measured and not self._measured.has_backward:
            return
        if (measured := self._take()) is None:
            return self._stop_an_orphan()
        measured.meter.mark()
        *readings, last = measured.meter.stop()
        self._metered_thread = None
        if len(readings) != len(measured.marks):  # Ctrl-C came between the two
            return None
        if measured.is_a_guess and not any(m.running for m in measured.marks):
            self._credit.add(1)
            return
        if not measured.has_backward or measured.benchmarks != benchmarks_run():
            return
        if not measured.has_compiled:
            self._learn(measured, readings)
        before = readings[0].start - measured.gradients
        after = last.start - measured.census.gradient_bytes()
        self._note_peak(measured, readings, max(min(before, after), 0))

    def _learn_of_an_excess(self) -> None:
        """What the script's code needs may depend on data, as a masked loss does."""
        if self._unmeasured and self._record and self._record.peak <= self.limit:
            (part, sizes, live, before), peak = (
                self._unmeasured,
                self.gauge.highest_read,
            )
            if part.phase == "between" and peak > max(before, self.limit):
                self.needs.learn(part, sizes, peak - live)

    def _check_the_allocator(self) -> None:
        """A GPU's own statistics show what happened while nothing was measured."""
        self._unmeasured = None
        if words.is_news(peak := self.gauge.highest(), self.limit, self._last_said):
            was_within = self._record is not None and self._record.peak <= self.limit
            self.warnings.append(words.unmeasured(peak, self.limit, was_within))
            self.is_due, self._last_said = True, peak

    def _start(self, kind: Hashable, sizes: Sizes) -> _Measured:
        census = Census(self.device, collects=False)
        awaits_update = bool(census.optimizers)
        self.awaits_state = awaits_update and not self._updates
        facts = kind, sizes, census.gradient_bytes(), benchmarks_run(), awaits_update
        self._metered_thread = threading.current_thread()
        self._measured = _Measured(Meter(census, self.gauge), census, *facts)
        self._measured.follows_an_update = self._has_updated
        if self.heap is not None:
            self.heap.note_level()
        self._credit.note_measured()
        return self._measured

    def _stop_an_orphan(self) -> None:
        """Ctrl-C may have come as a meter started or stopped."""
        is_own = self._metered_thread is threading.current_thread()
        if is_own and self._measured is None and not is_in_backward():
            meter.abandon()
            self._metered_thread = None

    def _take(self) -> _Measured | None:
        """End the measured pass, if this thread can stop its meter now."""
        measured = self._measured
        if measured is None or not (measured.meter.can_stop or measured.meter.is_lost):
            return None
        self._measured = None
        return None if measured.meter.is_lost else measured

    def _learn(self, measured: _Measured, readings: list[Reading]) -> None:
        marks, start, whole, moments = measured.marks, readings[0].start, 0, []
        # A pass that adds to old gradients does not show the need for new ones.
        if measured.follows_an_update or not measured.gradients:
            self.needs.forget_warm_up()
        for mark in marks:
            self.needs.forget_if_loose(mark.part, mark.sizes)
        for place, (mark, reading) in enumerate(zip(marks, readings)):
            part, running = mark.part, mark.running
            if part.kind == "dropping":
                continue
            # Drops within a part may have followed its peak, or a trial replay.
            if mark.freed:
                self.needs.note_loose(part, mark.sizes)
            # Plans are made for the room that there would be without spans.
            gone = sum(each.gone for each in mark.holding)
            reading = Reading(reading.start + gone, reading.peak + mark.freed + gone)
            rise = reading.peak - reading.start - (running.dropped if running else 0)
            # The last backward includes the embedding's, when nothing is left to drop.
            is_last = running is not None and not mark.holding
            if not (is_last and self.needs.of(part, mark.sizes).is_bound):
                self.needs.learn(part, mark.sizes, max(rise, 0))
            # In a pass that tapes no gaps, a gap's backward is in the part before it.
            if running is not None and running.is_a_gap and place > 1:
                earlier, begun, ended = marks[place - 2], *readings[place - 2 : place]
                left = ended.start - begun.start
                left -= earlier.running.dropped if earlier.running else 0
                self.needs.learn(earlier.part, earlier.sizes, max(left + rise, 0))
            if self.heap is not None and place + 2 < len(marks) and not mark.freed:
                grown = readings[place + 1].start - readings[place].start
                left = grown - marks[place + 1].held + mark.held
                self.heap.left.learn((part, marks[place + 2].part), mark.sizes, left)
            dropped = sum(each.most - each.held for each in mark.holding)
            whole = max(whole, reading.peak + dropped - start)
            if part.phase == "forward":
                later = marks[place + 1].holding if place + 1 < len(marks) else []
                running = next((h for h in later[::-1] if h.kind is part.kind), None)
            if mark.holding or running:
                moments.append(_moment(mark, running, reading, start))
        self.needs.learn(Part("pass", measured.kind), measured.sizes, whole)
        self.rooms.learn(measured.kind, measured.sizes, moments)
        if self._record is None and self.device.type == "cuda":
            self.needs.note_warm_up()  # cuBLAS takes a workspace for each thread
        self.is_due = False

    def _note_peak(
        self, measured: _Measured, readings: list[Reading], resting: int
    ) -> None:
        mark, reading = max(
            zip(measured.marks, readings), key=lambda each: each[1].peak
        )
        runs, used = Counter[str](), Counter[str]()
        for each in (*mark.holding, *filter(None, [mark.running])):
            runs[each.kind.label] += 1
            used[each.kind.label] += each.held
        if mark.part.phase != "between":
            runs[mark.part.kind.label] += mark.running is None
            used[mark.part.kind.label] += reading.peak - reading.start
        uses = tuple(
            GraphUse(n, runs[n], size, False) for n, size in used.items() if size
        )
        resting = min(resting, max(reading.peak - used.total(), 0))
        rest = max(reading.peak - resting - used.total(), 0)
        record = StepRecord(
            str(self.device), self.limit, reading.peak, resting, uses, rest
        )
        self._allowance.note_waste(
            replace(record, unusable=measured.meter.unusable), True
        )
        earlier = self._record.peak if self._record else 0
        if record.peak > earlier:
            self._record = record
        if words.is_news(record.peak, self.limit, self._last_said):
            self._last_said = record.peak
            is_update = mark.part.kind == "update"
            kinds = dict.fromkeys(each.kind for each in mark.holding)
            remarks = [
                f"{kind.label} is not recomputed, since {kind.why_not_replayed}."
                for kind in kinds
                if kind.why_not_replayed and not kind.most_dropped
            ]
            self.warnings.append(
                words.blocks_over_the_limit(record, is_update, remarks)
            )


def _moment(
    mark: _Mark, running: Holding | None, reading: Reading, start: int
) -> Moment:
    """A compiled plan would stand for all the calls of the running one's run."""
    own = [each for each in mark.holding if running and each.run is running.run]
    others = [each for each in mark.holding if each not in own]
    base, earlier = start + sum(h.held for h in others), sum(h.held for h in own)
    saved = earlier + (running.held + running.dropped if running else 0)
    return Moment(
        mark.part.phase,
        running.kind if running else None,
        Counter({each.run: each.kind for each in others}.values()),
        sum(each.most for each in (*own, running) if each),
        mark.part.way is None,
        saved - earlier,
        reading.start - base - earlier - (mark.running.held if mark.running else 0),
        reading.peak - base - saved,
    )
