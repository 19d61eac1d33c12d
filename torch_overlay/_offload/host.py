"""Offloading to pinned host memory, on one side stream."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._measure.allocator import backend
from .._measure.capacity import host_spare
from .._runtime.checksums import checksum
from .store import CopyFailed, Space


# A power of two, since PyTorch rounds pinned sizes up to one.
_SLAB = 2**28
# This many copies in each direction are compared with their sources.
_CHECKED = 4


class HostStore:
    name = "the host's memory"

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.space = Space(capacity - capacity % _SLAB)
        self._device, self._side = device, torch.cuda.Stream(device)
        self._slabs: list[Tensor] = []
        self._unchecked = {True: _CHECKED, False: _CHECKED}  # by whether they write
        # The address and the stream of each of the allocator's, as of so many changes.
        self._segments: list[tuple[int, float]] = []
        self._changes = -1, -1

    def write(self, source: Tensor, start: int) -> "_Transfer":
        return self._begin(source, start, True)

    def read(self, target: Tensor, start: int) -> "_Transfer":
        return self._begin(target, start, False)

    def _begin(self, tensor: Tensor, start: int, writes: bool) -> "_Transfer":
        pairs = list(self._pairs(tensor, start))
        # It is asked for each time, since FSDP and scripts change streams.
        current = torch.cuda.current_stream(self._device)
        # The source may be still in the making, and the target's block still in use.
        self._side.wait_event(current.record_event())
        with torch.cuda.stream(self._side):
            for own, host in pairs:
                target, source = (host, own) if writes else (own, host)
                target.copy_(source, non_blocking=True)
        is_checked = self._unchecked[writes] > 0
        self._unchecked[writes] -= is_checked
        maker = current if not writes or self._has_made(current, tensor) else None
        event, hosts = self._side.record_event(), [host for _, host in pairs]
        return _Transfer(tensor, event, maker, writes, hosts if is_checked else [])

    def _has_made(self, stream: torch.cuda.Stream, tensor: Tensor) -> bool:
        """A block that is freed goes back to the stream whose segment it lies in."""
        if backend() != "native":
            return False
        counts = torch.cuda.memory_stats_as_nested_dict(self._device)
        changes = counts["num_device_alloc"], counts["num_device_free"]
        if changes != self._changes:
            listed = (
                s
                for s in torch.cuda.memory_snapshot()
                if s["device"] == self._device.index
            )
            self._segments = sorted((s["address"], s["stream"]) for s in listed)
            self._changes = changes
        place = bisect.bisect(
            self._segments, (tensor.untyped_storage().data_ptr(), math.inf)
        )
        return place > 0 and self._segments[place - 1][1] == stream.cuda_stream

    def _pairs(self, tensor: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each piece of the tensor, with its place in a slab."""
        while len(self._slabs) * _SLAB < start + len(tensor):
            self._slabs.append(_new_slab())
        while len(tensor):
            host = self._slabs[start // _SLAB][start % _SLAB :][: len(tensor)]
            yield tensor[: len(host)], host
            tensor, start = tensor[len(host) :], start + len(host)


class _Transfer:
    def __init__(
        self, tensor: Tensor, event: Any, maker: Any, writes: bool, checked: Any
    ) -> None:
        """``maker`` is the stream that allocated the tensor, if that is known."""
        self._tensor, self._event, self._maker = tensor, event, maker
        self._writes, self._checked = writes, checked

    def finish(self) -> Tensor:
        """Streams wait for the copy, so that the host can run ahead of them."""
        if self._maker is None or self._checked:
            self._event.synchronize()
        if (maker := self._maker) is not None:
            maker.wait_event(self._event)
            current = torch.cuda.current_stream(self._tensor.device)
            if current != maker and not self._writes:
                self._tensor.record_stream(current)
                current.wait_event(self._event)
        self._event, checked, self._checked = None, self._checked, []
        pieces = self._tensor.split(list(map(len, checked))) if checked else ()
        if not all(
            checksum(a).cpu().equal(checksum(b)) for a, b in zip(pieces, checked)
        ):
            raise CopyFailed("a copy differed from its source")
        return vars(self).pop("_tensor")

    def __del__(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def _new_slab() -> Tensor:
    if host_spare() < _SLAB:  # weights may have taken the room since it was counted
        raise CopyFailed("it has run out")
    how: Any = {"dtype": torch.uint8, "device": "cpu"}
    with torch.inference_mode(False):
        try:
            return torch.empty(_SLAB, pin_memory=True, **how)
        except RuntimeError:  # as under WSL. Copies then only lose their overlap.
            pass
        try:
            return torch.empty(_SLAB, **how)
        except RuntimeError as error:
            raise CopyFailed("it has run out") from error
