"""Offloading what a schedule says, while the next call runs."""

import weakref
from typing import NamedTuple

from .._runtime.callbacks import aside
from .stash import Stash
from .stored import Owner, Stored


class _Order(NamedTuple):
    call: weakref.ref[Owner]
    bytes: int
    is_hidden: bool


class Courier:
    def __init__(self, stash: Stash) -> None:
        self._stash = stash
        self._order: _Order | None = None
        self._copying: list[weakref.ref[Stored]] = []

    def order(self, call: Owner, size: int, is_hidden: bool) -> None:
        """Its copies begin with the next part, once the script lets go of its input."""
        self._order = _Order(weakref.ref(call), size, is_hidden)

    def cancel(self) -> None:
        self._order = None

    def begin(self) -> int:
        """Return the bytes that have left already."""
        order, self._order = self._order, None
        if order is None or (call := order.call()) is None:
            return 0
        room = order.bytes
        with aside():
            self._stash.learn_of([call])
            for each in sorted(call.stored or (), key=lambda each: -each.bytes):
                is_wanted = each.bytes <= room and not each.is_away
                if is_wanted and self._stash.begin_a_copy(each):
                    room -= each.bytes
                    self._copying.append(weakref.ref(each))
        return 0 if order.is_hidden else self.finish()

    def finish(self) -> int:
        """Free the sources of the copies that were begun, and return their bytes."""
        if not self._copying:
            return 0
        copying, self._copying = [known() for known in self._copying], []
        with aside():
            present = (e for e in copying if e and e.copy and not e.is_away)
            return sum(
                map(self._stash.finish, filter(self._stash.begin_a_copy, present))
            )
