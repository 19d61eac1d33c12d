"""What every place to offload to has: a space of bytes, and copies to and from it."""

import bisect
import weakref
from collections import deque
from typing import Any, Protocol

import torch
from torch import Tensor


_ALIGNMENT = 512


class CopyFailed(RuntimeError):
    """Says why."""


class Full(CopyFailed):
    """The store may take other tensors later."""


class Transfer(Protocol):
    """A copy that is under way. Its tensor lives at least until it is done."""

    def finish(self) -> Tensor:
        """Give up the device's tensor, or raise ``CopyFailed``."""


class Store(Protocol):
    """Its transfers run in order, so a freed extent can be written to at once."""

    name: str
    space: "Space"

    def write(self, source: Tensor, start: int) -> Transfer:
        """The tensor is flat, and of bytes. Raises ``CopyFailed``."""

    def read(self, target: Tensor, start: int) -> Transfer: ...


class Space:
    """A first-fit allocator of extents. A pass frees them all, so it stays compact."""

    def __init__(self, capacity: float) -> None:
        self.capacity, self.end = capacity, 0
        self._free: list[tuple[int, int]] = []  # each start and stop, in order
        self._returned: deque[tuple[int, int]] = deque()  # from any thread

    def take(self, size: int, owner: Any) -> int | None:
        """Return the start of an extent that lasts as long as its owner."""
        size += -size % _ALIGNMENT
        while self._returned:
            self._merge(*self._returned.pop())
        fitting = (n for n, (a, b) in enumerate(self._free) if b - a >= size)
        if self.capacity and (place := next(fitting, None)) is not None:
            start, stop = self._free[place]
            self._free[place] = start + size, stop
            if start + size == stop:
                del self._free[place]
        elif self.end + size <= self.capacity:
            start, self.end = self.end, self.end + size
        else:
            return None
        weakref.finalize(owner, self._returned.append, (start, start + size))
        return start

    def _merge(self, start: int, stop: int) -> None:
        free, place = self._free, bisect.bisect(self._free, (start, stop))
        if place < len(free) and free[place][0] == stop:
            stop = free.pop(place)[1]
        if place and free[place - 1][1] == start:
            start = free.pop(place := place - 1)[0]
        if stop == self.end:
            self.end = start
        else:
            free.insert(place, (start, stop))


class Copy:
    """One storage's bytes in a store."""

    def __init__(self, store: Store, source: Tensor) -> None:
        if (start := store.space.take(len(source), self)) is None:
            raise Full("it is full")
        self.store, self._start = store, start
        self._size, self._device = len(source), source.device
        self._writing: Transfer | None = store.write(source, start)
        self._reading: Transfer | None = None

    @property
    def is_writing(self) -> bool:
        """It holds its source meanwhile."""
        return self._writing is not None

    @property
    def is_fetching(self) -> bool:
        return self._reading is not None

    def finish_writing(self) -> None:
        if self._writing is not None:
            self._writing.finish()
            self._writing = None

    def begin_fetching(self) -> None:
        if self._reading is None:
            target = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            self._reading = self.store.read(target, self._start)

    def fetch(self) -> Tensor:
        try:
            self.begin_fetching()
            assert self._reading is not None
            return self._reading.finish()
        except CopyFailed as cause:
            raise RuntimeError(
                "torch_overlay: a saved tensor could not be read back from "
                f"{self.store.name}, since {cause}. This backward cannot go on."
            ) from cause
        finally:
            self._reading = None
