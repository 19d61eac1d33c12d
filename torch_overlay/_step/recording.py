"""Measuring one pass, with a mark wherever a compiled half begins or ends."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn, Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._core.planner.surroundings import Phase
from .._report.step import GraphUse, Logits, StepRecord
from .accumulator import Offers
from .callbacks import untraced
from .census import bytes_of, Census, parts_of
from .frames import Frame, Run
from .gauges import Gauge
from .meter import Meter, Reading
from .observation import Observation, Stretch
from .runs import retains_graph, Runs
from .tuning import benchmarks_run


# Dropped outputs below this share of all outputs, such as a loss, change no plan.
_NEGLIGIBLE_OUTPUTS = 0.05
# A head's weight is at least this many times longer than wide. An MLP's is less so.
_HEAD_PROPORTION = 8


class _Mark(NamedTuple):
    phase: Phase
    run: Run | None
    holding: list[Run]  # the others
    gradients: int
    tangents: int = 0
    drops_outputs: bool = False
    retains_graph: bool = False
    offers: Offers = Offers()

    def truly_holding(self) -> list[Run]:
        """Of the user's checkpoints, only the one being rebuilt holds anything."""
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
        self._trained_bytes = bytes_of(census.parameters, census.device)
        self._resting = 0
        self.logits = Logits()
        self._benchmarks, self.was_tuned = benchmarks_run(), False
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
        return max(min(mark.offers.refused, mark.gradients) for mark in self._marks)

    @property
    def gradients_at_peak(self) -> int:
        return self._highest()[0].gradients

    def call(self, run: Run, function: Callable[..., Any], args: Sequence[Any]) -> Any:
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
            node.register_prehook(untraced(self._before_backward, run))
            node.register_hook(untraced(self._after_backward, run, leaves))
        return outputs

    def stop(self, limit: int) -> StepRecord:
        assert self.meter is not None
        self._mark("between")
        meter, self.meter = self.meter, None
        self._readings = meter.stop()
        self.was_tuned = benchmarks_run() != self._benchmarks
        first, last = (
            self._readings[i].start
            - self._marks[i].gradients
            - sum(run.held for run in self._marks[i].holding)
            for i in (0, -1)
        )
        self._resting = max(min(first, last - self._live_outputs()), 0)
        return replace(self._split_peak(limit), unusable=meter.unusable)

    def abandon(self) -> None:
        meter, self.meter = self.meter, None
        if meter is not None:
            meter.stop()

    def observation(self) -> Observation:
        """Call it as the next pass begins, to see which outputs the script has kept."""
        stretches = []
        for mark, reading in zip(self._marks, self._readings):
            own = mark.run.held if mark.run else 0
            known = self._resting + mark.gradients + sum(r.held for r in mark.holding)
            before = own + mark.tangents if mark.phase == "backward" else 0
            stretches.append(
                Stretch(
                    mark.phase,
                    mark.run.site if mark.run else None,
                    Counter(run.site for run in mark.truly_holding()),
                    mark.gradients,
                    reading.start - known - before,
                    reading.peak - known - own,
                    mark.drops_outputs,
                    mark.retains_graph,
                    mark.offers,
                )
            )
        # They lie under the next forward, and this one may have had smaller ones.
        if (more := self._live_outputs() - stretches[0].start) > 0:
            phases = [stretch.phase for stretch in stretches]
            for index, each in enumerate(stretches[: phases.index("backward") - 1]):
                stretches[index] = each._replace(
                    start=each.start + more, peak=each.peak + more
                )
        counts: Counter[Frame] = Counter()
        for mark in self._marks:
            runs = (*mark.holding, *filter(None, [mark.run]))
            counts |= Counter(run.site.frame for run in runs if run.site.is_first)
        return Observation(self._own_runs, counts, stretches, self._resting)

    def _mark(self, phase: Phase, run: Run | None = None, *facts: Any) -> None:
        if self.meter is not None and self.meter.mark():
            holding = [each for each in self._runs.holding if each is not run]
            made = min(sum(self._differentiated.values()), self._trained_bytes)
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
            self._marks[-1] = self._marks[-1]._replace(offers=run.accumulator.offers)
        self._differentiated.update(leaves)
        self._mark("between")

    def _live_outputs(self) -> int:
        outputs = {s: n for each in self._outputs.values() for s, n in each.items()}
        return sum(size for storage, size in outputs.items() if not storage.expired())

    def _highest(self) -> tuple[_Mark, Reading]:
        return max(zip(self._marks, self._readings), key=lambda pair: pair[1].peak)

    def _split_peak(self, limit: int) -> StepRecord:
        mark, reading = self._highest()
        runs, used = Counter[str](), Counter[str]()
        for run in mark.holding:
            runs[run.name] += run.site.is_first
            used[run.name] += run.held
        if mark.run:
            name = mark.run.name
            runs[name] += mark.run.site.is_first
            used[name] += reading.peak - reading.start
            used[name] += mark.run.held if mark.phase == "backward" else 0
        graphs = tuple(GraphUse(n, max(runs[n], 1), size) for n, size in used.items())
        rest = reading.peak - self._resting - used.total()
        device = str(self._census.device)
        return StepRecord(device, limit, reading.peak, self._resting, graphs, rest)


def _logits_among(outputs: Sequence[Any], args: Sequence[Any]) -> Logits:
    """Logits are as wide as the long side of a head's weight."""
    shapes = (t.shape for t in args if _is_weight(t) and t.dim() == 2)
    classes = {max(s) for s in shapes if max(s) >= _HEAD_PROPORTION * min(s)}
    trained = [t for t in outputs if isinstance(t, Tensor) and t.requires_grad]
    logits = (t for t in trained if t.dim() > 1 and t.shape[-1] in classes)
    return Logits(bytes_of(logits), any(not each.dim() for each in trained))


def _is_weight(given: Any) -> bool:
    is_trained = isinstance(given, Tensor) and given.requires_grad and given.is_leaf
    return is_trained or isinstance(given, nn.Parameter)


def _storages(tensor: Any, device: Any) -> dict[StorageWeakRef, int]:
    storages = (part.untyped_storage() for part in parts_of(tensor, device))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}
