"""One storage that may rest on the host, and the copies that move it.

NOTE [Resting storages]
A storage keeps its identity, and only the memory under it is swapped. That memory
always has the current values, so a read that nobody foresaw is slow and right.

- A device copy is marked copy-on-write, and so shows whether anything wrote to it. One
  that was written to is copied back before it is freed.
- The host's memory cannot be marked. So a copy that is on its way is thrown away if a
  version has moved, or if ``note_write`` was called.
- Kernels wait for copies on their own stream, so that the host can run ahead.
"""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import _is_cow_tensor  # type: ignore[attr-defined]

from .._runtime.checksums import checksum
from .._schedule.placement import Role
from .pinned import CannotPin, Pinned


# This many copies in each direction are compared with their sources.
_CHECKED = 4


class Place(enum.Enum):
    DEVICE = "it has no memory on the host"
    LEAVING = "on the device, while it is copied to the host"
    HOST = "in mapped memory"
    ARRIVING = "in mapped memory, while it is copied to the device"
    FETCHED = "on the device for a while"


class Link:
    """A stream for each direction, since both can run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = {
            True: torch.cuda.Stream(device),
            False: torch.cuda.Stream(device),
        }
        self._unchecked = {True: _CHECKED, False: _CHECKED}

    def copy(self, target: Tensor, source: Tensor) -> "_Copy":
        side, current = self._streams[target.is_cuda], self.current
        # The source may be still in the making, and the target's block still in use.
        side.wait_event(current.record_event())
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        return _Copy(side.record_event(), current)

    @property
    def current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def is_due_for_a_check(self, is_to_device: bool) -> bool:
        self._unchecked[is_to_device] -= 1
        return self._unchecked[is_to_device] >= 0


class _Copy:
    def __init__(self, event: Any, stream: torch.cuda.Stream) -> None:
        self.event, self.stream = event, stream

    def finish(self, current: torch.cuda.Stream) -> None:
        """A freed block goes back to the stream that began the copy."""
        current.wait_event(self.event)
        if current != self.stream:
            self.stream.wait_event(self.event)


class Movable:
    """Call its methods where no mode sees them."""

    def __init__(
        self, storage: UntypedStorage, role: Role, on_death: Callable[["Movable"], None]
    ) -> None:
        self.key, self.bytes, self.role = id(storage), storage.nbytes(), role
        known = weakref.ref(self)
        self.storage = weakref.ref(storage, lambda _: on_death(known()))  # type: ignore[arg-type]
        self.place = Place.DEVICE
        self.home: Pinned | None = None
        self.is_written = False  # since its home had the same values
        self._other: Any = None  # a storage with the memory that is not under its own
        self._copy: Any = None  # the latest
        self._held: UntypedStorage | None = None  # so that it outlives that copy
        self._versions: Sequence[tuple[Tensor, int]] = ()

    @property
    def is_marked(self) -> bool:
        return _is_cow_tensor(_flat(self.storage()))

    def note_write(self) -> None:
        self.is_written |= self.place not in (Place.DEVICE, Place.HOST)

    def begin_leaving(self, link: Link, home: Pinned | None = None) -> None:
        if home is not None:
            self.home, self._other = home, home.mapped()
        assert self.home is not None
        self._held = self.storage()
        self._copy = link.copy(self.home.bytes, flat := _flat(self._held))
        torch._lazy_clone(flat)
        self.place, self.is_written = Place.LEAVING, False

    def finish_leaving(self, link: Link, waits: bool = False) -> None:
        """The host ``waits`` for memory that any stream may have allocated."""
        if self.is_written or not self.is_marked:
            self.begin_leaving(link)
        self._copy.finish(link.current)
        if waits:
            self._copy.event.synchronize()
        if link.is_due_for_a_check(False) and not _are_alike(self._held, self._other):
            self.stay()
            raise CannotPin("a copy in mapped memory differed from its source")
        self._go_home()

    def begin_fetching(self, link: Link, owners: Sequence[Tensor] = ()) -> None:
        assert self.home is not None and (storage := self.storage()) is not None
        target = torch.empty(self.bytes, dtype=torch.uint8, device=storage.device)
        self._copy = link.copy(target, self.home.bytes)
        self._other, self._held = target.untyped_storage(), storage
        self._versions = [(e, e._version) for e in owners if not e.is_inference()]
        self.place, self.is_written = Place.ARRIVING, False

    def finish_fetching(self, link: Link) -> None:
        assert self.home is not None and (storage := self._held) is not None
        if self.is_written or any(e._version != was for e, was in self._versions):
            self._copy = link.copy(_flat(self._other), self.home.bytes)
        self._copy.finish(link.current)
        if link.is_due_for_a_check(True) and not _are_alike(storage, self._other):
            self.abandon_the_fetch(link)
            raise CannotPin("a fetched copy differed from its source")
        storage._swap_data_ptr_(self._other)  # type: ignore[attr-defined]
        torch._lazy_clone(_flat(storage))
        self.place, self.is_written = Place.FETCHED, False
        self._held, self._versions = None, ()

    def abandon_the_fetch(self, link: Link) -> None:
        self._copy.finish(link.current)
        self.place, self.is_written = Place.HOST, False
        self._other, self._held, self._versions = None, None, ()

    def release(self, link: Link) -> None:
        """Free a fetched copy, or begin to copy it back."""
        if self.is_written or not self.is_marked:
            return self.begin_leaving(link)
        if (current := link.current) != self._copy.stream:
            self._copy.stream.wait_stream(current)
        return self._go_home()

    def turn_back(self, link: Link) -> None:
        """It was leaving, and is wanted again."""
        self._copy.finish(link.current)
        self.place, self._held = Place.FETCHED, None

    def stay(self) -> None:
        """Give up the host's memory. Its values are on the device."""
        if (storage := self.storage()) is not None:
            storage.data_ptr()  # it ends the mark
        self.place, self.is_written = Place.DEVICE, False
        self.home = self._other = self._held = None

    def _go_home(self) -> None:
        self.storage()._swap_data_ptr_(self._other)  # type: ignore[union-attr]
        self.place, self._other, self._held = Place.HOST, None, None


def _flat(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _are_alike(*storages: Any) -> bool:
    one, other = (checksum(_flat(each)) for each in storages)
    return one.equal(other)
