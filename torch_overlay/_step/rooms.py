"""The room that measured passes leave to each kind of block, for its compiled plans."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from .._graphs.policy.requests import Room
from .._schedule.needs import growth, Sizes
from .budget.shares import Demand, divide, rooms_of


_MOST_PASSES, _MOST_FITS = 16, 4096


class Moment(NamedTuple):
    """One part of a pass. Its bytes are those that the pass has added to the device."""

    phase: Any
    running: Any  # a kind
    copies: Mapping[Any, int]  # how many other calls of each kind are holding
    most: int  # that the running call could save
    is_eager: bool
    saved: int
    at_start: int  # apart from what calls save
    at_peak: int


class Fit(NamedTuple):
    rooms: tuple[Room, ...]
    keeps_all: bool  # as much as an eager call saves
    eager_saved: int
    eager_peak: float  # of one call that saves nothing; infinite if none was measured


class Rooms:
    def __init__(self) -> None:
        self._passes: dict[tuple[Hashable, Sizes], list[Moment]] = {}
        self._fits: dict[Hashable, Fit | None] = {}

    def learn(self, first: Hashable, sizes: Sizes, moments: list[Moment]) -> None:
        self._fits.clear()
        # The first measurement of these sizes is of eager calls, which any plan is
        # compared with.
        if len(self._passes) < _MOST_PASSES or self._nearest(first, sizes)[1] > 1:
            self._passes.setdefault((first, sizes), moments)

    def fit(self, kind: Any, first: Hashable, sizes: Sizes, free: int) -> Fit | None:
        """Return None unless a measured pass that began alike ran this kind."""
        if (key := (kind, first, sizes, free)) not in self._fits:
            if len(self._fits) > _MOST_FITS:
                self._fits.clear()
            self._fits[key] = self._fit(*key)
        return self._fits[key]

    def _fit(self, kind: Any, first: Hashable, sizes: Sizes, free: int) -> Fit | None:
        moments, scale = self._nearest(first, sizes)
        own = [each for each in moments if each.running is kind]
        if not any(each.phase == "backward" for each in own):
            return None
        most = dict.fromkeys((k for each in moments for k in each.copies), 0)
        for each in (each for each in moments if each.running is not None):
            most[each.running] = max(most.get(each.running, 0), int(each.most * scale))
        demands = [
            Demand(
                each.phase,
                each.running,
                each.copies,
                free - int(each.at_start * scale),
                free - int(each.at_peak * scale),
            )
            for each in moments
        ]
        keeps_all = all(each.left(most) >= 0 for each in demands)
        # A compiled graph may save more than eager does.
        wanted = most | {kind: free} if keeps_all else most
        caps = divide(demands, dict.fromkeys(most, 0), most, wanted)
        # The last backward includes the embedding's.
        eager = (each for each in own[:-1] or own if each.is_eager)
        peak = max((m.at_peak - m.at_start + m.saved for m in eager), default=math.inf)
        return Fit(
            tuple(rooms_of(kind, demands, caps)), keeps_all, most[kind], peak * scale
        )

    def _nearest(self, first: Hashable, sizes: Sizes) -> tuple[list[Moment], float]:
        """Return the pass that bounds these sizes best, and how much it must grow."""
        alike = [(old, m) for (kind, old), m in self._passes.items() if kind is first]
        found = [
            (max(growth(old, sizes), 1), old[0], n) for n, (old, _) in enumerate(alike)
        ]
        scale, _, place = min(found, default=(math.inf, 0, 0))
        return (alike[place][1], scale) if scale < math.inf else ([], scale)
