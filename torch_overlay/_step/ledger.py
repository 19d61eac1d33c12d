"""What the observed passes say about the plans that later ones may use."""

import math

from .._core.footprint import Values
from .division import default_reach, divide, Division, Setting
from .frames import DEFAULT, Frame
from .observation import Observation


# Kept free, as a share of the limit. It doubles when the resting memory outgrows it.
_SLACK, _MOST_SLACK = 1 / 256, 1 / 16
# By how often a graph has outgrown its plan. More recomputes more, but compiles less.
_HEADROOMS = (1, 1.125, 1.25, 1.5, 2)
# Sizes are rounded up to this many binary digits, to repeat between processes.
_SIZE_DIGITS = 4
# A pass this near to an observed one has nothing to teach.
_NEARLY = 1.2
# A step that stays over the limit stops being compiled again.
_MOST_CORRECTIONS = 2
# What the allocator cannot use is rounded up to this share of the limit, so that it
# repeats between processes. A cache with room to spare is split more than a full one,
# so no more than the second share is believed.
_UNUSABLE_GRAIN, _MOST_UNUSABLE = 1 / 128, 1 / 4
# It is worth new plans once it takes a step this far over the limit.
_TOLERATED_UNUSABLE = 1 / 32


class Ledger:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.slack = int(limit * _SLACK)
        self.unusable = 0  # set aside for the allocator
        self._old_gradients = 0
        self.division: Division | None = None
        self.trusts_first_sizes = True
        self._resting = 0
        self._corrections: list[int] = []
        self._all: list[Observation] = []
        self._largest: list[Observation] = []
        self._is_stale = False
        self._witnesses: dict[tuple[Frame, Values], dict[Observation, float]] = {}
        self._lessons: dict[tuple[Frame, Values], bool] = {}
        self._reaches: dict[Observation, float] = {}

    @property
    def usable(self) -> int:
        """The bytes that a step aims at."""
        return self.limit - self.unusable - self.slack - sum(self._corrections)

    def learn(self, observation: Observation, is_news: bool) -> None:
        """A pass that went as expected changes no share, so it causes no compile."""
        self._all.append(observation)
        if is_news:
            # The slack takes up small changes, which would move every graph's share.
            tolerated = self.slack // 2 if self.division else 0
            if observation.resting > self._resting + tolerated:
                self._resting = observation.resting
            self._old_gradients = max(self._old_gradients, observation.old_gradients)
            kept = [each for each in self._largest if not observation.covers(each)]
            self._largest, self._is_stale = [*kept, observation], True
        self._reaches = {o: default_reach(o, self._setting) for o in self._all}
        self._witnesses.clear()
        self._lessons.clear()

    def correct(self, excess: int) -> bool:
        """Aim lower after a planned pass went over the limit, if that can help."""
        can_help = self.division is not None and self.division.is_within_reach
        if not can_help or len(self._corrections) == _MOST_CORRECTIONS:
            return False
        self._corrections.append(excess + self.slack)
        self.trusts_first_sizes = False
        return True

    def set_aside(self, unusable: int, peak: int, is_news: bool) -> bool:
        """Leave room for what the allocator wasted. Say whether plans must change."""
        grain = max(int(self.limit * _UNUSABLE_GRAIN), 1)
        wanted = min(unusable + -unusable % grain, int(self.limit * _MOST_UNUSABLE))
        is_pressing = peak + unusable > self.limit * (1 + _TOLERATED_UNUSABLE)
        if wanted <= self.unusable or not (is_pressing or is_news):
            return False
        self.unusable = wanted
        return True

    def widen_slack(self) -> None:
        self.slack = min(2 * self.slack, int(self.limit * _MOST_SLACK))

    def divide(self) -> None:
        if not self._is_stale:
            return
        self._is_stale = False
        seen: dict[Frame, list[Values]] = {}
        for observation in self._largest:
            for frame, sizes in observation.sizes.items():
                seen.setdefault(frame, []).extend(sizes)
        exact = {frame: _covering(frame, sizes) for frame, sizes in seen.items()}
        roomy = {frame: self._with_headroom(frame, top) for frame, top in exact.items()}
        self.division = divide(self._largest, roomy, self._setting)
        if not self.division.is_within_reach:
            tight = divide(self._largest, exact, self._setting)
            self.division = tight if tight.is_within_reach else self.division

    def witnesses(self, frame: Frame, sizes: Values) -> dict[Observation, float]:
        """Return passes which show that default plans fit one that begins like this.

        Each comes with its reach. There is one for every kind of pass, or none at all.
        """
        if not self.trusts_first_sizes:
            return {}
        if (frame, sizes) not in self._witnesses:
            found = {
                each: reach
                for each, reach in self._reaches.items()
                if each.runs[0].site.frame is frame
                if reach >= 1 and each.reaches(frame, sizes, reach)
            }
            kinds = [each for each in self._largest if frame in each.sizes]
            is_shown = all(
                kind.has_one_batch and any(w.allows(kind.most_runs) for w in found)
                for kind in kinds
            )
            self._witnesses[frame, sizes] = found if kinds and is_shown else {}
        return self._witnesses[frame, sizes]

    def passes_reaching(self, frame: Frame, sizes: Values) -> list[Observation]:
        return [each for each in self._all if each.reaches(frame, sizes)]

    def would_learn_from(self, frame: Frame, sizes: Values) -> bool:
        """True of a pass well above those seen, or one that default plans may fit."""
        if (frame, sizes) not in self._lessons:
            self._lessons[frame, sizes] = self._has_lesson(frame, sizes)
        return self._lessons[frame, sizes]

    def _has_lesson(self, frame: Frame, sizes: Values) -> bool:
        seen = [o for o in self._all if frame in o.sizes]
        if not any(each.reaches(frame, sizes, _NEARLY) for each in seen):
            return True
        if self.witnesses(frame, sizes) or not self.trusts_first_sizes:
            return False
        growths = {o: frame.growth(o.largest[frame], sizes) for o in seen}
        if any(1 / _NEARLY < growth < _NEARLY for growth in growths.values()):
            return False
        return any(
            o.has_one_batch and g <= self._reaches[o] for o, g in growths.items()
        )

    @property
    def _setting(self) -> Setting:
        return Setting(self.usable, self._resting, self._old_gradients)

    def _with_headroom(self, frame: Frame, sizes: Values) -> Values:
        if self.division and self.division.covers(frame, sizes):
            return self.division.tops[frame]
        plans = len(frame.compiled_for.keys() - {DEFAULT}) - 1
        headroom = _HEADROOMS[min(plans, len(_HEADROOMS) - 1)]
        return tuple((s, _rounded_up(size)) for s, size in _grown(sizes, headroom))


def _covering(frame: Frame, seen: list[Values]) -> Values:
    """A few long rows are not covered by many short ones of the same volume."""
    top = max(seen, key=frame.volume)
    while any(frame.growth(top, sizes) > 1 for sizes in seen):
        top = _grown(top, 1.05)
    return top


def _grown(sizes: Values, factor: float) -> Values:
    return tuple((s, math.ceil(n * factor ** (1 / len(sizes)))) for s, n in sizes)


def _rounded_up(size: int) -> int:
    grain = 2 ** max(size.bit_length() - _SIZE_DIGITS, 0)
    return size + -size % grain
