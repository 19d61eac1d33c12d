"""Measuring passes: when to, what they teach, and what to warn of."""

import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from .._report import step as words
from .._report.step import Setting, StepRecord
from .._runtime.engine import is_in_backward
from .._schedule.demands import Demand, outline_of, Outlines
from .._schedule.needs import Need, Needs, Part, Sizes
from .._schedule.terms import Limit
from . import allocator, marks, meter
from .allowance import Allowance
from .capacity import card_bytes
from .census import Census
from .credit import Credit, MOST_MARKS
from .gauges import CpuGauge, gauge_for, GpuGauge
from .heap_noise import Heap
from .marks import Mark
from .meter import Meter, Reading


class Process(Protocol):
    is_on: bool  # False after ``revert()``, when nothing would stop a meter
    has_own_pools: bool
    logits: words.Logits


class Opening(Protocol):
    @property
    def key(self) -> Hashable:
        """The same for passes that begin alike."""

    @property
    def sizes(self) -> Sizes: ...


class Model(Protocol):
    """Of a model that rests on the host in part, if that ``is_on``."""

    @property
    def is_on(self) -> bool: ...

    @property
    def on_device(self) -> int: ...

    @property
    def reserve(self) -> int:
        """The most that it takes of the device in a pass."""


@dataclass
class _Measured:
    meter: Meter
    census: Census
    opening: Opening
    gradients: int  # as it began
    benchmarks: int
    awaits_update: bool
    follows_an_update: bool  # so its gradients may yet be cleared
    is_a_guess: bool  # that a backward will run forwards
    marks: list[Mark] = field(default_factory=list)
    models: list[int] = field(default_factory=list)  # its bytes, at each mark
    made_gradients: int = 0
    has_backward: bool = False
    has_compiled: bool = False


