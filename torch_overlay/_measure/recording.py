"""Measuring one pass, with a mark wherever a compiled half begins or ends."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn, Tensor
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef

from .._gradients.accumulator import Accumulated
from .._graphs.planner.other_memory import Phase
from .._graphs.rewrites.seeds import HEAD_WIDENING
from .._report.step import GraphUse, Logits, StepRecord
from .._runtime.callbacks import untraced
from .._runtime.engine import retains_graph
from .._step.budget.observation import Interval, Observation
from .._step.graphs import Run
from .._step.runs import Runs
from .census import bytes_of, Census, parts_of
from .gauges import Gauge
from .meter import Meter, Reading


# Dropped outputs below this share of all outputs, such as a loss, change no plan.
_NEGLIGIBLE_OUTPUTS = 0.05


def benchmarks_run() -> int:
    """Return a count that changes when Inductor times a kernel, which takes memory."""
    counts = counters.get("inductor", {}).items()
    return sum(count for name, count in counts if name.startswith("benchmarking."))


class _Mark(NamedTuple):
    phase: Phase
    run: Run | None
    holding: list[Run]  # the others
    gradients: int
    tangents: int = 0
    drops_outputs: bool = False
    retains_graph: bool = False
    accumulated: Accumulated = Accumulated()

    def truly_holding(self) -> list[Run]:
        """Return the runs that hold tensors. Checkpointed ones do only in a rerun."""
        latest = self.run or next(reversed(self.holding), None)
        rebuilt = latest.checkpoint if latest else None
        return [run for run in self.holding if run.checkpoint in (None, rebuilt)]


class Recording:
    def __init__(self, census: Census, gauge: Gauge, runs: Runs) -> None:
        self._census, self._runs = census, runs
        self._own_runs = runs.holding
        self._outputs: dict[Run, dict[StorageWeakRef, int]] = {}
        self._marks: list[_Mark] = []
        self._readings: list[Reading] = []
        # Autograd holds a gradient for a while before it is a parameter's ``grad``.
        self._differentiated: dict[int, int] = {}
        self.trained_bytes = bytes_of(census.parameters, census.device)
        self._resting = 0
        self.logits = Logits()
        self.benchmarks = benchmarks_run()  # as it began
        self.record: StepRecord | None = None
        self._nodes: list[weakref.ref[Any]] = []
        self.meter: Meter | None = Meter(census, gauge)
        self._mark("between")

    def __len__(self) -> int:
        return len(self._marks)

    @property
    def has_backward(self) -> bool:
        return any(mark.phase == "backward" for mark in self._marks)

    @property
    def held_twice(self) -> int:
        """The most bytes of new gradients that a backward kept beside old ones."""
        return max(
            min(mark.accumulated.refused, mark.gradients) for mark in self._marks
        )

    @property
    def gradients_at_peak(self) -> int:
        return self._highest()[0].gradients

    @property
    def old_gradients(self) -> int:
        return self._marks[0].gradients

    def call(
        self,
        run: Run,
        function: Any,
        args: Sequence[Any],
        on_death: Callable[..., None],
    ) -> Any:
        """``on_death`` hears of each run whose autograd node is freed."""
        device = self._census.device
        leaves = {
            id(each): bytes_of([each], device)
            for each in args
            if isinstance(each, Tensor) and each.requires_grad and each.is_leaf
        }
        given = {s for each in args for s in _storages(each, device)}
        self._own_runs.append(run)
        self._mark("forward", run)
        try:
            outputs, node = self._runs.call(run, function, args)
        finally:
            self._mark("between")
        returned = (_storages(each, device).items() for each in outputs)
        self._outputs[run] = {s: n for o in returned for s, n in o if s not in given}
        self.logits = max(self.logits, _logits_among(outputs, args))
        if node is not None:
            self._nodes.append(weakref.ref(node, untraced(on_death, run)))
            node.register_prehook(untraced(self._before_backward, run))
            node.register_hook(untraced(self._after_backward, run, leaves))
        return outputs

    def stop(self, limit: int) -> StepRecord:
        assert self.meter is not None
        self._mark("between")
        meter, self.meter = self.meter, None
        self._readings = meter.stop()
        self._nodes.clear()
        first, last = (
            self._readings[i].start
            - self._marks[i].gradients
            - sum(run.held for run in self._marks[i].holding)
            for i in (0, -1)
        )
        self._resting = max(min(first, last - self._live_outputs()), 0)
        return replace(self._split_peak(limit), unusable=meter.unusable)

    def abandon(self) -> None:
        meter, self.meter, self._nodes = self.meter, None, []
        if meter is not None:
            meter.stop()

    def observe(self) -> Observation:
        """Return the observation, and record in each plan its prediction's error."""
        intervals: list[Interval] = []
        total = max(mark.gradients for mark in self._marks)
        errors: dict[tuple[Any, ...], int] = {}
        afterwards = [*self._marks[1:], self._marks[-1]]
        for mark, reading, after in zip(self._marks, self._readings, afterwards):
            # Gradients that are freed here may be gone by the peak.
            mark = mark._replace(gradients=min(mark.gradients, after.gradients))
            run, own = mark.run, mark.run.held if mark.run else 0
            # Intervals that no plan affects, such as the optimizer's step, are left
            # out.
            if not (run or (intervals and mark.holding)):
                continue
            known = self._resting + mark.gradients + sum(r.held for r in mark.holding)
            before = own + mark.tangents if mark.phase == "backward" else 0
            added, fresh, refused = mark.accumulated
            interval = Interval(
                mark.phase,
                run.slot if run else None,
                frozenset(each.slot for each in mark.truly_holding()),
                mark.gradients,
                reading.start - known - before,
                reading.peak - known - own,
                mark.drops_outputs,
                mark.retains_graph,
                refused,
                added + fresh,
            )
            intervals.append(interval)
            if run:
                error = (
                    interval.peak
                    - interval.start
                    + own
                    - interval.need(run.plan, run.sizes)
                )
                # A first gradient takes room, but only from the moment that it is made.
                error = max(error - fresh, min(error, 0))
                key = run.plan, mark.phase, run.sizes
                errors[key] = max(errors.get(key, error), error)
        for (plan, phase, sizes), error in errors.items():
            plan.errors[phase, sizes] = error
        by_volume = sorted(self._own_runs, key=lambda r: r.slot[0].volume(r.sizes))
        slots = dict.fromkeys((run.slot for run in self._own_runs), ())
        slots |= {run.slot: run.sizes for run in by_volume}  # type: ignore[misc]
        return Observation(slots, intervals, self._resting, total)  # type: ignore[arg-type]

    def _mark(self, phase: Phase, run: Run | None = None, *facts: Any) -> None:
        if self.meter is not None and self.meter.mark():
            holding = [each for each in self._runs.holding if each is not run]
            made = min(sum(self._differentiated.values()), self.trained_bytes)
            gradients = self._census.gradient_bytes()
            if holding or run:
                gradients = max(gradients, made)
            self._marks.append(_Mark(phase, run, holding, gradients, *facts))

    def _before_backward(self, run: Run, tangents: Sequence[Any]) -> None:
        outputs = self._outputs[run]
        dropped = sum(size for storage, size in outputs.items() if storage.expired())
        drops_outputs = dropped > _NEGLIGIBLE_OUTPUTS * sum(outputs.values())
        given = bytes_of(tangents, self._census.device)
        self._mark("backward", run, given, drops_outputs, retains_graph())

    def _after_backward(self, run: Run, leaves: dict[int, int], *_: Any) -> None:
        if self.meter is not None and run.accumulator and self._marks[-1].run is run:
            self._marks[-1] = self._marks[-1]._replace(
                accumulated=run.accumulator.accumulated
            )
        self._differentiated.update(leaves)
        self._mark("between")

    def _live_outputs(self) -> int:
        outputs = {s: n for each in self._outputs.values() for s, n in each.items()}
        return sum(size for storage, size in outputs.items() if not storage.expired())

    def _highest(self) -> tuple[_Mark, Reading]:
        return max(zip(self._marks, self._readings), key=lambda pair: pair[1].peak)

    def _split_peak(self, limit: int) -> StepRecord:
        mark, reading = self._highest()
        runs, used = Counter[Any](), Counter[str]()
        for run in (*mark.holding, *filter(None, [mark.run])):
            runs[run.plan] += 1
            used[run.plan.name] += run.held
        if mark.run:
            used[mark.run.plan.name] += reading.peak - reading.start
            used[mark.run.plan.name] -= mark.run.held if mark.phase == "forward" else 0
        # DDP's pieces share a name.
        counts = {plan.name: count for plan, count in runs.items()}
        graphs = tuple(GraphUse(n, counts[n], size) for n, size in used.items() if size)
        rest = reading.peak - self._resting - used.total()
        device = str(self._census.device)
        return StepRecord(device, limit, reading.peak, self._resting, graphs, rest)


def _logits_among(outputs: Sequence[Any], args: Sequence[Any]) -> Logits:
    """Logits are as wide as the long side of a head's weight."""
    shapes = (t.shape for t in args if _is_weight(t) and t.dim() == 2)
    classes = {max(s) for s in shapes if max(s) >= HEAD_WIDENING * min(s)}
    trained = [t for t in outputs if isinstance(t, Tensor) and t.requires_grad]
    logits = (t for t in trained if t.dim() > 1 and t.shape[-1] in classes)
    return Logits(bytes_of(logits), any(not each.dim() for each in trained))


def _is_weight(given: Any) -> bool:
    is_trained = isinstance(given, Tensor) and given.requires_grad and given.is_leaf
    return is_trained or isinstance(given, nn.Parameter)


def _storages(tensor: Any, device: Any) -> dict[StorageWeakRef, int]:
    storages = (part.untyped_storage() for part in parts_of(tensor, device))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}
