"""The marks in a measured pass, and what the readings between them teach."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._report.step import GraphUse, StepRecord
from .._schedule.demands import Moment
from .._schedule.needs import Needs, Part, Sizes
from .meter import Reading


FREEING = Part("between", "freeing")


class Use(NamedTuple):
    kind: Hashable
    runs: int
    bytes: int


@dataclass
class Mark:
    """Where a part begins."""

    part: Part
    sizes: Sizes
    slot: int = -1  # of the running call
    latest: int = -1  # the slot of the latest other call that holds
    held: int = 0  # by the other calls, on the device, less their inputs that are not
    missing: int = 0  # that they saved, and do not hold
    own: int = 0  # held by the call whose backward it is
    own_missing: int = 0  # that this one makes again
    predicted: int = 0  # for a compiled half
    uses: tuple[Use, ...] = ()
    freed: int = 0  # by the guard within the part, if this marks a later piece of it

    @property
    def is_the_last_backward(self) -> bool:
        """An eager one runs on into the embedding's, when nothing is left to free."""
        return self.part.phase == "backward" and not (self.uses or self.part.plan)


Parts = Sequence[tuple[Mark, Reading]]


def as_if_nothing_were_freed(parts: Parts) -> Parts:
    """Join each part's pieces. The guard's own work between parts is left out."""
    found: list[tuple[Mark, Reading]] = []
    for mark, reading in parts:
        if mark.freed:
            first, (start, peak) = found.pop()
            found.append((first, Reading(start, max(peak, reading.peak + mark.freed))))
        else:
            found.append((mark, reading))
    return [each for each in found if each[0].part != FREEING]


def learn_needs(needs: Needs, parts: Parts) -> None:
    for mark, reading in parts:
        rise = reading.peak - reading.start - mark.own_missing
        if mark.part.plan is not None:
            needs.learn(mark.part, mark.sizes, rise - mark.predicted)
        elif not (
            mark.is_the_last_backward and needs.of(mark.part, mark.sizes).is_bound
        ):
            needs.learn(mark.part, mark.sizes, max(rise, 0))
            if mark.own_missing > mark.own:
                needs.replayed.add(mark.part.kind)


def moments_in(parts: Parts, start: int) -> Iterator[Moment]:
    """``start`` is what was live as the pass began, apart from what calls held."""
    for mark, reading in parts:
        phase, others = mark.part.phase, start + mark.held
        if mark.slot > mark.latest:
            yield Moment(phase, mark.slot, reading.start - others - mark.own)
        # A backward may come out of turn, or be that of the code between two blocks.
        if mark.slot <= mark.latest or mark.is_the_last_backward:
            own = mark.own if 0 <= mark.slot <= mark.latest else 0
            yield Moment("between", mark.latest, reading.peak - others - own)


def highest_if_kept(parts: Parts) -> int:
    return max(reading.peak + mark.missing for mark, reading in parts)


def record_of(
    device: str, limit: int, mark: Mark, reading: Reading, resting: int
) -> StepRecord:
    runs, used = Counter[Hashable](), Counter[Hashable]()
    for kind, count, size in mark.uses:
        runs[kind], used[kind] = count, size
    if (phase := mark.part.phase) != "between":
        runs[mark.part.kind] += 1
        used[mark.part.kind] += mark.own + reading.peak - reading.start
    totals: dict[tuple[str, bool], tuple[int, int]] = {}
    for kind, size in used.items():
        key = getattr(kind, "label", ""), getattr(kind, "is_a_graph", False)
        count, total = totals.get(key, (0, 0))
        totals[key] = count + runs[kind], total + size
    uses = tuple(GraphUse(n, *totals[n, is_graph], is_graph) for n, is_graph in totals)
    resting = min(resting, max(reading.peak - used.total(), 0))
    rest = max(reading.peak - resting - used.total(), 0)
    label = getattr(mark.part.kind, "label", "")
    moment = _BETWEEN.get(mark.part.kind, "code outside the blocks")
    moment = moment if phase == "between" else f"a {phase} of {label}"
    uses = tuple(each for each in uses if each.bytes)
    return StepRecord(device, limit, reading.peak, resting, uses, rest, moment=moment)


_BETWEEN: dict[Hashable, str] = {
    "update": "the optimizer's update",
    "backward": "the loss's backward",
    "tiles": "the head",
    "whole logits": "the head",
}
