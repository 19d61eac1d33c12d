"""The schedule that a pass follows, and keeping those that later passes can reuse."""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import cast, NamedTuple

from .._measure.allowance import SLACK
from .._measure.watch import Watch
from .._report.step import scheduled
from .._schedule.decision import schedule
from .._schedule.demands import estimate, Outline, Outlines
from .._schedule.needs import Sizes
from .._schedule.options import STEP_OVER_FORWARD
from .._schedule.spans import FEW_SWEEPS, MOST_SWEEPS
from .._schedule.terms import Choice, Limit, Machine, Schedule, Slot, Way
from .calls import Kind
from .menus import Menus
from .traced import Compiled


log = logging.getLogger("torch_overlay")

# Batches share a schedule if they are in one of this many steps of each doubling.
_GRADES = 32
_MOST_CACHED = 1024


class Opening(NamedTuple):
    """How a pass begins."""

    kind: Hashable  # of its first call
    has_gradients: bool  # from an earlier pass, as under accumulation
    sizes: Sizes
    start: int  # the live bytes
    held: int  # of those, by calls of earlier passes
    overlaps: bool = False  # some of those have had a backward, and were retained

    @property
    def key(self) -> Hashable:
        return self.kind, self.has_gradients

    def outlines_in(self, outlines: Outlines) -> tuple[Outline | None, ...]:
        """A pass that makes its gradients adds no less than one that finds them."""
        found = outlines.around(self.key, self.sizes)
        return found if any(found) else outlines.around((self.kind, False), self.sizes)


