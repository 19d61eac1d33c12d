"""Bounding a new pass's memory from the passes that were measured."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from ..._graphs.prediction.footprint import Values
from ..graphs import Slot
from .observation import Interval, Observation, scaled, with_every_layer


# A measurement is trusted for batches up to this many times larger.
NEARLY = 1.25
# A size that the first run does not determine is taken to be this many times the
# largest seen.
_HEADROOM = 1.25
_MOST_PATTERNS = 16


class Estimate(NamedTuple):
    """Bounds for every pattern of runs that the pass may turn out to have."""

    sizes: dict[Slot, Values]
    patterns: list[frozenset[Slot]]
    # their bytes include weights, optimizer state and gradients
    intervals: list[Interval]
    start: int  # the bytes in use as the first run begins, without gradients
    growths: list[float]  # from each measured pass


class Forecast:
    def __init__(self) -> None:
        self.resting = 0
        self.old_gradients = 0  # the most that a pass has begun with
        # Passes with the same runs in the same order, the latest last.
        self._patterns: dict[Hashable, list[Observation]] = {}

    def learn(self, observation: Observation, refutes: bool, slack: int) -> None:
        """Add a measured pass. ``refutes`` drops earlier ones, which predicted less."""
        observation = with_every_layer(observation)
        # Small changes are left to the slack, so that plans repeat between processes.
        if abs(observation.resting - self.resting) > slack // 2 or not self._patterns:
            self.resting = observation.resting
        key = tuple((*each[:3], each.retains_graph) for each in observation.intervals)
        earlier = self._patterns.pop(key, [])
        self._patterns[key] = [observation] if refutes else [*earlier, observation]
        if len(self._patterns) > _MOST_PATTERNS:
            del self._patterns[next(iter(self._patterns))]

    def forget(self) -> None:
        self._patterns.clear()

    def estimate(self, known: dict[Slot, Values]) -> Estimate | None:
        """Return None if no measured pass had all of these runs."""
        like = [p for p in self._patterns.values() if known.keys() <= p[0].sizes.keys()]
        if not like:
            return None
        sizes: dict[Slot, Values] = {}
        for passes in like:
            for slot, guess in _guess_sizes(passes, known).items():
                sizes[slot] = max(sizes.get(slot, guess), guess, key=slot[0].volume)
        growths = {each: each.growth(sizes) for passes in like for each in passes}
        caution = max(min(growths.values()) / NEARLY, 1)
        intervals: list[Interval] = []
        starts = []
        for passes in like:
            bounds = zip(
                *(
                    [scaled(s, caution * growths[p]) for s in p.intervals]
                    for p in passes
                )
            )
            lowest = list(map(_lowest, bounds))
            starts.append(self.resting + lowest[0].start)
            total = max(each.gradients for each in passes)
            intervals += (self._with_fixed_bytes(each, total) for each in lowest)
        patterns = [frozenset(passes[0].sizes) for passes in like]
        return Estimate(sizes, patterns, intervals, min(starts), [*growths.values()])

    def _with_fixed_bytes(self, interval: Interval, all_gradients: int) -> Interval:
        """Add weights, state and gradients, allowing for accumulation in any pass."""
        gradients = max(interval.gradients, self.old_gradients)
        fresh = min(interval.spared, max(all_gradients - gradients, 0))
        return interval._replace(
            start=interval.start + self.resting + gradients,
            peak=interval.peak + self.resting + gradients,
            unspared=interval.unspared + fresh,
            spared=interval.spared - fresh,
        )


def _lowest(bounds: tuple[Interval, ...]) -> Interval:
    """Return the tightest of several bounds on one interval.

    Only a pass that added gradients in place has measured what that spares.
    """
    if len(bounds) == 1:
        return bounds[0]
    in_place = [each for each in bounds if each.spared or each.unspared]
    return (in_place or bounds)[-1]._replace(
        start=min(each.start for each in bounds), peak=min(each.peak for each in bounds)
    )


def _guess_sizes(
    passes: list[Observation], known: dict[Slot, Values]
) -> dict[Slot, Values]:
    """Guess later runs' sizes: a known size if they always matched it, or large."""
    ties = {
        tuple(each.sizes[slot][index][1] for each in passes): value
        for slot, sizes in known.items()
        for index, (_, value) in enumerate(sizes)
    }
    guesses = dict(known)
    for slot, sizes in passes[0].sizes.items():
        values = []
        for index, (symbol, _) in enumerate(() if slot in known else sizes):
            history = tuple(each.sizes[slot][index][1] for each in passes)
            if (value := ties.get(history)) is None:
                seen = (known, *(each.sizes for each in passes))
                like = (s for each in seen for o, s in each.items() if o[0] is slot[0])
                value = max(each[index][1] for each in like)
                value = math.ceil(value * _HEADROOM ** (1 / len(sizes)))
            values.append((symbol, value))
        guesses.setdefault(slot, tuple(values))
    return guesses
