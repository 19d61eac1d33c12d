"""What is known of the pass that is under way: some forwards, and their backwards."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .._schedule.needs import Sizes
from .._schedule.options import Costs
from .._schedule.terms import Choice
from .agenda import Agenda, Opening
from .calls import Kind


class Stage(enum.IntEnum):
    """A pass begins in any of these, and moves only to later ones."""

    # Two such passes would fit, so nothing is freed and few parts are looked at.
    AMPLE = enum.auto()
    # Its calls follow a schedule. The guard takes inputs only where that does.
    PLANNED = enum.auto()
    # It has more calls or bytes than its schedule, so the guard takes what it must.
    DEPARTED = enum.auto()
    # It has a part that was never measured, so the guard also keeps room free.
    UNKNOWN = enum.auto()


@dataclass(eq=False)
class Turn:
    """One call's place in its pass."""

    kind: Kind
    sizes: Sizes
    slot: int
    choice: Choice | None
    is_lean: bool = False  # its checkpoint stands by, so it keeps nothing as it goes
    costs: Costs | None = None  # in a measured pass


class Forwards(NamedTuple):
    """Each kind's, in the elements that its calls were given."""

    run: Counter[Kind]
    again: Counter[Kind]

    @property
    def recomputed(self) -> float:
        again, run = (
            sum(count * (kind.time_per_element or 1) for kind, count in each.items())
            for each in (self.again, self.run)
        )
        return again / (run or 1)


@dataclass(eq=False)
class Pass:
    opening: Opening
    stage: Stage
    sizes: Sizes  # of its latest call
    expected_calls: int
    agenda: Agenda | None = None
    turns: list[Turn] = field(default_factory=list)
    first_number: int = 0  # of its calls
    calls: int = 0  # that have saved anything
    forward_need: int = 0  # of its latest block
    loss: str = ""  # how its head ran
    is_over: bool = False  # a backward has begun, so the next forward begins another
    has_checkpoints: bool = False  # of the script's, which we have taken over
    has_bare_calls: bool = False  # whose saved bytes nothing counts
    tapes_gaps: bool = False  # so that spans can cross the code between blocks
    is_under_the_floor: bool = False  # the guard has taken blocks' inputs
    # What it did to fit.
    forwards: Forwards = field(default_factory=lambda: Forwards(Counter(), Counter()))
    reruns: int = 0  # of whole calls, for spans
    offloaded: int = 0

    @property
    def calls_to_come(self) -> int:
        return 0 if self.is_over else max(self.expected_calls - self.calls, 0)

    @property
    def has_worked(self) -> bool:
        return bool(self.offloaded or any(self.forwards.again.values()))

    def move_to(self, stage: Stage) -> None:
        self.stage = max(self.stage, stage)
