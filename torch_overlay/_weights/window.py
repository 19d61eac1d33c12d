"""The resting storages that are on the device for now: one group, and the next."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .movable import Movable, Place
from .residency import Residency


# Each storage, with the tensors whose versions would show a write to it.
Group = Mapping[Movable, Sequence[Tensor]]


class Window:
    """Call its methods while the residency is ``working``."""

    def __init__(self, residency: Residency, free: Callable[[int], int]) -> None:
        """``free`` sends off that many bytes of what had been staying."""
        self._residency, self._free = residency, free
        self._open: dict[Movable, None] = {}  # arriving, fetched or leaving

    def move_to(self, now: Group, then: Group, bound: int) -> None:
        """Fetch ``now`` and begin on ``then``, as far as the bound allows."""
        self._close([e for e in self._open if e not in now and e not in then])
        away = sum(e.bytes for e in {**now, **then} if e.place is Place.HOST)
        room = bound - self._residency.live() if away else 0
        if away > room:
            room += self.finish_leaving()
        if (needed := sum(e.bytes for e in now if e.place is Place.HOST)) > max(
            room, 0
        ):
            room += self._free(needed - room)
        room = self._begin(now, room)
        self._finish(now)
        self._begin(then, room)

    def send_off(self, each: Movable) -> None:
        """It leaves for good, behind the next group's kernels."""
        if self._residency.begin_leaving(each):
            self._open[each] = None

    def close(self) -> None:
        self._close(list(self._open))
        self.finish_leaving()

    def close_for(self, each: Movable) -> None:
        for _ in range(2):
            self._close([each] if each in self._open else [])

    def finish_leaving(self) -> int:
        before = self._residency.on_device
        self._close([each for each in self._open if each.place is Place.LEAVING])
        return before - self._residency.on_device

    def distrust_arrivals(self) -> None:
        for each in self._open:
            if each.place is Place.ARRIVING:
                each.note_write()

    @contextlib.contextmanager
    def widened(self, group: Group, bound: int) -> Iterator[None]:
        """Meanwhile, it has these too."""
        residency = self._residency
        with residency.working():
            new = [each for each in group if each.place is Place.HOST]
            self._begin(group, bound - residency.live() if new else 0)
            self._finish(group)
        try:
            yield
        finally:
            with residency.working():
                self._close([each for each in new if each in self._open])

    def _begin(self, group: Group, room: int) -> int:
        """What finds no room is read in place. Return the room that is left."""
        residency = self._residency
        for each, owners in group.items():
            if (
                each.place is Place.HOST
                and each.bytes <= room
                and not residency.has_failed
            ):
                with (
                    residency.moving(each),
                    contextlib.suppress(torch.OutOfMemoryError),
                ):
                    each.begin_fetching(residency.link, owners)
                    self._open[each], room = None, room - each.bytes
        return room

    def _finish(self, group: Iterable[Movable]) -> None:
        residency = self._residency
        for each in group:
            if each.place is Place.ARRIVING:
                with residency.moving(each):
                    finish = (
                        each.abandon_the_fetch
                        if residency.has_failed
                        else each.finish_fetching
                    )
                    finish(residency.link)
            elif each.place is Place.LEAVING:
                each.turn_back(residency.link)

    def _close(self, closing: Iterable[Movable]) -> None:
        """Take each one step towards the host."""
        residency = self._residency
        for each in closing:
            with residency.moving(each):
                if each.place is Place.LEAVING:
                    each.finish_leaving(residency.link)
                elif each.place is Place.ARRIVING:
                    each.abandon_the_fetch(residency.link)
                elif each.place is Place.FETCHED:
                    each.release(residency.link)
            if each.place is not Place.LEAVING:
                del self._open[each]
