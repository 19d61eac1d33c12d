"""One measured pass, taken apart into what other plans or sizes would change."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .._core.footprint import Values
from .._core.planner.surroundings import Phase
from .accumulator import Offers
from .frames import Frame, Run, Site


# If more than half of the like modules ran, the others may run next time.
_MOST_CROWDING = 2


class Stretch(NamedTuple):
    """One half of a run, or all that happens between two halves."""

    phase: Phase
    site: Site | None
    holding: Counter[Site]  # the other runs
    gradients: int
    # The rest, at the start and at most: not resting, gradients or saved by a run.
    start: int
    peak: int
    drops_outputs: bool
    retains_graph: bool
    offers: Offers = Offers()


@dataclass(eq=False)
class Observation:
    runs: list[Run]
    counts: Counter[Frame]  # the most runs that awaited a backward at once
    stretches: list[Stretch]
    resting: int

    @property
    def old_gradients(self) -> int:
        return self.stretches[0].gradients

    @cached_property
    def sizes(self) -> dict[Frame, list[Values]]:
        found: dict[Frame, dict[Values, None]] = {}
        for run in self.runs:
            found.setdefault(run.site.frame, {})[run.sizes] = None
        return {frame: list(each) for frame, each in found.items()}

    @cached_property
    def largest(self) -> dict[Frame, Values]:
        return {f: max(each, key=f.volume) for f, each in self.sizes.items()}

    @cached_property
    def crowding(self) -> float:
        """How many times more runs a pass may have, as when layers are dropped."""
        ratios = []
        for frame in self.sizes:
            alike = (f for f in self.counts if f.code is frame.code)
            ran = sum(self.counts[f] for f in alike if f.owner is frame.owner)
            ratios.append(frame.expected_runs / max(ran, 1))
        return max((r for r in ratios if 1 < r <= _MOST_CROWDING), default=1)

    def crowded(self, runs: int) -> int:
        return math.ceil(runs * self.crowding - 1e-9)

    @cached_property
    def most_runs(self) -> Counter[Frame]:
        return Counter({f: self.crowded(n) for f, n in self.counts.items()})

    def allows(self, counts: Counter[Frame]) -> bool:
        return all(count <= self.most_runs[frame] for frame, count in counts.items())

    def reaches(self, frame: Frame, sizes: Values, growth: float = 1) -> bool:
        return any(frame.growth(s, sizes) <= growth for s in self.sizes.get(frame, ()))

    def covers(self, other: "Observation") -> bool:
        """Say whether this pass has all of the other's runs, at no smaller sizes."""
        return (
            self.allows(other.most_runs)
            and self._retains_graph >= other._retains_graph
            and all(self.reaches(r.site.frame, r.sizes) for r in other.runs)
        )

    @cached_property
    def has_one_batch(self) -> bool:
        """Whether the first run's sizes say how large the whole pass will be."""
        first = {value for _, value in self.runs[0].sizes}
        is_alone = not self.stretches[0].holding
        return is_alone and all(v in first for r in self.runs for _, v in r.sizes)

    @cached_property
    def _retains_graph(self) -> bool:
        return any(stretch.retains_graph for stretch in self.stretches)
