"""Dividing one GPU between a model that is too large for it, and a pass."""

import math
from collections import deque

from .._measure.capacity import host_spare
from .._measure.watch import Watch
from .._schedule.decision import schedule
from .._schedule.options import STEP_OVER_FORWARD
from .._schedule.placement import Bounds, lowest_peak, place, Placement, Role
from .._schedule.terms import Limit, Slot
from .._weights.roster import Entry
from .._weights.streamer import Streamer
from .._weights.updates import least_update
from .._weights.weights import Weights
from .agenda import Agenda, Agendas, Opening


# Moves are slow, so a placement is for the largest of so many passes. It is made anew
# once that has grown or shrunk this many times.
_RECENT_PASSES, _LARGER, _SMALLER = 64, 1.1, 1.5


class Placing:
    """While it is on, the watch counts the model's reserve in place of its bytes."""

    def __init__(self, weights: Weights, streamer: Streamer, watch: Watch) -> None:
        self._weights, self._streamer, self._watch = weights, streamer, watch
        self._residency, self._roster = streamer.residency, streamer.roster
        watch.model = self
        self.fetched = 0  # bytes, for each forward of a call
        self._recent = deque[Opening](maxlen=_RECENT_PASSES)
        self._size = 0  # of the batch that was last placed for, or refused
        self._passes = self._updates = 0
        self._may_turn_off = True  # once, since an estimate may have turned it on

    @property
    def is_on(self) -> bool:
        return self._residency.is_on

    @property
    def on_device(self) -> int:
        return self._residency.on_device

    @property
    def reserve(self) -> int:
        return self._roster.reserve

    @property
    def can_move(self) -> bool:
        return self.is_on or self._residency.can_turn_on

    @property
    def movable(self) -> int:
        """Return the bytes that the watch counts, and that could rest on the host."""
        return self.reserve if self.is_on else self._residency.total

    def begin_pass(self, is_known: bool) -> None:
        """Until a pass is measured, only its gradients are foreseen."""
        self._passes += 1
        card = self._residency.bounds.card
        self._residency.bounds = Bounds(min(self._watch.limit, card), card)
        self._residency.usable = min(self._watch.usable, card)
        if is_known and (self._roster.is_settled or not self.is_on):
            return
        with self._residency.working():
            if self._streamer.is_loading:
                self._streamer.finish_loading()
            if not self.is_on:
                coming = self._roster.gradients_to_come()
                peak = self._watch.live() + coming + self._watch.workspace_to_come
                self._turn_on_if(self._calls_for_moves(peak), peak)
            elif is_known:
                self._roster.refresh()
            else:
                self._roster.make_room()
        self._weights.refresh()

    def note_update(self) -> None:
        self._updates += 1
        if self._updates == 1:  # the state is new
            self._size = 0

    def turns_on_for(self, agenda: Agenda, opening: Opening) -> bool:
        """Only a measured pass counts, since a bound on a larger one is generous."""
        peak, size = agenda.schedule.peak, opening.sizes[0]
        is_new = not self.is_on and peak > agenda.limit.bytes and size > self._size
        if not (is_new and self._is_measured(opening)):
            return False
        self._size = size
        with self._residency.working():
            is_wanted = self._calls_for_moves(peak) or self._moves_are_free(agenda)
            return self._turn_on_if(is_wanted, peak)

    def revise(self, opening: Opening, agendas: Agendas) -> None:
        """Place the model anew, if that is due. The guard sees to unmeasured passes."""
        if not self.is_on:
            return
        self._recent.append(opening)
        sizes = sorted(self._recent, key=lambda each: -each.sizes[0])
        if (largest := next(filter(self._is_measured, sizes), None)) is None:
            return
        ratio = largest.sizes[0] / max(self._size, 1)
        if self._roster.is_settled and 1 / _SMALLER <= ratio <= _LARGER:
            return
        self._size = largest.sizes[0]
        with self._residency.working():
            largest = largest._replace(start=self._watch.live(), held=opening.held)
            if (agenda := agendas.foreseen(largest)) is not None:
                self._place(agenda, largest)
        self._weights.refresh()
        self._watch.follow_the_model()
        agendas.forget()

    def free(self, wanted: int) -> bool:
        """Say whether that gave room. To turn it on, an estimate must pass the card."""
        peak = self._watch.usable + wanted
        if not self.is_on and peak <= self._bounds.card:
            return False
        with self._residency.working():
            if self.is_on:
                has_freed = self._roster.shrink(wanted) > 0
            else:
                has_freed = self._turn_on_if(self._calls_for_moves(peak), peak)
        self._watch.follow_the_model()
        return has_freed

    @property
    def _bounds(self) -> Bounds:
        """What the allocator is seen to waste is not the card's to give."""
        limit, card = self._residency.bounds
        card = max(card - self._watch.unusable, limit)
        return Bounds(card if self._weights.moves_reluctantly else limit, card)

    def _is_measured(self, opening: Opening) -> bool:
        return opening.outlines_in(self._watch.outlines)[1] is not None

    def _calls_for_moves(self, peak: int) -> bool:
        movable = self._residency.total + self._roster.gradients_to_come()
        return self._bounds.call_for_moves(peak, movable, self._residency.largest)

    def _turn_on_if(self, is_wanted: bool, peak: int) -> bool:
        if not (is_wanted and self._residency.turn_on(peak)):
            return False
        self._roster.make_room()
        self._weights.refresh()
        return True

    def _moves_are_free(self, agenda: Agenda) -> bool:
        """Say whether frozen weights on the host meet the limit, in no more time."""
        frozen = [e.load for e in self._roster.entries() if e.load.role is Role.FROZEN]
        size = sum(each.bytes for each in frozen)
        # A schedule knows nothing of generation, or of a model that it does not train.
        is_unknown = self._weights.moves_reluctantly or self._weights.has_inference
        if is_unknown or not (size and self._roster.is_all_in_training()):
            return False
        if not self._residency.can_turn_on:
            return False
        slots = agenda.menus.slots(agenda.start - size, agenda.compiled)
        limit = agenda.limit._replace(rest=agenda.limit.rest - size)
        found = place(frozen, slots, agenda.menus.machine, limit, host_spare())
        return found.fits and found.time <= agenda.schedule.time

    def _place(self, agenda: Agenda, opening: Opening) -> None:
        entries, machine = self._roster.entries(), agenda.menus.machine
        start, rest = agenda.start - self.reserve, agenda.menus.outline.rest
        slots = agenda.menus.slots(start, agenda.compiled)
        update = least_update([each.load for each in entries])
        limit = agenda.limit._replace(rest=start + max(rest, update))
        room = self._residency.pinned + host_spare()
        passes = math.ceil(self._passes / (self._updates + 1))
        # Where the weights' copies are hidden, gradients gain more by staying.
        orders = entries, sorted(entries, key=lambda e: e.load.role is Role.GRADIENT)
        found, entries = min(
            (
                (
                    place([e.load for e in each], slots, machine, limit, room, passes),
                    each,
                )
                for each in orders
            ),
            key=lambda each: (not each[0].fits, each[0].time),
        )
        self._roster.is_settled = True
        self._streamer.close()
        if self._all_may_stay(
            entries, agenda, slots, limit._replace(rest=start + rest), found
        ):
            self.fetched, self._may_turn_off = 0, False
            return self._streamer.turn_off()
        self._roster.looks_ahead = True
        self._roster.arrange(entries, found.count)
        self.fetched, copy = found.fetched, found.fetched * machine.link_time
        self._streamer.hidden_from = _hidden_from(copy, slots, opening)
        return None

    def _all_may_stay(
        self,
        entries: list[Entry],
        agenda: Agenda,
        slots: list[Slot],
        limit: Limit,
        found: Placement,
    ) -> bool:
        """Before its first update, an optimizer may have state to come."""
        if not (self._may_turn_off and self._updates):
            return False
        whole = sum(each.load.bytes for each in entries)
        machine = agenda.menus.machine._replace(fetched=0)
        peak = whole + lowest_peak(slots, machine, limit.rest)
        if peak <= limit.bytes or self._calls_for_moves(peak):
            return peak <= limit.bytes
        staying = schedule(slots, machine, limit._replace(bytes=limit.bytes - whole))
        return not found.fits or staying.time < found.time


def _hidden_from(copy: float, slots: list[Slot], opening: Opening) -> int | None:
    """Return the tokens for which a call's forward takes as long as that ``copy``."""
    steps = sum(min(each.device_time for each in slot.options) for slot in slots)
    forward = steps / STEP_OVER_FORWARD / max(len(slots), 1)
    tokens = math.prod(opening.sizes[1:-1])
    return math.ceil(tokens * copy / forward) if forward and copy else None
