"""Starting and ending the measuring of one device's passes, and warning of them."""

import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._report import step as words
from .._report.step import StepRecord
from .._step.budget.observation import Observation
from .._step.graphs import Run
from .._step.runs import Runs
from . import allocator, meter
from .allowance import Allowance
from .census import Census
from .credit import Credit, MOST_MARKS
from .gauges import gauge_for
from .recording import benchmarks_run, Recording


log = logging.getLogger("torch_overlay")


class Ending(NamedTuple):
    """What is known of a pass once the next begins."""

    observation: Observation | None = None
    peak: int = 0
    old_gradients: int = 0
    ran_out: bool = False
    was_cut_short: bool = False
    state_grew: bool = False


@dataclass
class _Pass:
    """All that is forgotten as a pass ends."""

    recording: Recording | None = None
    benchmarks: int = field(default_factory=benchmarks_run)  # as it began
    updates: int = 0
    has_asked: bool = False  # to be measured
    has_compiled: bool = False
    state_grew: bool = False  # an optimizer's
    ran_out: bool = False


class Monitor:
    def __init__(
        self,
        device: torch.device,
        limit: int,
        is_share: bool = False,
        compiles_regions: bool = False,
    ) -> None:
        self.limit, self.runs = limit, Runs()
        self.warnings: list[str] = []  # for the caller to take
        self.has_checkpoints = False
        self.is_due = False  # the next pass that can be measured should be
        self.allowance = Allowance(device, limit, is_share)
        self._device, self.gauge = device, gauge_for(device)
        self._is_metered = not meter.why_unmeasured(device)
        self._last_said = 0  # the peak in the latest warning
        self._is_cuda = device.type == "cuda"
        self._compiles_regions = compiles_regions
        self._record: StepRecord | None = None  # the highest
        self._counts = self.gauge.counts()
        # Autotuning is blamed for this peak once a step without it is seen to fit.
        self._tuned_peak = self._checked_peak = 0
        self._has_blamed_tuning = self._must_check_evaluation = False
        self._state_sizes: Any = weakref.WeakKeyDictionary()  # None until it steps
        self._updating_thread = threading.main_thread()
        self._credit = Credit(self.warnings)
        self._passes_without_backward = self._trained_bytes = 0
        self._is_on_first_plans = True
        # Only its own thread can end a recording, so it may outlast its pass.
        self._running: Recording | None = None
        self._pass = _Pass()

    @property
    def is_recording(self) -> bool:
        return self._running is not None and self._running is self._pass.recording

    @property
    def knows_the_state(self) -> bool:
        """False until the first optimizer step, which allocates its state."""
        return set(self._state_sizes.values()) != {None} or not self._awaits_update()

    @property
    def copies_to_come(self) -> int:
        """Allow for the gradients, and for Adam's state until an optimizer steps."""
        return 1 if any(self._state_sizes.values()) else 3

    def bytes_to_come(self) -> int:
        if not self._is_metered or self._credit.refusals:
            return self.limit
        return self._trained_bytes * self.copies_to_come

    def may_hold_gradients(self) -> bool:
        return not self._state_sizes or self._awaits_update()

    def live_bytes(self) -> int:
        """Return the live bytes. On the CPU, this is slow once after a compile."""
        return self.gauge.count()

    def surplus(self, expected: int) -> int:
        """Return how many more bytes are live than that."""
        if self.gauge.estimate() > expected and self.gauge.is_rough and self._credit:
            self._credit.add(-1)
            self.gauge.distrust()
        return max(self.gauge.count() - expected, 0)

    def report(self) -> StepRecord | None:
        """Return the highest step, with all that is known of the allocator's waste."""
        return self.allowance.report(self._record, self.gauge.highest())

    def note_paged(self, size: int) -> None:
        self.allowance.note_paged(size, self._record)

    def is_capturing(self) -> bool:
        """A capture is no step: nothing runs, and its memory is a pool of its own."""
        if not (self._is_cuda and allocator.is_capturing()):
            return False
        self.stop()
        return True

    def compiled(self) -> None:
        """Note a compile. This pass is then checked, but not learned from."""
        if not self._pass.has_compiled:
            self._credit.note_compile()
        self._pass.has_compiled = self.is_due = True
        self.gauge.distrust()

    def start(self, args: Sequence[Any]) -> None:
        """Measure the rest of this pass, unless that is barred or done too often."""
        if self._pass.has_asked or not self._is_metered:
            return
        self._pass.has_asked, misses = True, self._passes_without_backward
        # An evaluation that forgot no_grad() is measured ever more rarely.
        if misses & (misses - 1) or not self._credit:
            log.debug("a pass is not measured, since many were")
        elif meter.can_start() and self._running is None:
            census = Census(self._device, args)
            for optimizer in census.optimizers:
                self._state_sizes.setdefault(optimizer, None)
            self._running = self._pass.recording = Recording(
                census, self.gauge, self.runs
            )
            self._trained_bytes = self._pass.recording.trained_bytes
            self._credit.note_measured()
        else:
            self.is_due, self._pass.has_asked = True, not meter.is_in_backward()
            if self._pass.has_asked:
                self._credit.note_refusal()

    def call(self, run: Run, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if (
            recording := self._running
        ) is None or recording is not self._pass.recording:
            return self.runs.call(run, function, args)[0]
        if len(recording) > MOST_MARKS:
            self.stop()
        self._is_on_first_plans &= run.plan is run.slot[0].plans[0]
        return recording.call(run, function, args, self._note_death)

    def call_without_backward(
        self, function: Callable[..., Any], args: Sequence[Any], is_new: bool
    ) -> Any:
        is_due = (is_new or self._must_check_evaluation) and self._is_metered
        if not is_due or self.runs or not meter.can_start() or self.is_capturing():
            return function(*args)
        recording = Recording(Census(self._device, args), self.gauge, self.runs)
        try:
            return function(*args)
        finally:
            self._finish(recording, is_new)
            self._must_check_evaluation = recording.record is None

    def checkpoint_began(self, checkpoint: Any) -> None:
        """Note one of the user's checkpoints. A reentrant one is given as None."""
        self.has_checkpoints = True
        if checkpoint is not None:
            self.runs.begin_checkpoint(checkpoint)

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._pass.state_grew |= len(optimizer.state) > (
            self._state_sizes.get(optimizer) or 0
        )
        self._state_sizes[optimizer] = len(optimizer.state)
        self._pass.updates += 1
        if self._running is not None or self._pass.has_compiled:
            self._updating_thread = threading.current_thread()
            # Some never step, such as a trainer's wrapper around the real one.
            if self._pass.updates >= sum(
                n is not None for n in self._state_sizes.values()
            ):
                self.stop()
        if self._running is None:
            self._check_allocator()

    def backward_ended(self) -> None:
        """Stop measuring, unless more backwards or an optimizer step are due."""
        if self._running is None:
            self._check_allocator()
        if self._running is None or self.runs or not self.runs.had_backward:
            return
        is_elsewhere = threading.current_thread() is not self._updating_thread
        if is_elsewhere or not self._awaits_update():
            self.stop()

    def stop(self, unless_under_way: bool = False) -> None:
        if (recording := self._stoppable()) is None:
            return
        if not (unless_under_way and self.runs and not recording.has_backward):
            self._running = None
            self._finish(recording, self._pass.has_compiled)

    def failed(self, error: BaseException | None = None) -> None:
        """Discard the measurement of a pass that an exception cut short."""
        self._pass.ran_out |= allocator.is_out_of_memory(error)
        if (recording := self._stoppable()) is not None:
            self._running, self.is_due = None, True
            recording.abandon()

    def end_pass(self) -> Ending:
        self.stop()
        earlier, counts = self._counts, self.gauge.counts()
        recording, has_backward = self._pass.recording, self.runs.had_backward
        record = recording.record if recording and recording.has_backward else None
        self._check_allocator()
        if self._pass.has_compiled:
            self.gauge.distrust()
        # cuDNN survives a failed allocation, so one counts only if the pass did not.
        ran_out = self._pass.ran_out or (
            counts.failures > earlier.failures and not self._pass.updates
        )
        ending = Ending(
            ran_out=ran_out,
            was_cut_short=not has_backward and not self._passes_without_backward,
            state_grew=self._pass.state_grew,
        )
        self._credit.add(ran_out)
        self._credit.note_pass()
        self._counts = counts
        self._passes_without_backward = (
            0 if has_backward else self._passes_without_backward + 1
        )
        if recording is not None and record is not None:
            ending = ending._replace(old_gradients=recording.old_gradients)
            if not (self._pass.has_compiled or ran_out):
                self.allowance.note_waste(record, self._is_on_first_plans)
                self.is_due = False
                ending = ending._replace(
                    observation=recording.observe(), peak=record.peak
                )
                if self.has_checkpoints and record.peak < self.limit:
                    self.warnings.append(words.own_checkpoints(self._compiles_regions))
        self._pass = _Pass()
        return ending

    def _note_death(self, run: Run, node: object) -> None:
        """Note that a run's node was freed, as after Ctrl-C between two runs."""
        if not self.runs.had_backward and set(self.runs.holding) <= {run}:
            self.failed()

    def _stoppable(self) -> Recording | None:
        """Return the recording that is under way, if this thread can end it now."""
        if (recording := self._running) is None or recording.meter is None:
            return None
        if recording.meter.is_lost:
            self._running = recording.meter = None
            return None
        return recording if recording.meter.can_stop else None

    def _awaits_update(self) -> bool:
        groups = (g for each in self._state_sizes for g in each.param_groups)
        return any(p.grad is not None for g in groups for p in g["params"])

    def _was_tuned(self, benchmarks: int, has_compiled: bool) -> bool:
        """Say whether Inductor, or cuDNN on a new shape, timed kernels in this pass."""
        is_cudnn_tuning = (
            has_compiled and self._is_cuda and torch.backends.cudnn.benchmark
        )
        return is_cudnn_tuning or benchmarks != benchmarks_run()

    def _check_allocator(self) -> None:
        """A GPU's own statistics show what happened while nothing was measured."""
        earlier, peak = self._checked_peak, self.gauge.highest()
        self._checked_peak = peak
        if peak <= max(earlier, self.limit):
            return
        measured = self._record.peak if self._record else 0
        if self._is_metered and self._was_tuned(
            self._pass.benchmarks, self._pass.has_compiled
        ):
            self._tuned_peak = max(self._tuned_peak, peak)
        elif words.is_news(peak, self.limit, self._last_said):
            self._last_said = peak
            self.warnings.append(
                words.unmeasured(peak, self.limit, 0 < measured <= self.limit)
            )
        self.is_due |= peak > measured

    def _finish(self, recording: Recording, has_compiled: bool) -> None:
        """Record the pass, unless autotuning's allocations are mixed with its own."""
        record = recording.stop(self.limit)
        if self._was_tuned(recording.benchmarks, has_compiled):
            self._tuned_peak, self.is_due = max(self._tuned_peak, record.peak), True
            return
        earlier = self._record.peak if self._record else 0
        self.allowance.unusable = max(self.allowance.unusable, record.unusable)
        recording.record = record
        if record.peak > earlier:
            self._record = record
        if words.is_news(record.peak, record.limit, self._last_said):
            self._last_said = record.peak
            facts = words.Circumstances(
                recording.gradients_at_peak,
                recording.held_twice,
                recording.logits,
                self.has_checkpoints,
                self._is_on_first_plans,
                self._compiles_regions,
            )
            self.warnings.append(words.over_the_limit(record, facts))
        is_tuning_alone = self._tuned_peak > record.limit >= max(record.peak, earlier)
        if is_tuning_alone and not self._has_blamed_tuning:
            self._has_blamed_tuning = True
            self.warnings.append(words.while_tuning(self._tuned_peak, record.limit))
