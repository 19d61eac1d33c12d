"""What a tape is made of: the contents of storages, and the steps that compute them."""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .op_facts import OpFacts


class Value:
    """One storage's contents, from one write to the next.

    With no ``step``, it cannot be made again.
    """

    __slots__ = (
        "__weakref__",
        "bytes",
        "is_blank",
        "is_exposed",
        "is_last",
        "is_marked",
        "place",
        "step",
        "storage",
        "was_written",
    )

    def __init__(
        self, storage: UntypedStorage, step: "Step | None", place: Any
    ) -> None:
        self.storage, self.bytes = weakref.ref(storage), storage.nbytes()
        # The position among the step's results, or the value that it overwrites.
        self.step, self.place = step, place
        self.is_last = True  # the storage still has these contents
        self.is_blank = False  # it is allocated, and no op has filled it
        self.was_written = False  # by an op, and not just handed out
        self.is_exposed = False  # its memory was handed out, so it may yet change
        self.is_marked = False  # so a pointer that is taken to it shows

    @property
    def is_whole(self) -> bool:
        """Its storage is alive, and has not been resized."""
        return (storage := self.storage()) is not None and len(storage) == self.bytes


# A tensor in a value or an input: that, the dtype, shape, strides and offset. It is a
# plain tuple, for speed. The dispatcher's own sequences are lists.
View = tuple[Any, torch.dtype, torch.Size, tuple[int, ...], Any]


class Step:
    """One op, with a ``View`` for each tensor among its arguments."""

    __slots__ = (
        "args",
        "default_dtype",
        "draw",
        "facts",
        "has_grad",
        "index",
        "kwargs",
        "reads",
    )

    facts: OpFacts
    index: int
    args: list[Any]
    kwargs: dict[str, Any] | None
    reads: list[Any]  # values and inputs
    has_grad: bool  # a few kernels return more in grad mode
    default_dtype: torch.dtype
    draw: Any


def seen_as(base: Tensor, view: View, shift: int = 0) -> Tensor:
    """Return the view of ``base``'s storage, in which it lies ``shift`` bytes lower."""
    _, dtype, shape, strides, offset = view
    if shift:
        offset -= shift // dtype.itemsize
    if base.dtype is dtype:
        return base.as_strided(shape, strides, offset)
    empty = torch.empty(0, dtype=dtype, device=base.device)
    return empty.set_(base.untyped_storage(), offset, shape, strides)
