"""What one GPU holds of a model, and moving that to the host and back for good."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Container, Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

from .._measure.capacity import card_bytes, host_spare, limit_in_bytes
from .._measure.census import parts_of
from .._report import host_use as words
from .._runtime.callbacks import aside
from .._runtime.interrupts import uninterrupted
from .._schedule.placement import Bounds, Role
from .movable import Link, Movable, Place
from .pinned import CannotPin, Pinned, why_unmappable


# A smaller storage is not worth a copy, and would waste too much of its last page.
LEAST_BYTES = 2**17
_ON_THE_DEVICE = frozenset(Place) - {Place.HOST}


class Residency:
    """It outlasts ``revert()``, as resting storages do."""

    def __init__(
        self,
        device: torch.device,
        fixed: Container[object],
        warn: Callable[[str], None],
    ) -> None:
        """The addresses of the ``fixed`` storages are known outside PyTorch."""
        self.device, self._fixed, self._warn = device, fixed, warn
        self.lock = threading.RLock()
        self.movables: dict[int, Movable] = {}  # by their storages' ids, oldest first
        self.is_on = False  # so the scheduler sets room aside for the model
        self.is_closed = False  # nothing more may move for good
        self.has_failed = False  # a check of a copy, so nothing is fetched either
        self.total = self.on_device = self.pinned = self.largest = 0  # bytes
        # Those of gradients that were cleared, by their size.
        self._spare_homes = collections.defaultdict[int, list[Pinned]](list)
        self._refusal = ""

    def configure(self, limit: int | str) -> None:
        size, card = limit_in_bytes(limit, self.device), card_bytes(self.device)
        self.bounds, self._refusal = Bounds(min(size, card), card), ""
        self.has_failed = False
        vars(self).pop("link", None)  # a new one checks its first copies
        self.largest = max((e.bytes for e in list(self.movables.values())), default=0)
        self.usable = self.bounds.limit  # less what the allocator is seen to waste

    @functools.cached_property
    def link(self) -> Link:
        return Link(self.device)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with (
            self.lock,
            torch._C._InferenceMode(False),
            aside(),
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
        ):
            yield

    def live(self) -> int:
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        return statistics["allocated_bytes"]["all"]["current"]

    def room(self) -> int:
        """Return what the limit leaves for the model."""
        return self.bounds.limit - self.live() + self.on_device

    def is_too_large(self, peak: int) -> bool:
        return self.bounds.call_for_moves(peak, self.total, self.largest)

    @property
    def can_turn_on(self) -> bool:
        return not (self.is_closed or why_unmappable(self.device))

    def turn_on(self, need: int) -> bool:
        """Return False, with a warning, if nothing can rest on the host."""
        if not (self.is_on or self.is_closed):
            if why := why_unmappable(self.device):
                self.is_closed = True
                self._warn(words.cannot_rest(why, need, self.bounds.limit))
            self.is_on = not why
        return self.is_on

    def of(self, tensor: Tensor | None, role: Role) -> list[Movable]:
        """Return those that hold its data, which now have this role."""
        found: list[Movable] = []
        for part in parts_of(tensor, self.device):
            # A piece of a larger buffer is the business of whatever made that.
            if 2 * part.nbytes >= (storage := part.untyped_storage()).nbytes():
                found += filter(None, [self.add(storage, role)])
        return found

    def add(self, storage: UntypedStorage, role: Role) -> Movable | None:
        if (found := self.movables.get(id(storage))) is None:
            if (size := storage.nbytes()) < LEAST_BYTES or not storage.resizable():
                return None
            found = self.movables[id(storage)] = Movable(storage, role, self._forget)
            self.total, self.on_device = self.total + size, self.on_device + size
            self.largest = max(self.largest, size)
        if role is not Role.LOOSE:
            found.role = role
        return found

    @contextlib.contextmanager
    def moving(self, each: Movable) -> Iterator[None]:
        """Keep the totals true. A copy that fails its check leaves all where it is."""
        held, was_here, had_home = (
            each.storage(),
            each.place in _ON_THE_DEVICE,
            bool(each.home),
        )
        try:
            with uninterrupted():
                yield
        except CannotPin as cause:
            self.is_closed = self.has_failed = True
            self._refuse(str(cause), each.bytes)
        finally:
            self.on_device += each.bytes * ((each.place in _ON_THE_DEVICE) - was_here)
            self.pinned += each.bytes * (bool(each.home) - had_home)
            del held

    def may_move(self, each: Movable) -> bool:
        storage = each.storage()
        if (
            self.is_closed
            or self.has_failed
            or storage is None
            or storage.nbytes() != each.bytes
        ):
            return False
        return storage not in self._fixed

    def begin_leaving(self, each: Movable) -> bool:
        """Return False if it must stay on the device."""
        if each.place is not Place.DEVICE or not self.may_move(each):
            return False
        if (home := self._home_for(each)) is not None:
            with self.moving(each):
                each.begin_leaving(self.link, home)
        return home is not None

    def send_off(self, leaving: Iterable[Movable]) -> int:
        """Have these rest, and return the bytes that have left."""
        before = self.on_device
        for each in (each for each in leaving if each.place is Place.DEVICE):
            torch.cuda.synchronize(self.device)  # another stream may be at work on it
            if self.begin_leaving(each):
                with self.moving(each):
                    each.finish_leaving(self.link, waits=True)
        return before - self.on_device

    def bring_back(self, each: Movable, must: bool = False) -> None:
        if each.place is Place.DEVICE or not (must or self.may_move(each)):
            return
        with self.moving(each), contextlib.suppress(torch.OutOfMemoryError):
            if each.place is Place.HOST:
                each.begin_fetching(self.link)
            if each.place is Place.ARRIVING:
                each.finish_fetching(self.link)
            each.stay()

    def drop_spare_homes(self) -> None:
        self.pinned -= sum(size * len(own) for size, own in self._spare_homes.items())
        self._spare_homes.clear()

    def _home_for(self, each: Movable) -> Pinned | None:
        if spare := self._spare_homes.get(each.bytes):
            self.pinned -= each.bytes
            return spare.pop()
        if each.bytes > host_spare():
            self._refuse("the host has no more memory to spare", each.bytes)
            return None
        try:
            return Pinned(each.bytes, self.device)
        except CannotPin as cause:
            self._refuse(str(cause), each.bytes)
            return None

    def _refuse(self, cause: str, size: int) -> None:
        if cause != self._refusal:
            self._refusal = cause
            facts = size, self.pinned, host_spare(), self.on_device, self.bounds.limit
            self._warn(words.stays_on_the_device(cause, *facts))

    def _forget(self, each: Movable) -> None:
        del self.movables[each.key]
        self.total -= each.bytes
        self.on_device -= each.bytes * (each.place in _ON_THE_DEVICE)
        if each.home is not None and each.role is Role.GRADIENT:
            self._spare_homes[each.bytes].append(each.home)
        elif each.home is not None:
            self.pinned -= each.bytes
        if each.role is Role.TRAINED:  # its model may be going
            self.drop_spare_homes()
        each.stay()
