"""One storage that calls hold for their backwards, and taking it off the device.

It leaves only if nothing else holds it, so nothing can write to it while it is away.
"""

import contextlib
import ctypes
import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import TensorWeakRef

from .._runtime.checksums import checksum
from .store import Copy, CopyFailed


class Holder(Protocol):
    """A saved tensor, or an input that a replay starts from."""

    tensor: Any

    @property
    def is_current(self) -> bool:
        """False if the tensor was written to since it was taken."""

    def leave(self) -> None: ...

    def come_back(self, tensor: Tensor) -> None: ...


class Origin(NamedTuple):
    """The call that made a tensor, by a weak reference, and which result it was."""

    maker: Any
    token: Any


class _Entry(NamedTuple):
    call: Any  # both are weak references
    holder: Any
    is_input: bool


class Stored:
    """The calls that hold the storage hold this too."""

    def __init__(self, storage: UntypedStorage, order: int) -> None:
        self.storage, self.bytes = weakref.ref(storage), storage.nbytes()
        self.order = order
        self.origin: Origin | None = None
        self.copy: Copy | None = None  # may be begun ahead of need
        self.checksum: Tensor | None = None  # of what a span must make again
        self._compared: Any = None  # the view that it is of
        self._entries: dict[int, _Entry] = {}
        # While it is away: the holders with their views, and the calls that count it.
        self._views: list[tuple[Any, Any]] = []
        self._owners: list[Any] = []
        self._was_needed = False

    @property
    def is_away(self) -> bool:
        return bool(self._views)

    @property
    def is_gone(self) -> bool:
        """True if it must be made again."""
        return self.is_away and self.copy is None

    @property
    def is_an_absent_input(self) -> bool:
        """A pass with no spans would hold it, and no block counts it as its own."""
        is_owned = any((c := e()) and not c.is_between_blocks for e in self._owners)
        return self._was_needed and not is_owned

    @property
    def maker(self) -> Any:
        return None if self.origin is None else self.origin.maker()

    @property
    def calls(self) -> list[Any]:
        found = (each.call() for each in self._entries.values() if each.holder())
        return [each for each in dict.fromkeys(found) if each is not None]

    @property
    def is_needed(self) -> bool:
        """False if only the code between two blocks would read it, to run again."""
        return any(entry.call().needs(holder) for entry, holder in self._present())

    def add(self, call: Any, holder: Holder, is_input: bool) -> None:
        entry = _Entry(weakref.ref(call), weakref.ref(holder), is_input)
        self._entries[id(holder)] = entry

    def is_input_of(self, call: Any) -> bool:
        return any(e.is_input and e.call() is call for e in self._entries.values())

    def is_only_saved_by(self, call: Any) -> bool:
        return all(e.call() is call and not e.is_input for e in self._entries.values())

    def bytes_if_ours(self) -> Tensor | None:
        """Return a flat view, unless the script holds it too or has written to it."""
        storage, holders = self.storage(), [each for _, each in self._present()]
        if storage is None or not holders or storage.nbytes() != self.bytes:
            return None
        if not all(each.is_current for each in holders):
            return None
        # A holder may have the script's own tensor. With aliases, each counts once.
        earlier = [TensorWeakRef(each.tensor) for each in holders]
        for each in holders:
            each.tensor = each.tensor.detach()
        others = _use_count(storage) - len(holders) - 1
        for each, known in zip(holders, earlier):
            if (tensor := known()) is not None:
                each.tensor = tensor
        if others > (self.copy is not None and self.copy.is_writing):
            return None
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def sums_of(self, tensor: Tensor) -> Tensor:
        """Return the checksum of what calls read of it. Other bytes may be unset."""
        if self._compared is None:
            own = max(
                (holder.tensor for _, holder in self._present()), key=Tensor.numel
            )
            self._compared = own.dtype, own.storage_offset(), own.shape, own.stride()
        dtype, *layout = self._compared
        empty = torch.empty(0, dtype=dtype, device=tensor.device)
        return checksum(empty.set_(tensor.untyped_storage(), *layout))

    def discard_the_copy(self) -> None:
        """A write that is under way would keep the storage alive, so it is awaited."""
        copy, self.copy = self.copy, None
        if copy is not None:
            with contextlib.suppress(CopyFailed):
                copy.finish_writing()

    def leave(self) -> None:
        present, self._was_needed = self._present(), self.is_needed
        for entry, holder in present:
            own = holder.tensor
            view = own.dtype, own.storage_offset(), own.shape, own.stride()
            self._views.append((entry.holder, view))
            holder.leave()
        self._owners = [*dict.fromkeys(e.call for e, _ in present if not e.is_input)]
        for known in self._owners:
            known().note_away(self.bytes)

    def come_back(self, storage: UntypedStorage) -> None:
        views, self._views, self.copy = self._views, [], None
        self.storage = weakref.ref(storage)
        for known, (dtype, *layout) in views:
            if (holder := known()) is not None:
                with torch.inference_mode(False):  # it needs a version
                    empty = torch.empty(0, dtype=dtype, device=storage.device)
                    holder.come_back(empty.set_(storage, *layout))
        for known in self._owners:
            if (call := known()) is not None:
                call.note_away(-self.bytes)

    def _present(self) -> list[tuple[_Entry, Any]]:
        storage = self.storage()
        return [
            (entry, holder)
            for entry in self._entries.values()
            if (holder := entry.holder()) is not None and entry.call() is not None
            if holder.tensor is not None and holder.tensor.untyped_storage() is storage
        ]


def _use_count(storage: UntypedStorage) -> int:
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(storage._cdata)
    # CPU builds of 2.6 and 2.7 lack it. There the count follows the vtable's pointer.
    address = storage._cdata + ctypes.sizeof(ctypes.c_void_p)
    return ctypes.c_uint32.from_address(address).value
