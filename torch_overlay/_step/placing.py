"""Dividing one GPU between a model that is too large for it, and a pass."""

import math

from .._measure.capacity import host_spare
from .._measure.watch import Watch
from .._schedule.options import STEP_OVER_FORWARD
from .._schedule.placement import Bounds, lowest_peak, place, Role
from .._schedule.terms import Slot
from .._weights.models import Models
from .._weights.streamer import Streamer
from .agenda import Agenda, Opening


# A batch this many times larger than any before gets a new placement.
_LARGER = 1.1


class Placing:
    """While it is on, the watch counts the model's reserve in place of its bytes."""

    def __init__(self, models: Models, streamer: Streamer, watch: Watch) -> None:
        self._models, self._streamer, self._watch = models, streamer, watch
        self._residency, self._roster = streamer.residency, streamer.roster
        card = self._residency.bounds.card
        self._residency.bounds = Bounds(min(watch.limit, card), card)
        watch.model = self
        self.fetched = 0  # bytes, for each forward of a call
        self._size = 0  # of the largest batch that was placed for
        self._passes, self._updates = 0, 0
        self._refused: Agenda | None = None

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
    def is_due(self) -> bool:
        return self.is_on and not self._roster.is_settled

    def begin_pass(self, is_known: bool) -> None:
        """Until a pass is measured, only its gradients are foreseen."""
        self._passes += 1
        self._residency.usable = min(self._watch.usable, self._residency.bounds.limit)
        if is_known and (self._roster.is_settled or not self.is_on):
            return
        with self._residency.working():
            if self._streamer.is_loading:
                self._streamer.finish_loading()
            if not self.is_on:
                coming = (
                    self._roster.gradients_to_come() + self._watch.workspace_to_come
                )
                self._turn_on_for(self._watch.live() + coming)
            elif is_known:
                self._roster.refresh()
            else:
                self._roster.make_room()
        self._models.refresh()

    def note_update(self) -> None:
        self._updates += 1

    def revises(self, agenda: Agenda, opening: Opening) -> bool:
        """Place the model for this pass, and say whether anything has moved."""
        peak, limit = agenda.schedule.peak, agenda.limit
        if not self.is_on:
            if peak <= limit.bytes or agenda is self._refused:
                return False
            self._refused = agenda
            with self._residency.working():
                return self._turn_on_for(peak)
        is_larger = opening.sizes[0] > _LARGER * self._size
        is_over = peak > limit.bytes and opening.sizes[0] > self._size
        if self._roster.is_settled and not (is_larger or is_over):
            return False
        self._size = max(self._size, opening.sizes[0])
        with self._residency.working():
            self._place(agenda, opening)
        self._models.refresh()
        return True

    def free(self, wanted: int) -> bool:
        """Say whether that gave room. To turn it on, an estimate must pass the card."""
        residency, peak = self._residency, self._watch.usable + wanted
        if not self.is_on and peak <= residency.bounds.card:
            return False
        with residency.working():
            has_freed = (
                self._roster.shrink(wanted) > 0
                if self.is_on
                else self._turn_on_for(peak)
            )
        self._watch.follow_the_model()
        return has_freed

    def _turn_on_for(self, peak: int) -> bool:
        residency = self._residency
        coming = self._roster.gradients_to_come()
        facts = peak, residency.total + coming, residency.largest
        if not (residency.bounds.call_for_moves(*facts) and residency.turn_on(peak)):
            return False
        self._roster.make_room()
        self._models.refresh()
        return True

    def _place(self, agenda: Agenda, opening: Opening) -> None:
        residency, roster = self._residency, self._roster
        entries, machine = roster.entries(), agenda.menus.machine
        loads, start = [each.load for each in entries], agenda.start - roster.reserve
        slots = agenda.menus.slots(start, agenda.compiled)
        limit = agenda.limit._replace(rest=start + agenda.menus.outline.rest)
        whole = sum(each.bytes for each in loads)
        peak = whole + lowest_peak(slots, machine, limit.rest)
        roster.is_settled = True
        # An optimizer may have yet to make its state.
        if self._updates and not residency.bounds.call_for_moves(
            peak, whole, residency.largest
        ):
            self.fetched = 0
            return self._streamer.turn_off()
        room, passes = (
            residency.pinned + host_spare(),
            self._passes / (self._updates + 1),
        )
        # Where the weights' copies are hidden, gradients gain more by staying.
        orders = entries, sorted(entries, key=lambda e: e.load.role is Role.GRADIENT)
        how = slots, machine, limit, room, math.ceil(passes)
        found, entries = min(
            ((place([e.load for e in each], *how), each) for each in orders),
            key=lambda each: each[0].time,
        )
        self._streamer.close()
        roster.arrange(entries, found.count)
        self.fetched = found.fetched
        self._streamer.hidden_from = _hidden_from(
            found.fetched * machine.link_time, slots, opening
        )
        return None


def _hidden_from(copy: float, slots: list[Slot], opening: Opening) -> int | None:
    """Return the tokens for which a call's forward takes as long as that ``copy``."""
    steps = sum(min(each.device_time for each in slot.options) for slot in slots)
    forward = steps / STEP_OVER_FORWARD / max(len(slots), 1)
    tokens = math.prod(opening.sizes[1:-1])
    return math.ceil(tokens * copy / forward) if forward and copy else None
