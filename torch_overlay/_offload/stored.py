"""One storage that calls hold for their backwards, and taking it off the device.

It leaves only if nothing else holds it, so nothing can write to it while it is away.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import TensorWeakRef

from .._runtime.checksums import checksum
from .._runtime.storages import use_count
from .store import Copy, CopyFailed


class Holder(Protocol):
    """A saved tensor, or an input that a replay starts from."""

    tensor: Tensor  # None while it is away

    @property
    def is_current(self) -> bool:
        """False if the tensor was written to since it was taken."""

    def leave(self) -> None: ...

    def come_back(self, tensor: Tensor) -> None: ...


class Owner(Protocol):
    """A call, as far as it holds storages."""

    stored: "list[Stored] | None"  # None until the stash learns of it
    is_between_blocks: bool

    def holders(self) -> "Iterator[tuple[Holder, bool, Origin | None]]":
        """Yield each holder whose tensor may leave, if it is an input, and whose."""

    def needs(self, holder: Holder) -> bool:
        """Say whether its own backward needs the tensor."""

    def note_away(self, size: int) -> None: ...


class Origin(NamedTuple):
    """The call that made a tensor, by a weak reference, and which result it was."""

    maker: weakref.ref[Owner]
    token: object


class _Entry(NamedTuple):
    call: weakref.ref[Owner]
    holder: weakref.ref[Holder]
    is_input: bool


class _Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        offset = int(tensor.storage_offset())
        return cls(tensor.dtype, offset, tensor.shape, tensor.stride())

    def over(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Stored:
    """The calls that hold the storage hold this too."""

    def __init__(self, storage: UntypedStorage, order: int) -> None:
        self.storage, self.bytes = weakref.ref(storage), storage.nbytes()
        self.order = order
        self.origin: Origin | None = None
        self.copy: Copy | None = None  # may be begun ahead of need
        self.checksum: Tensor | None = None  # of what a span must make again
        self._compared: _Layout | None = None  # the view that it is of
        self._entries: dict[int, _Entry] = {}
        # While it is away: the holders with their views, and the calls that count it.
        self._views: list[tuple[weakref.ref[Holder], _Layout]] = []
        self._owners: list[weakref.ref[Owner]] = []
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
    def maker(self) -> Owner | None:
        return None if self.origin is None else self.origin.maker()

    @property
    def calls(self) -> list[Owner]:
        found = (each.call() for each in self._entries.values() if each.holder())
        return [each for each in dict.fromkeys(found) if each is not None]

    @property
    def is_needed(self) -> bool:
        """False if only the code between two blocks would read it, to run again."""
        return any((c := e.call()) and c.needs(holder) for e, holder in self._present())

    def add(self, call: Owner, holder: Holder, is_input: bool) -> None:
        entry = _Entry(weakref.ref(call), weakref.ref(holder), is_input)
        self._entries[id(holder)] = entry

    def is_input_of(self, call: Owner) -> bool:
        return any(e.is_input and e.call() is call for e in self._entries.values())

    def is_only_saved_by(self, call: Owner) -> bool:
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
        others = use_count(storage._cdata) - len(holders) - 1
        for each, known in zip(holders, earlier):
            if (tensor := known()) is not None:
                each.tensor = tensor
        if others > (self.copy is not None and self.copy.is_writing):
            return None
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def sums_of(self, tensor: Tensor) -> Tensor:
        """Return the checksum of what calls read of it. Other bytes may be unset."""
        if self._compared is None:
            held = (holder.tensor for _, holder in self._present())
            self._compared = _Layout.of(max(held, key=Tensor.numel))
        return checksum(self._compared.over(tensor.untyped_storage()))

    def discard_the_copy(self) -> None:
        """A write that is under way would keep the storage alive, so it is awaited."""
        copy, self.copy = self.copy, None
        if copy is not None:
            with contextlib.suppress(CopyFailed):
                copy.finish_writing()

    def leave(self) -> None:
        present, self._was_needed = self._present(), self.is_needed
        for entry, holder in present:
            self._views.append((entry.holder, _Layout.of(holder.tensor)))
            holder.leave()
        self._owners = [*dict.fromkeys(e.call for e, _ in present if not e.is_input)]
        self._tell_the_owners(self.bytes)

    def come_back(self, storage: UntypedStorage) -> None:
        views, self._views, self.copy = self._views, [], None
        self.storage = weakref.ref(storage)
        for known, layout in views:
            if (holder := known()) is not None:
                with torch.inference_mode(False):  # it needs a version
                    holder.come_back(layout.over(storage))
        self._tell_the_owners(-self.bytes)

    def _tell_the_owners(self, size: int) -> None:
        for known in self._owners:
            if (call := known()) is not None:
                call.note_away(size)

    def _present(self) -> list[tuple[_Entry, Holder]]:
        storage = self.storage()
        return [
            (entry, holder)
            for entry in self._entries.values()
            if (holder := entry.holder()) is not None and entry.call() is not None
            if holder.tensor is not None and holder.tensor.untyped_storage() is storage
        ]
