"""The stores that one device may offload to, and what a byte costs there."""

import functools
import math
import os
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from .._graphs.rewrites.stopwatch import flops_meanwhile
from .._measure.capacity import host_bytes
from .files import FileStore
from .host import HostStore
from .store import Copy, CopyFailed, Full, Store


# The share of the host's free memory that may be pinned. Loaders need the rest.
HOST_SHARE = 3 / 4
_MOST_TIMED_BYTES = 2**24


class Tiers:
    """Each is made when it is first needed, and is tried before the next."""

    def __init__(
        self, device: torch.device, offload: bool | str | None, warnings: list[str]
    ) -> None:
        self._device, self._warnings = device, warnings
        self._makers: list[Callable[[], Store]] = []
        self._stores: list[Store] = []
        self._process = os.getpid()
        self._told: set[Store] = set()  # whose failure has been warned of
        self.has_the_host = offload is not False and has_own_memory(device)
        if self.has_the_host:
            self._makers.append(self._on_the_host)
        if isinstance(offload, str):
            is_staged = device.type != "cpu"
            self._makers.append(functools.partial(FileStore, offload, is_staged))
        self.exist = bool(self._makers)
        # Those from a GPU to a file pass through the host, a piece at a time.
        self.hide_copies = self.has_the_host or (self.exist and device.type == "cpu")
        self._time_per_byte: float | None = None

    @functools.cached_property
    def _host_room(self) -> int:
        return int(HOST_SHARE * host_bytes())

    @property
    def room(self) -> float:
        """The bytes that a schedule may offload. Beyond a host, only the guard does."""
        if any(not each.space.capacity for each in self._stores[:1]):
            return 0
        if self.has_the_host:
            return self._host_room
        return math.inf if self._makers else 0

    def copy(self, source: Tensor) -> Copy | None:
        """Begin a copy, or return None if no store can take it."""
        if self._process != os.getpid():  # a fork leaves a store's thread behind
            self._stores, self._process = [], os.getpid()
        for place in range(len(self._makers)):
            try:
                if place == len(self._stores):
                    self._stores.append(self._makers[place]())
            except OSError as error:
                self._makers.pop()
                self._warnings.append(f"nothing is offloaded to files: {error}.")
                return None
            try:
                return Copy(self._stores[place], source)
            except CopyFailed as cause:
                if place == len(self._makers) - 1 or not isinstance(cause, Full):
                    self.note_failure(self._stores[place], cause)
        return None

    def note_failure(self, store: Store, cause: CopyFailed) -> None:
        """After a fault the store takes no more, so that it is not met in each step."""
        if isinstance(cause, Full) and store in self._told:
            return
        self._told.add(store)
        if not isinstance(cause, Full):
            store.space.capacity = 0
        self._warnings.append(
            f"offloading to {store.name} stopped, since {cause}. Saved tensors are "
            "recomputed or kept instead."
        )

    def time_per_byte(self, spare: int) -> float:
        """Return that of a copy out and back. Measuring it takes ``spare`` bytes."""
        if self._time_per_byte is None:
            size = min(max(spare, 2**12), _MOST_TIMED_BYTES)
            try:
                trip = functools.partial(self._round_trip, size)
                self._time_per_byte = flops_meanwhile(trip, self._device) / size
            except CopyFailed:
                self._time_per_byte = math.inf
        return self._time_per_byte

    def _round_trip(self, size: int) -> None:
        source = torch.zeros(size, dtype=torch.uint8, device=self._device)
        if (copy := self.copy(source)) is None:
            raise CopyFailed
        del source
        copy.finish_writing()
        copy.fetch()

    def _on_the_host(self) -> Store:
        return HostStore(self._device, self._host_room)


def has_own_memory(device: torch.device) -> bool:
    """Only under Linux is it known how much of the host's memory may be taken."""
    if device.type != "cuda" or sys.platform != "linux":
        return False
    return not torch.cuda.get_device_properties(device).is_integrated