@dataclass(eq=False)
class Agenda:
    menus: Menus
    start: int
    limit: Limit
    compiled: tuple[Compiled | None, ...]  # what each call is taken to be able to run
    settled: tuple[Choice, ...] = ()  # of the calls that had run when it was made
    sweeps: int = 0  # that its spans may take; 0 if it has none
    revisions: dict[tuple[int, Compiled | None], "Agenda"] = field(default_factory=dict)
    wanted: dict[object, object] = field(default_factory=dict)  # plans, by their trace
    schedule: Schedule = field(init=False)

    def __post_init__(self) -> None:
        machine, limit = self.menus.machine, self.limit
        tried = [0] if self.start >= limit.bytes else [FEW_SWEEPS, MOST_SWEEPS]
        found = [(schedule(self.slots(tried[0]), machine, limit), tried[0])]
        if tried[0] and found[0][0].peak > limit.bytes:
            found.append((schedule(self.slots(tried[1]), machine, limit), tried[1]))
        # A limit that is out of reach is not worth a much slower step. The card is.
        few, most = found[0][0].peak, found[-1][0].peak
        is_worth_it = most <= limit.bytes or max(most, limit.card) < few
        self.schedule, sweeps = found[-1 if is_worth_it else 0]
        options = [each.option for each in self.schedule.choices]
        self.sweeps = sweeps * any(each.is_spanned for each in options)
        self.keeps_all = all(o.way is Way.KEEP and not o.link_bytes for o in options)
        self.excess = self._excess()
        # Above the limit, only a schedule that counts on the overlap takes room for it.
        self.fetches_ahead = self.schedule.aim <= limit.bytes or any(
            each.is_hidden for each in self.schedule.choices
        )
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s", scheduled(self.schedule))

    def _excess(self) -> int:
        """What it may take beyond the limit less its slack.

        Half of that slack is for its own errors, so that they change nothing.
        """
        aim, slack = self.schedule.aim, self.limit.slack
        highest = max(min(max(self.schedule.levels), aim), aim - slack // 2)
        if aim > self.limit.bytes:  # it has no slack, and a small error costs no limit
            highest = aim + int(aim * SLACK)
        return highest - (self.limit.bytes - slack)

    def slots(self, sweeps: int, guesses: bool = False) -> list[Slot]:
        found = self.menus.slots(self.start, self.compiled, sweeps, guesses)
        for place, choice in enumerate(self.settled):
            found[place] = found[place]._replace(options=(choice.option,))
        return found

    def kind_at(self, slot: int) -> Hashable:
        demands = self.menus.outline.demands
        return demands[slot].kind if slot < len(demands) else None


class Agendas:
    def __init__(self, watch: Watch, machine: Callable[[float], Machine]) -> None:
        self._watch, self._machine = watch, machine
        self._made: dict[Hashable, Agenda] = {}
        self._version = -1
        # What each slot could last run, with the size of that pass's first call.
        self._compiled: dict[tuple[Hashable, int], tuple[Compiled, int]] = {}

    def forget(self, traces_too: bool = False) -> None:
        self._made.clear()
        if traces_too:
            self._compiled.clear()

    def first(self, opening: Opening, call: Compiled | None) -> Agenda | None:
        """Return None unless a measured pass began alike."""
        watch, sizes = self._watch, opening.sizes
        smaller, larger = opening.outlines_in(watch.outlines)
        if (nearest := larger or smaller) is None:
            return None
        if self._version != watch.lessons or len(self._made) > _MOST_CACHED:
            self._version = watch.lessons
            self.forget()
        ratio = max(sizes[0], 1) / max(nearest.sizes[0], 1)
        scale = 2 ** (math.ceil(_GRADES * math.log2(ratio)) / _GRADES)
        limit, grain = watch.limit_for_schedules(), watch.slack // 2 or 1
        if opening.overlaps:  # this pass will outlast the next one's forward too
            half = (opening.start - opening.held + limit.bytes) // 2
            opening = opening._replace(start=max(opening.start, half))
        # Measured starts are exact, which a limit at the script's own peak needs.
        more = max(opening.start - nearest.start, 0)
        start = nearest.start + more + -more % grain if more else opening.start // grain
        key = (
            opening.key,
            nearest.sizes,
            smaller and smaller.sizes,
            scale,
            start,
            limit,
            call,
        )
        if (agenda := self._made.get(key)) is None:
            outline = estimate(smaller, larger, sizes)
            # What a pass frees of its start, such as earlier logits, may be less now.
            start = start if more else max(opening.start, outline.start)
            timed = (
                cast(Kind, each.kind).time_per_element * each.sizes[0]
                for each in outline.demands
            )
            work = STEP_OVER_FORWARD * sum(timed)
            facts = opening.has_gradients, watch.needs, watch.eager, self._machine(work)
            menus = Menus(outline, sizes, scale, *facts)
            compiled = self._foreseen(opening, menus, 0, call)
            # A compiled plan may lower what was measured, so only a real peak counts.
            limit = limit._replace(rest=min(start + outline.rest, limit.reached))
            agenda = self._made[key] = Agenda(menus, start, limit, compiled)
        return agenda

    def foreseen(self, opening: Opening) -> Agenda | None:
        """Return that of a pass yet to begin, if its calls run as they last did."""
        return self.first(opening, self._as_before(opening, 0))

    def revised(
        self, agenda: Agenda, opening: Opening, slot: int, call: Compiled | None
    ) -> Agenda:
        """Return one that holds for what this call can run, from it on."""
        way = agenda.schedule.choices[slot].option.way
        if call == agenda.compiled[slot] or (call is None and way is not Way.COMPILED):
            return agenda
        if (found := agenda.revisions.get((slot, call))) is None:
            later = self._foreseen(opening, agenda.menus, slot, call)
            facts = (*agenda.compiled[:slot], *later), agenda.schedule.choices[:slot]
            found = Agenda(agenda.menus, agenda.start, agenda.limit, *facts)
            if len(agenda.revisions) > _MOST_CACHED:
                agenda.revisions.clear()
            agenda.revisions[slot, call] = found
        return found

    def note(self, opening: Opening, slot: int, call: Compiled) -> None:
        earlier = self._compiled.get((opening.kind, slot))
        if earlier is None or earlier[0].traced is not call.traced:
            self.forget()
        self._compiled[opening.kind, slot] = call, opening.sizes[0]

    def _foreseen(
        self, opening: Opening, menus: Menus, first: int, call: Compiled | None
    ) -> tuple[Compiled | None, ...]:
        """Calls that last ran what this one did are taken to do so again."""
        demands = menus.outline.demands
        own, before = demands[first], self._compiled.get((opening.kind, first))
        found: list[Compiled | None] = []
        for slot, demand in enumerate(demands[first:], first):
            old, _ = self._compiled.get((opening.kind, slot), (None, 0))
            is_alike = demand[:2] == own[:2]
            if is_alike and old is not None and call is not None:
                is_alike = old.traced in (call.traced, before and before[0].traced)
            if is_alike or old is None:
                found.append(call if is_alike else None)
            else:
                found.append(self._as_before(opening, slot))
        return tuple(found)

    def _as_before(self, opening: Opening, slot: int) -> Compiled | None:
        old, elements = self._compiled.get((opening.kind, slot), (None, 0))
        scale = max(opening.sizes[0], 1) / max(elements, 1)
        return old and old._replace(plans=tuple(old.traced.plans), scale=scale)
