"""Giving each run one of its plans, so that every moment fits and little is rerun."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...solver import dp_knapsack_sliding_hirschberg


class Option(NamedTuple):
    held: int  # bytes, from the run's forward to its backward
    time: float  # of what the backward recomputes


class Moment(NamedTuple):
    """Runs are named by their index."""

    room: int
    holding: Collection[int]
    running: int | None = None
    needs: Sequence[int] = ()  # the bytes of the one that is running, by its option


def assign(
    options: Sequence[Sequence[Option]], moments: Sequence[Moment]
) -> tuple[list[int], int]:
    """Return an option for each run, and the least room that is left at any moment.

    Every moment fits that fits with the options that hold least. Of like runs, the
    last get the quickest options, since the backward frees those first.
    """
    table, runs = _Table(options, moments), range(len(options))[::-1]
    for run in runs:
        if min(table.left) < 0:
            table.move(run, min(table.choices(run), key=lambda o: table.excess(run, o)))
    # A moment that is over the limit with every option must not get any worse.
    floors = [min(left, 0) for left in table.left]
    ladders = {run: _ladder(options[run], table.chosen[run]) for run in runs}
    while True:
        for run, ladder in ladders.items():
            table.move(run, ladder[-1])
        short, worst = min(
            (a - b, m) for m, (a, b) in enumerate(zip(table.left, floors))
        )
        if short >= 0:
            break
        # Each upgrade to a quicker option is a knapsack item. A run keeps its upgrades
        # up to the first that the solver leaves out.
        steps = [(r, i) for r, each in ladders.items() for i in range(1, len(each))]
        sizes, values = [], []
        for run, step in steps:
            low, high = ladders[run][step - 1 : step + 1]
            sizes.append(max(table.added(worst, run, low, high), 0))
            values.append(options[run][low].time - options[run][high].time)
        refused = dp_knapsack_sliding_hirschberg(sizes, values, sum(sizes) + short)[2]
        for run, step in map(steps.__getitem__, refused):
            del ladders[run][step:]
    for run in runs:
        fitting = (o for o in table.choices(run) if table.fits(run, o, floors))
        table.move(run, min(fitting, key=lambda option: options[run][option].time))
    return table.chosen, min(table.left)


def _ladder(options: Sequence[Option], first: int) -> list[int]:
    """Return ever quicker options, in falling order of time gained for each byte."""
    ladder = [first]
    while True:
        held, time = options[ladder[-1]]
        gains = {
            index: (time - each.time) / max(each.held - held, 1)
            for index, each in enumerate(options)
            if each.time < time
        }
        if not gains:
            return ladder
        ladder.append(max(gains, key=gains.__getitem__))


class _Table:
    """The bytes left at each moment, as runs change their options."""

    def __init__(
        self, options: Sequence[Sequence[Option]], moments: Sequence[Moment]
    ) -> None:
        self._options, self._moments = options, moments
        self.chosen = [each.index(min(each)) for each in options]
        self.left = []
        self._felt_at: list[list[int]] = [[] for _ in options]
        for index, (room, holding, running, needs) in enumerate(moments):
            room -= sum(options[run][self.chosen[run]].held for run in holding)
            self.left.append(
                room if running is None else room - needs[self.chosen[running]]
            )
            for run in holding if running is None else (*holding, running):
                self._felt_at[run].append(index)

    def choices(self, run: int) -> list[int]:
        """The present one is first, and so wins a tie."""
        return [self.chosen[run], *range(len(self._options[run]))]

    def added(self, moment: int, run: int, old: int, new: int) -> int:
        _, holding, running, needs = self._moments[moment]
        if run == running:
            return needs[new] - needs[old]
        options = self._options[run]
        return options[new].held - options[old].held if run in holding else 0

    def excess(self, run: int, option: int) -> int:
        return sum(max(-left, 0) for left in self._after(run, option).values())

    def fits(self, run: int, option: int, floors: Sequence[int]) -> bool:
        return all(left >= floors[m] for m, left in self._after(run, option).items())

    def move(self, run: int, option: int) -> None:
        if option != self.chosen[run]:
            for moment, left in self._after(run, option).items():
                self.left[moment] = left
            self.chosen[run] = option

    def _after(self, run: int, option: int) -> dict[int, int]:
        old = self.chosen[run]
        return {
            m: self.left[m] - self.added(m, run, old, option)
            for m in self._felt_at[run]
        }
