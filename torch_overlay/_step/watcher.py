"""Following one device's passes: which plan each run gets, and which to measure.

A pass that is like none measured so far runs on frugal plans, and is measured.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._core.footprint import Values
from .._core.orders import Frugal
from .._report import step as words
from .._report.step import StepRecord
from . import allocator, meter
from .census import Census
from .frames import DEFAULT, Frame, Orders, Run, Site, Variant
from .gauges import gauge_for
from .ledger import Ledger
from .observation import Observation
from .recording import Recording
from .runs import is_in_backward, Runs
from .tuning import benchmarks_run
from .zeros import FootprintWithoutZeros


# Forwards that no backward follows would otherwise be recorded without end.
_MOST_MARKS = 20_000
_PASSES_BEFORE_A_WARNING = 8
# After this many new passes in a row, they are measured only at each power of two,
# and at each multiple of the second number.
_MOST_NEWS_IN_A_ROW, _LONGEST_WAIT = 8, 64


@dataclass
class _Pass:
    is_news: bool = False
    accumulates: bool = False
    has_begun: bool = False
    has_compiled: bool = False  # its memory then depends on the compile caches
    is_frugal: bool = True
    witnesses: dict[Observation, float] = field(default_factory=dict)
    # The observed pass that it has kept to, and the orders given on those grounds.
    pattern: Observation | None = None
    admitted: dict[tuple[Frame, Values], Orders] = field(default_factory=dict)
    recording: Recording | None = None
    record: StepRecord | None = None
    was_refused: bool = False
    state_grew: bool = False
    optimizers_stepped: int = 0
    benchmarks: int = field(default_factory=benchmarks_run)  # as it began


class Watcher:
    def __init__(
        self,
        device: torch.device,
        limit: int,
        is_share: bool = False,
        compiles_regions: bool = False,
    ) -> None:
        """A share of the device must hold what its allocator wastes, too."""
        self.ledger, self._runs = Ledger(limit), Runs()
        self.record: StepRecord | None = None  # the highest
        self.warnings: list[str] = []  # for the caller to take
        self.has_checkpoints = False
        self._device, self._gauge = device, gauge_for(device)
        self._is_metered = not meter.why_unmeasured(device)
        self._is_cuda, self._is_share = device.type == "cuda", is_share
        self._compiles_regions = compiles_regions
        self._unusable = 0
        # Autotuning is blamed for this peak once a step without it is seen to fit.
        self._tuned_peak = 0
        self._has_blamed_tuning = self._must_check_evaluation = False
        self._pass = _Pass()
        # A checkpoint runs a forward again, and needs it to save the same tensors.
        self._used: dict[tuple[Frame, Values], Orders] = {}
        self._state_sizes: Any = weakref.WeakKeyDictionary()  # None until it steps
        self._must_relearn = self._wants_to_measure = self._trains_in_backward = False
        self._knows_accumulation = False
        # The pass that is being measured. Only its own thread can end that.
        self._measured: _Pass | None = None
        self._highest = self._gauge.highest()
        self._tolerance = self.ledger.slack
        self._refusals = self._passes_without_backward = self._news_in_a_row = 0
        self._updating_thread = threading.main_thread()

    def orders_for(self, frame: Frame, sizes: Values) -> Orders:
        """Dynamo asks this of several variants, so asking must commit to none."""
        if self._is_capturing():
            # A compile would break the capture.
            return self._used.get((frame, sizes)) or self._frugal(frame)
        if orders := self._admitted(frame, sizes):
            return orders
        in_backward = is_in_backward()
        if not in_backward:
            self._turn_over()
        if (in_backward or self._runs.checkpoints) and (frame, sizes) in self._used:
            return self._used[frame, sizes]
        planned = None if frame.keeps_first_plan else self._planned(frame, sizes)
        if planned is None:
            return self._frugal(frame)
        return frame.default_orders if planned[0] == DEFAULT else planned[0]

    def compiled(self) -> None:
        self._pass.has_compiled = self._wants_to_measure = True
        self._gauge.distrust()

    def report(self) -> StepRecord | None:
        """Return the highest step, with all that is known of the allocator's waste."""
        return self.record and replace(
            self.record, unusable=self._unusable, set_aside=self.ledger.unusable
        )

    def room(self) -> int:
        """Return the bytes that may still be allocated now, under the limit.

        It is cheap, but for the first call after a compile on the CPU.
        """
        return max(self.ledger.usable - self._gauge.count(), 0)

    def runs_of(self, frame: Frame) -> int:
        """Return how many runs of it await their backward."""
        return sum(run.site.frame is frame for run in self._runs.holding)

    def call(
        self, variant: Variant, piece: int, function: Any, args: Sequence[Any]
    ) -> Any:
        frame, sizes, in_backward = variant.frame, variant.sizes, is_in_backward()
        if (in_backward and (frame, sizes) in self._used) or self._is_capturing():
            return function(*args)
        footprint, site = variant.footprints[piece], Site(frame, piece)
        self.has_checkpoints |= footprint.has_checkpoints
        self._trains_in_backward |= in_backward
        if site.is_first and not self._admitted(frame, sizes):
            self._enter(variant, args)
            if not in_backward:
                self._used[frame, sizes] = variant.orders
        held = footprint.held(sizes)
        run = Run(site, variant.name, sizes, held, footprint.offers_gradients)
        if isinstance(footprint, FootprintWithoutZeros):
            run.logits_width = footprint.logits_width
        if (recording := self._pass.recording) is None or recording.meter is None:
            return self._runs.call(run, function, args)[0]
        if len(recording) > _MOST_MARKS:
            self.stop_measuring()
        try:
            return recording.call(run, function, args)
        except BaseException:
            self.abandon_measuring()
            raise

    def call_without_backward(
        self, function: Callable[..., Any], args: Sequence[Any], is_new: bool
    ) -> Any:
        if self._is_capturing():
            return function(*args)
        is_due = is_new or self._must_check_evaluation
        if self._trains_in_backward and not is_in_backward():
            # Under reentrant checkpoints, this is how a pass begins.
            self._turn_over()
            if self._wants_to_measure:
                self._measure(args)
        elif is_due and self._is_metered and meter.can_start() and not self._runs:
            census = Census(self._device, args)
            recording = Recording(census, self._gauge, self._runs)
            try:
                return function(*args)
            finally:
                record = self._finish(recording, self._cudnn_tunes(is_new))
                self._must_check_evaluation = record is None
        return function(*args)

    def checkpoint_began(self, checkpoint: Any) -> None:
        """A reentrant one is None: what runs in it saves nothing at first."""
        self.has_checkpoints = True
        if checkpoint is not None:
            self._runs.begin_checkpoint(checkpoint)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if len(optimizer.state) > (self._state_sizes.get(optimizer) or 0):
            self._must_relearn = self._pass.state_grew = True
        self._state_sizes[optimizer] = len(optimizer.state)
        self._pass.optimizers_stepped += 1
        self._updating_thread = threading.current_thread()
        # Some never step, such as a trainer's wrapper around the real one.
        in_use = sum(size is not None for size in self._state_sizes.values())
        if self._pass.optimizers_stepped >= in_use:
            self.stop_measuring()

    def backward_ended(self) -> None:
        """Measuring goes on only for what is to come: more backwards, or an update."""
        if self._measured is None or self._runs or not self._runs.had_backward:
            return
        is_elsewhere = threading.current_thread() is not self._updating_thread
        if is_elsewhere or not self._awaits_update():
            self.stop_measuring()

    def stop_measuring(self, unless_under_way: bool = False) -> None:
        current, recording = self._measured, self._stoppable()
        if current is None or recording is None:
            return
        if unless_under_way and self._runs.holding and not recording.has_backward:
            return
        self._measured = None
        is_cudnn_tuning = self._cudnn_tunes(current.has_compiled)
        current.record = self._finish(recording, is_cudnn_tuning)

    def abandon_measuring(self) -> None:
        """A pass that an exception has cut short teaches nothing."""
        if (recording := self._stoppable()) is not None:
            self._measured, self._wants_to_measure = None, True
            recording.abandon()

    def _stoppable(self) -> Recording | None:
        """Return the recording that is under way, if this thread can end it now."""
        recording = None if self._measured is None else self._measured.recording
        if recording is None or recording.meter is None:
            return None
        if recording.meter.is_lost:
            self._measured = recording.meter = None
            return None
        return recording if recording.meter.can_stop else None

    def _awaits_update(self) -> bool:
        groups = (g for each in self._state_sizes for g in each.param_groups)
        return any(p.grad is not None for g in groups for p in g["params"])

    def _is_capturing(self) -> bool:
        """A capture is no step: nothing runs, and its memory is a pool of its own."""
        if not (self._is_cuda and allocator.is_capturing()):
            return False
        self.stop_measuring()
        return True

    def _frugal(self, frame: Frame) -> Orders:
        # Rounded, since "auto" may differ a little from one process to the next.
        return (Frugal(frame.expected_runs, 2 ** self.ledger.limit.bit_length() // 2),)

    def _admitted(self, frame: Frame, sizes: Values) -> Orders | None:
        """Return what an earlier run of this pass got, if one more may have it too."""
        pattern, orders = self._pass.pattern, self._pass.admitted.get((frame, sizes))
        if pattern and self._runs.goes_on_below(frame, pattern.most_runs[frame]):
            return orders
        return None

    def _planned(
        self, frame: Frame, sizes: Values
    ) -> tuple[Orders, Observation] | None:
        """Return the orders for a run, with the observed pass that vouches for them."""
        current, division = self._pass, self.ledger.division
        if division is None or current.is_news:
            return None
        witnesses = current.witnesses
        if not current.has_begun:
            witnesses = self.ledger.witnesses(frame, sizes)
        if witnesses:
            orders = DEFAULT
            like = [
                w for w, reach in witnesses.items() if w.reaches(frame, sizes, reach)
            ]
        elif division.covers(frame, sizes):
            orders, like = division.orders[frame], list(division.observations)
        else:
            return None
        pattern = self._runs.first_allowing(frame, like)
        return None if pattern is None else (orders, pattern)

    def _enter(self, variant: Variant, args: Sequence[Any]) -> None:
        frame, sizes = variant.frame, variant.sizes
        current, ledger = self._pass, self.ledger
        planned, is_instructive = self._planned(frame, sizes), False
        if planned is None or planned[1] is not current.pattern:
            current.pattern, current.admitted = planned and planned[1], {}
        if planned:
            current.admitted[frame, sizes] = variant.orders
            if not current.has_begun:
                current.witnesses = ledger.witnesses(frame, sizes)
                is_instructive = ledger.would_learn_from(frame, sizes)
        elif ledger.division or not self._has_seen(frame, sizes):
            if any(frame in each.sizes for each in current.witnesses):
                ledger.trusts_first_sizes = False
            current.is_news = True
        current.has_begun = True
        current.is_frugal &= variant.orders == self._frugal(frame)
        if current.is_news or is_instructive or self._wants_to_measure:
            self._measure(args)

    def _has_seen(self, frame: Frame, sizes: Values) -> bool:
        like = self.ledger.passes_reaching(frame, sizes)
        return self._runs.first_allowing(frame, like) is not None

    def _measure(self, args: Sequence[Any]) -> None:
        current, misses = self._pass, self._passes_without_backward
        if current.recording is not None or current.was_refused or not self._is_metered:
            return
        # An evaluation that forgot no_grad() is measured ever more rarely.
        if misses & (misses - 1) or self._should_wait():
            current.was_refused = True
        elif meter.can_start() and self._measured is None:
            census = Census(self._device, args)
            for optimizer in census.optimizers:
                self._state_sizes.setdefault(optimizer, None)
            current.recording = Recording(census, self._gauge, self._runs)
            self._measured, self._refusals = current, 0
        else:
            current.was_refused = self._wants_to_measure = True
            self._refusals += 1
            if self._refusals == _PASSES_BEFORE_A_WARNING:
                self.warnings.append(words.CANNOT_MEASURE)

    def _should_wait(self) -> bool:
        """Where each pass is new, as when losses are kept, measuring finds no plan."""
        count = self._news_in_a_row
        is_due = not count & (count - 1) or not count % _LONGEST_WAIT
        return count > _MOST_NEWS_IN_A_ROW and not is_due

    def _turn_over(self) -> None:
        if not self._runs.pass_is_over:
            return
        self.stop_measuring()
        self._learn()
        if not self._pass.is_news:
            self._news_in_a_row = 0
        elif (
            not (self._refusals or self._pass.has_compiled) and self._runs.had_backward
        ):
            self._news_in_a_row += 1
        if self._pass.has_compiled:
            self._gauge.distrust()  # a backward is compiled when it first runs
        self._must_relearn |= self._runs.surprised_plans
        self._runs.begin_pass()
        if not self._runs.holding:
            self._used.clear()
        accumulates = self._awaits_update()
        # The optimizer's state is still to come, and would undo any division.
        is_early = accumulates and set(self._state_sizes.values()) == {None}
        if not is_early:
            self.ledger.divide()
        if (accumulates and not self._knows_accumulation) or self._has_grown():
            self._must_relearn = True
        self._pass = _Pass(is_news=self._must_relearn, accumulates=accumulates)

    def _learn(self) -> None:
        current, ledger = self._pass, self.ledger
        has_backward = self._runs.had_backward
        self._passes_without_backward += 1
        if has_backward:
            self._passes_without_backward = 0
        recording, record = current.recording, current.record
        was_tuned = current.benchmarks != benchmarks_run()
        if (was_tuned or self._cudnn_tunes(current.has_compiled)) and self._is_metered:
            self._excuse_allocator()
        if recording is None or record is None or not recording.has_backward:
            self._wants_to_measure |= recording is not None and recording.was_tuned
            self._check_allocator()
            return
        if current.has_compiled:
            return
        is_news, excess = current.is_news, record.peak - ledger.limit
        if excess > 0 and record.graphs and not current.is_frugal and not is_news:
            is_news = ledger.correct(excess)
        if self._is_share:
            is_news |= ledger.set_aside(record.unusable, record.peak, is_news)
        ledger.learn(recording.observation(), is_news)
        self._knows_accumulation |= current.accumulates and is_news
        self._wants_to_measure = False
        self._must_relearn = current.state_grew
        if self.has_checkpoints and excess < 0:
            self.warnings.append(words.own_checkpoints(self._compiles_regions))

    def _has_grown(self) -> bool:
        """Say whether more is live than the division expects as a pass begins."""
        if (division := self.ledger.division) is None or self._must_relearn:
            return False
        if self._gauge.estimate() <= division.most_at_start + self._tolerance:
            return False
        if self._gauge.confirm() <= division.most_at_start + self.ledger.slack:
            self._tolerance *= 2  # what grew was not tensors
            return False
        self.ledger.widen_slack()
        return True

    def _check_allocator(self) -> None:
        """A GPU's own statistics show what happened while nothing was measured."""
        earlier, self._highest = self._highest, self._gauge.highest()
        measured = self.record.peak if self.record else 0
        if self._highest > max(earlier, measured, self.ledger.limit):
            self._wants_to_measure = True
            if measured <= self.ledger.limit:
                facts = self._highest, self.ledger.limit, self.record is not None
                self.warnings.append(words.unmeasured(*facts))

    def _cudnn_tunes(self, has_compiled: bool) -> bool:
        """It tries its algorithms on each new shape, and a compile stands for those."""
        return has_compiled and self._is_cuda and torch.backends.cudnn.benchmark

    def _excuse_allocator(self) -> None:
        """Its peak may be from autotuning, so the next pass is measured to tell."""
        earlier, self._highest = self._highest, self._gauge.highest()
        if self._highest > max(earlier, self.ledger.limit):
            self._tuned_peak = max(self._tuned_peak, self._highest)
            self._wants_to_measure = True

    def _finish(self, recording: Recording, is_cudnn_tuning: bool) -> StepRecord | None:
        """Return None if autotuning's allocations are mixed with the step's."""
        record = recording.stop(self.ledger.limit)
        recording.was_tuned |= is_cudnn_tuning
        if recording.was_tuned:
            self._tuned_peak = max(self._tuned_peak, record.peak)
            return None
        earlier = self.record.peak if self.record else 0
        self._unusable = max(self._unusable, record.unusable)
        if record.peak > earlier:
            self.record = record
        if record.peak > record.limit >= earlier:
            facts = words.Circumstances(
                recording.gradients_at_peak,
                recording.held_twice,
                recording.logits,
                self.has_checkpoints,
                self._pass.is_frugal and self.ledger.division is None,
                self._compiles_regions,
            )
            self.warnings.append(words.over_the_limit(record, facts))
        is_tuning_alone = self._tuned_peak > record.limit >= max(record.peak, earlier)
        if is_tuning_alone and not self._has_blamed_tuning:
            self._has_blamed_tuning = True
            self.warnings.append(words.while_tuning(self._tuned_peak, record.limit))
        return record