class Watch:
    def __init__(
        self, device: torch.device, limit: int, is_share: bool, process: Process
    ) -> None:
        self._process, self.device = process, device
        # What measured passes have taught, how often, and an eager call of each kind.
        self.needs, self.outlines, self.lessons = Needs(), Outlines(), 0
        self.eager: dict[Hashable, Demand] = {}
        self.calls: Callable[[], list[Demand]] = list  # of the pass under way
        self.warnings: list[str] = []  # for the caller to take
        self._fresh: set[Hashable] = set()  # openings that are not due for measuring
        self.awaits_state = False  # an optimizer has yet to make its own
        self._allowance = Allowance(device, limit, is_share)
        self.limit, self.slack = limit, self._allowance.slack
        self._card = card_bytes(device) if device.type == "cuda" else math.inf
        self.gauge = gauge = gauge_for(device)
        self.is_blind = gauge.is_blind
        self.model: Model | None = None
        self._reserved: int | None = None  # for it, as outlines have that
        self.heap = Heap(gauge, self.slack) if isinstance(gauge, CpuGauge) else None
        self.workspace_to_come = allocator.workspace_to_come(device)
        self._is_metered = not meter.why_unmeasured(device)
        self._measured: _Measured | None = None
        self._census: Census | None = None  # the latest, which knows the weights
        self._metered_thread: threading.Thread | None = None  # until its meter stops
        self._record: StepRecord | None = None  # the highest
        self._credit = Credit(self.warnings)
        self._updates = self._last_said = self._expected = 0
        self._benchmarks = allocator.benchmarks_run()
        # The latest part, its sizes, and the live and the highest bytes as it began.
        self._unmeasured: tuple[Part, Sizes, int, int] | None = None
        self._has_updated = False

    def live(self) -> int:
        """A model that moves counts as its reserve, wherever its tensors are."""
        if (model := self.model) is None or not model.is_on:
            return self.gauge.count()
        return self.gauge.count() - model.on_device + model.reserve

    def follow_the_model(self) -> None:
        """Call it after the model may have been placed anew."""
        before = self._reserved
        self._reserved = now = (
            self.model.reserve if self.model and self.model.is_on else None
        )
        if now == before:
            return
        self.lessons += 1
        if now is not None and before is not None:
            return self.outlines.shift(now - before)
        self.outlines = Outlines()
        self.make_due()

    @property
    def usable(self) -> int:
        return self._allowance.usable - self._reserve

    @property
    def doubt(self) -> int:
        """The bytes by which a step within the limit may seem to pass ``usable``."""
        return self.slack + (self.heap.reserve + self.heap.noise if self.heap else 0)

    @property
    def for_paging(self) -> int:
        """The bytes beyond ``usable`` that a step may take, and so become slower."""
        return self._allowance.for_paging

    @property
    def unusable(self) -> int:
        return self._allowance.unusable

    @property
    def is_measuring(self) -> bool:
        return self._measured is not None

    @property
    def has_outlines(self) -> bool:
        return bool(self.outlines)

    @property
    def lacks_state(self) -> bool:
        return not self._updates

    def limit_for_schedules(self) -> Limit:
        """Paging an optimizer's state costs less than going under the floor would."""
        slack = self.slack + self.for_paging + (self.heap.reserve if self.heap else 0)
        reached = max(self._record.peak if self._record else 0, self.gauge.highest_read)
        size = self.usable + slack
        return Limit(size, slack, 0, reached if reached > size else 0, self._card)

    def is_due(self, opening: Opening) -> bool:
        return opening.key not in self._fresh

    def make_due(self) -> None:
        """Have the next pass of each opening measured, if it can be."""
        self._fresh.clear()

    def has_gradients(self) -> bool:
        return self._census is not None and self._census.has_gradients()

    def has_measured(self, opening: Opening) -> bool:
        """False if this pass is the first of about its sizes to be measured."""
        need = self.needs.of(Part("pass", opening.key), opening.sizes)
        return need.is_close or not self.is_measuring

    def report(self) -> StepRecord | None:
        return self._allowance.report(self._record, self.gauge.highest())

    def note_paged(self, size: int) -> None:
        self._allowance.note_paged(size, self._record)

    def begin_pass(
        self, opening: Opening, is_tight: bool, is_a_guess: bool = False
    ) -> None:
        """``is_tight`` says that a closer estimate would save some work."""
        need = self.needs.of(Part("pass", opening.key), opening.sizes)
        is_new = not need.is_bound or (is_tight and not need.is_close)
        is_wanted = (
            (self.is_due(opening) or is_new) and self._is_metered and self._credit
        )
        if (
            is_wanted
            and self._process.is_on
            and not self._measured
            and meter.can_start()
        ):
            return self._start(opening, is_a_guess)
        if is_wanted and not is_in_backward():
            self._credit.note_refusal()
        if self.heap is not None and self.heap.has_moved():
            self.heap.settle(may_count := bool(self._credit))
            self._credit.add(-may_count / 2)

    def end_pass(self) -> None:
        self.stop()
        if self.heap is not None:
            self.heap.end_pass()
        elif self._process.has_own_pools and isinstance(self.gauge, GpuGauge):
            self.gauge.leave_out_what_sleeps()
        self._credit.note_pass()
        self._check_the_allocator()

    def note_use(self, need: Need) -> None:
        if not (need.is_bound or self._measured):
            self.make_due()

    def note_drop(self, size: int) -> None:
        if size > 0 and self._measured and self._measured.marks:
            latest = self._measured.marks[-1]
            self.mark(replace(latest, freed=latest.freed + size))

    def expect(self, part: Part, sizes: Sizes, live: int, rise: int) -> None:
        """Note that a part begins which is not measured."""
        self._learn_of_an_excess()
        self._unmeasured = part, sizes, live, self.gauge.highest_read
        # A step that may need a warning is measured, so that it can name the cause.
        if words.is_news(live + rise, self.limit, max(self._last_said, self._expected)):
            self._expected = live + rise
            self.make_due()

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

    def compiled(self, live: int | None, is_only_a_trace: bool = False) -> None:
        """A trace makes no tensors, so its pass can still be learned from."""
        if self.heap is not None and live is not None:
            self.heap.compiled(live)
        if is_only_a_trace:
            return
        if self._measured is not None:
            self._measured.has_compiled = True
        self.make_due()
        self._credit.note_compile()

    def mark(self, mark: Mark) -> None:
        if (measured := self._measured) is not None and measured.meter.mark():
            measured.marks.append(mark)
            measured.models.append(self.model.on_device if self.model else 0)
            measured.has_backward |= "backward" in (mark.part.kind, mark.part.phase)
            if len(measured.marks) > MOST_MARKS:
                self.failed(None)

    def backward_ended(self) -> None:
        self._has_updated = False
        is_main = threading.current_thread() is threading.main_thread()
        if (measured := self._measured) is None:
            return self._check_the_allocator()
        measured.made_gradients = measured.census.gradient_bytes() - measured.gradients
        if measured.awaits_update and is_main:
            self.mark(Mark(Part("between", "update"), measured.opening.sizes))
        else:
            self.stop()

    def optimizer_stepped(self) -> None:
        if self._measured and self._measured.has_backward:
            self.stop()
        self._updates, self._has_updated = self._updates + 1, True
        # The first update adds the optimizer's state to every later peak.
        if self._updates == 1:
            self.make_due()
        self.awaits_state = False
        if self._measured is None:
            self._check_the_allocator()

    def failed(self, error: BaseException | None) -> None:
        """Discard the measurement of a pass that was cut short."""
        if allocator.is_out_of_memory(error) and self._allowance.retreat():
            self.warnings.append(words.RAN_OUT)
            self.forget()
        if (measured := self._take()) is not None:
            measured.meter.stop()
            self._metered_thread = None
        self._stop_an_orphan()

    def forget(self) -> None:
        """What was measured no longer holds."""
        self.needs, self.outlines, self.lessons = Needs(), Outlines(), self.lessons + 1

    def stop(self, unless_under_way: bool = False) -> None:
        if unless_under_way and self._measured and not self._measured.has_backward:
            return
        self.follow_the_model()
        if (measured := self._take()) is None:
            return self._stop_an_orphan()
        measured.meter.mark()
        *readings, last = measured.meter.stop()
        self._metered_thread = None
        if len(readings) != len(measured.marks):  # Ctrl-C came between the two
            return None
        if measured.is_a_guess and not any(m.slot >= 0 for m in measured.marks):
            return self._credit.add(1)
        parts = list(zip(measured.marks, readings))
        if not measured.has_backward:
            return None
        if measured.benchmarks != allocator.benchmarks_run():
            return self._note_tuning(max(each.peak for each in readings))
        if not measured.has_compiled:
            self._learn(
                measured,
                marks.as_if_nothing_were_freed(self._as_reserved(measured, parts)),
            )
        before = readings[0].start - measured.gradients - measured.marks[0].held
        after = last.start - measured.census.gradient_bytes()
        mark, reading = max(parts, key=lambda each: each[1].peak)
        self._note_peak(measured, mark, reading, max(min(before, after), 0))

    @property
    def _reserve(self) -> int:
        return self.heap.reserve if self.heap else self.workspace_to_come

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
        self._unmeasured, peak = None, self.gauge.highest()
        earlier, self._benchmarks = self._benchmarks, allocator.benchmarks_run()
        if earlier != self._benchmarks:
            self._note_tuning(peak)
        elif words.is_news(peak, self.limit, self._last_said):
            was_within = self._record is not None and self._record.peak <= self.limit
            self.warnings.append(words.unmeasured(peak, self.limit, was_within))
            self._last_said = peak
            self.make_due()

    def _note_tuning(self, peak: int) -> None:
        """Inductor has timed kernels, which takes memory that no step needs."""
        if words.is_news(peak, self.limit, self._last_said):
            self.warnings.append(words.while_tuning(peak, self.limit))
            self._last_said = peak

    def _start(self, opening: Opening, is_a_guess: bool) -> None:
        self._census = census = Census(self.device, collects=False)
        awaits_update = bool(census.optimizers)
        self.awaits_state = awaits_update and not self._updates
        facts = (
            opening,
            census.gradient_bytes(),
            allocator.benchmarks_run(),
            awaits_update,
        )
        self._metered_thread = threading.current_thread()
        self._measured = _Measured(
            Meter(census, self.gauge), census, *facts, self._has_updated, is_a_guess
        )
        if self.heap is not None:
            self.heap.note_level()
        self._credit.note_measured()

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

    def _as_reserved(self, measured: _Measured, parts: marks.Parts) -> marks.Parts:
        if (reserve := self._reserved) is None:
            return parts
        measured.made_gradients = 0  # they are in the reserve
        return [
            (mark, Reading(*(each - own + reserve for each in reading)))
            for (mark, reading), own in zip(parts, measured.models)
        ]

    def _learn(self, measured: _Measured, parts: marks.Parts) -> None:
        (first, reading), opening = parts[0], measured.opening
        whole_pass = Part("pass", opening.key)
        # cuBLAS takes a workspace for each thread.
        is_warm_up = self._record is None and self.device.type == "cuda"
        # A pass that adds to old gradients does not show the need for new ones.
        if measured.follows_an_update or not measured.gradients:
            self.needs.forget_warm_up({whole_pass, *(mark.part for mark, _ in parts)})
        marks.learn_needs(self.needs, parts)
        whole = marks.highest_if_kept(parts) - reading.start
        self.needs.learn(whole_pass, opening.sizes, whole)
        # The first update makes the state. One in groups takes what room there is.
        if not self._updates or self._reserved is not None:
            parts = [each for each in parts if each[0].part.kind != "update"]
        if calls := self.calls():
            moments = marks.moments_in(parts, reading.start - first.held)
            outline = outline_of(calls, moments, reading.start, measured.made_gradients)
            outline = outline._replace(sizes=opening.sizes)
            self.outlines.learn(opening.key, outline, is_warm_up)
            self.eager |= {
                each.kind: each for each in calls if each.costs and each.costs.saved
            }
        if is_warm_up:
            self.needs.note_warm_up()
        self._fresh.add(opening.key)
        self.lessons += 1

    def _note_peak(
        self, measured: _Measured, mark: Mark, reading: Reading, resting: int
    ) -> None:
        record = marks.record_of(str(self.device), self.limit, mark, reading, resting)
        self._allowance.note_waste(replace(record, unusable=measured.meter.unusable))
        if record.peak > (self._record.peak if self._record else 0):
            self._record = record
        if words.is_news(record.peak, self.limit, self._last_said):
            self._last_said = record.peak
            remarks = [
                f"{getattr(kind, 'label', '')} is not recomputed, since {why}."
                for kind, _, _ in mark.uses
                if (why := getattr(kind, "why_not_replayed", ""))
                and not getattr(kind, "most_dropped", 0)
            ]
            batch = (
                measured.opening.sizes[1:2] if len(measured.opening.sizes) > 3 else ()
            )
            setting = Setting(
                *measured.census.weights(),
                is_one_example=batch == (1,),
                is_update=mark.part.kind == "update",
                logits=self._process.logits,
            )
            self.warnings.append(words.over_the_limit(record, setting, remarks))
