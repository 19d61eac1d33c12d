"""The tensors that a call reads and did not make, and noticing when they change."""

import enum
import weakref
from typing import Any

import torch
from torch import nn, Tensor, UntypedStorage

from .._runtime.checksums import span_of
from .._state import state


# Copies that calls share, by what was copied.
Copies = weakref.WeakValueDictionary[Any, Tensor]
# Until 2.10, a tensor that only C++ held is not safe to keep without that.
_MENDS_WEAK_REFERENCES = torch.__version__ < "2.10"
_FEW = 2**12  # elements


class Change(enum.Enum):
    WRITE = enum.auto()  # or handing memory to NumPy or DLPack, for any use
    UPDATE = enum.auto()  # a write that moves a weight's version
    POINTER = enum.auto()  # taking one, as for a kernel
    RESIZE = enum.auto()

    @property
    def is_a_write(self) -> bool:
        return self in (Change.WRITE, Change.UPDATE)


class Input:
    __slots__ = (
        "__weakref__",
        "bytes",
        "is_activation",
        "is_copy",
        "is_lost",
        "is_saved",
        "is_weight",
        "origin",
        "shift",
        "start",
        "storage",
        "tensor",
        "version",
    )

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor
        self.storage = weakref.ref(tensor.untyped_storage())
        self.version = version_of(tensor)
        self.is_weight = is_weight(tensor)
        self.is_activation = not self.is_weight and not tensor.is_leaf
        self.bytes = tensor.nbytes
        self.start: Any = tensor.storage_offset() * tensor.itemsize
        self.shift = 0
        self.origin: Any = None  # the call that made it, if that is known
        self.is_saved = False  # by autograd too, which forbids a write to it
        self.is_copy = self.is_lost = False

    def let_go_of_the_graph(self) -> None:
        """A later write in place would give the tensor a history that holds us."""
        if not self.tensor.is_leaf:
            self.tensor = self.tensor.detach()

    @property
    def was_written(self) -> bool:
        """Nothing can write to one that is off the device."""
        if self.is_lost or self.tensor is None:
            return self.is_lost
        return version_of(self.tensor) != self.version

    @property
    def is_current(self) -> bool:
        return not (self.was_written or self.was_swapped)

    def leave(self) -> None:
        self.tensor = None

    def come_back(self, tensor: Tensor) -> None:
        if not self.is_lost:
            self.tensor, self.version = tensor, version_of(tensor)
            self.storage = weakref.ref(tensor.untyped_storage())

    @property
    def was_swapped(self) -> bool:
        """True if it got other memory within its call, or in a way that was unseen."""
        return not self.is_copy and self.storage() is not self.tensor.untyped_storage()

    @property
    def is_freed(self) -> bool:
        """Sharding empties a weight's storage, and fills it before the backward."""
        return self.tensor.numel() > self.tensor.untyped_storage().nbytes() == 0

    @property
    def is_matrix(self) -> bool:
        return self.is_weight and self.tensor.dim() > 1

    @property
    def is_present(self) -> bool:
        """It is still the script's memory."""
        return not (self.is_copy or self.is_lost or self.tensor is None)

    @property
    def is_volatile(self) -> bool:
        return is_volatile(self.tensor)

    def is_small(self, elements: int) -> bool:
        """Say whether a copy is cheap, beside a call that was given so many."""
        return not self.is_matrix and span_of(self.tensor) <= max(2 * elements, _FEW)

    def is_at_risk(self, elements: int) -> bool:
        """Say whether it is worth a copy against writes that are not heard of."""
        return self.is_present and not self.is_saved and self.is_small(elements)

    def minds(self, change: Change) -> bool:
        if change is Change.POINTER:
            return not (self.is_matrix or self.is_activation)
        if change is Change.UPDATE:  # stock autograd would refuse the one that it saved
            return not self.is_saved
        return change is Change.WRITE or not self.is_weight

    def follow(self) -> None:
        """Take the script's tensor as it is now."""
        if self.is_present:
            self.shift = (
                self.start - self.tensor.storage_offset() * self.tensor.itemsize
            )
            self.come_back(self.tensor)

    def pin(self) -> None:
        """The script is about to give its tensor other memory."""
        self.tensor = self.tensor.detach()

    def keep_a_copy(self, copies: Copies | None = None) -> None:
        tensor, start = self.tensor.detach(), self.start
        count, whole = (
            span_of(tensor),
            tensor.untyped_storage().nbytes() // tensor.itemsize,
        )
        if 2 * count > whole:  # so that its other views share the copy
            count, start = whole, 0
        key = self.storage, start, count * tensor.itemsize, self.version
        if copies is None or (copy := _mended(copies.get(key))) is None:
            copy = tensor.as_strided([count], [1], start // tensor.itemsize).clone()
            if copies is not None:
                copies[key] = copy
        self.tensor, self.shift = copy, start
        if count != whole or self.storage() in state.changed:
            self.origin = None
        self.version, self.is_copy = version_of(copy), True


def alive(known: weakref.ref[Tensor]) -> Tensor | None:
    return _mended(known())


def _mended(tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and _MENDS_WEAK_REFERENCES:
        tensor._fix_weakref()  # type: ignore[attr-defined]
    return tensor


def is_volatile(tensor: Tensor) -> bool:
    """Its memory may change with no op."""
    storage = tensor.untyped_storage()
    return is_borrowed(storage) or storage in state.handed_out


def is_borrowed(storage: UntypedStorage) -> bool:
    """PyTorch resizes none that it borrows, and none that rests on the host."""
    return not (
        storage.resizable()
        or (state.weights and state.weights.accesses.is_resting(storage))
    )


def is_matrix(tensor: Tensor) -> bool:
    return is_weight(tensor) and tensor.dim() > 1


def is_weight(tensor: Tensor) -> bool:
    base = tensor._base
    own = type(tensor if base is None else base)
    if own is nn.Parameter or own is Tensor:
        return own is nn.Parameter
    return isinstance(tensor if base is None else base, nn.Parameter)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
