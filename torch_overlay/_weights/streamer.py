"""Fetching one GPU's resting weights ahead of the modules that read them."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor, UntypedStorage

from .._report.host_use import HostUse
from .._schedule.placement import Role
from .movable import Movable, Place
from .residency import Residency
from .roster import Roster
from .units import Called, Unit
from .window import Group, Window


# While loading, the model may take this share of the room before more of it leaves.
_LOADING_SHARE = 1 / 2
# The next weight, with its copy in another type, is taken to need so many of the
# largest so far. That is capped at a share of the card.
_LOADING_COPIES, _MOST_FOR_LOADING = 2, 1 / 4


class Streamer:
    def __init__(self, residency: Residency, called: Called) -> None:
        self.residency, self.roster = residency, Roster(residency, called)
        self.window = Window(residency, self.roster.free)
        self._current: Unit | None = None
        self._head: Unit | None = None  # from the last block until any other
        self._is_backward = False
        self._most = 0  # of the movable bytes so far
        self.hidden_from: int | None = None
        self.is_loading = False  # it is on for that, and no module has run since

    def restart(self, limit: int | str) -> None:
        self.close()
        self.residency.configure(limit)
        self._most, self.hidden_from = 0, None
        self.is_loading, self.roster.looks_ahead = self.residency.is_on, True

    def note_growth(self) -> None:
        """Call it after a storage was added, which may be one of many to come."""
        residency = self.residency
        if residency.total <= self._most and not self.is_loading:
            # It stands for another, as in a cast. A placement may have filled the room.
            if residency.is_on and residency.live() > residency.usable:
                self.keep_little(True)
            return
        self._most, card = residency.total, residency.bounds.card
        margin = int(min(_LOADING_COPIES * residency.largest, _MOST_FOR_LOADING * card))
        is_full = residency.live() + margin > card
        if not residency.is_on:
            is_due = is_full or residency.is_too_large(residency.live())
            self.is_loading = is_full = is_due and residency.turn_on(residency.total)
        if residency.is_on:
            self.keep_little(is_full)

    def keep_little(self, is_due: bool = False) -> None:
        """The model is growing, by an amount that nothing shows."""
        self.roster.is_settled, residency = False, self.residency
        if is_due or residency.on_device > _LOADING_SHARE * residency.room():
            self.roster.make_room()

    def finish_loading(self) -> None:
        """A model that fits after all, as after a cast, has nothing moved."""
        self.is_loading, residency = False, self.residency
        self._most = residency.total
        if residency.is_too_large(self.bytes_if_all_stayed()):
            self.roster.make_room()
        else:
            self.turn_off()

    def before_a_first_call(self) -> None:
        """Turn on now for what the card surely cannot hold, so that it is known."""
        if self.is_loading:
            self.finish_loading()
        residency, card = self.residency, self.residency.bounds.card
        if residency.is_on or (live := residency.live()) + residency.total <= card:
            return
        peak = live + self.roster.gradients_to_come()
        if peak > card and residency.turn_on(peak):
            self.roster.make_room()

    def bytes_if_all_stayed(self) -> int:
        return self.residency.live() - self.residency.on_device + self.residency.total

    def bring_back_if_it_fits(self) -> None:
        self.close()
        if (
            self.residency.is_on
            and self.bytes_if_all_stayed() < self.residency.bounds.card
        ):
            self.turn_off()

    def turn_off(self) -> None:
        self.close()
        self.roster.arrange(self.roster.entries(), 0)
        self.residency.is_on = self.residency.pinned > 0

    def enter(self, unit: Unit, is_backward: bool, has_grad: bool) -> None:
        earlier, was_backward = self._current, self._is_backward
        if unit is earlier and is_backward is was_backward:
            return
        now = self._group(unit, is_backward)
        if not (now or unit.is_a_block or unit.is_the_head):
            return
        self._current, self._is_backward = unit, is_backward
        is_onward = not (is_backward or was_backward)
        if earlier and earlier.model == unit.model and is_onward:
            _note_order(earlier, unit, has_grad)
        if unit.is_a_block or unit.is_the_head or is_backward:
            self._head = unit if unit.is_the_head else None
        # After a head comes the backward of the block before it.
        turns = is_backward or (unit.is_the_head and has_grad)
        following = unit.before if turns else unit.after
        then = self._group(following if self.roster.looks_ahead else None, turns)
        if self._head not in (None, unit):  # the loss may yet read it
            then = {**self._group(self._head, False), **then}
        # Where there is a backward, the scheduler keeps the limit.
        is_watched, residency = is_backward or has_grad, self.residency
        self.window.move_to(
            now, then, residency.bounds.card if is_watched else residency.usable
        )
        if earlier is not None and is_backward:
            self._send_off_gradients(earlier.weights())

    def close(self) -> None:
        self._current = self._head = None
        self.window.close()

    def backward_ended(self) -> None:
        self._send_off_gradients(None)
        self.close()
        self.residency.drop_spare_homes()

    def fetching(self, storages: Iterable[UntypedStorage | None]) -> Any:
        """Return a context in which these are on the device."""
        found = (self.residency.movables.get(id(each)) for each in storages)
        away = {e: () for e in found if e and e.place in (Place.HOST, Place.ARRIVING)}
        if not away:
            return contextlib.nullcontext()
        return self.window.widened(away, self.residency.bounds.card)

    def record(self) -> HostUse | None:
        found = self.roster.resting_bytes()
        found[Role.STATE] += found.pop(Role.LOOSE, 0)
        sizes = [found[each] for each in Role if each is not Role.LOOSE]
        return HostUse(*sizes, self.hidden_from) or None  # type: ignore[call-arg, arg-type]

    def _group(self, unit: Unit | None, has_gradients: bool) -> Group:
        group: dict[Movable, list[Tensor]] = {}
        for weight in unit.weights() if unit else ():
            for each in self.roster.add(weight):
                group.setdefault(each, []).append(weight)
            if has_gradients and weight.requires_grad:
                for each in self.roster.gradient_of(weight):
                    group[each] = [weight.grad]  # type: ignore[list-item]
        return group

    def _send_off_gradients(self, weights: Iterable[Tensor] | None) -> None:
        for each in self.roster.leaving_gradients(weights):
            self.window.send_off(each)


def _note_order(earlier: Unit, later: Unit, has_grad: bool) -> None:
    """After a head a model starts again at once only as it generates."""
    if earlier.is_the_head:
        earlier.after = earlier.after if has_grad else later
    elif earlier.head is None and not later.is_the_head:
        earlier.after, later.before = later, earlier
