"""Offloading to pinned host memory, on one side stream."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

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
        reader = None if writes else current
        event = self._side.record_event()
        return _Transfer(tensor, event, reader, pairs if is_checked else [])

    def _pairs(self, tensor: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each piece of the tensor, with its place in a slab."""
        while len(self._slabs) * _SLAB < start + len(tensor):
            self._slabs.append(_new_slab())
        while len(tensor):
            host = self._slabs[start // _SLAB][start % _SLAB :][: len(tensor)]
            yield tensor[: len(host)], host
            tensor, start = tensor[len(host) :], start + len(host)


class _Transfer:
    def __init__(self, tensor: Tensor, event: Any, reader: Any, checked: Any) -> None:
        """``reader`` is the stream that allocated a target."""
        self._tensor, self._event = tensor, event
        self._reader, self._checked = reader, checked

    def finish(self) -> Tensor:
        if self._reader is None or self._checked:
            # A freed source goes back to the stream that made it, which is not known.
            self._event.synchronize()
        if (maker := self._reader) is not None:
            current = torch.cuda.current_stream(self._tensor.device)
            current.wait_event(self._event)
            if current != maker:
                self._tensor.record_stream(current)
                maker.wait_event(self._event)
        self._event, checked, self._checked = None, self._checked, []
        if not all(checksum(own).cpu().equal(checksum(host)) for own, host in checked):
            raise CopyFailed("a copy differed from its source")
        return vars(self).pop("_tensor")

    def __del__(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def _new_slab() -> Tensor:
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
