"""What autograd holds in place of a tensor, and the script's own object behind it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .call_inputs import alive
from .values import Value


_STOCK = vars(torch._C._FunctionBase)["saved_tensors"]
# Early releases do not show what a hook has packed.
_SHOWS_PACKED = hasattr(torch._C._autograd.SavedTensor, "data")


class Saved:
    """Autograd holds one for each saved tensor, and nothing else holds it."""

    __slots__ = (
        "__weakref__",
        "call",
        "holder",
        "original",
        "tensor",
        "traits",
        "version",
        "view",
    )

    call: Any
    tensor: Any  # None while it is dropped
    version: int
    view: Any
    holder: Any  # the checkpoint's, or the device while the tensor is not there
    original: Any  # a weak reference to the script's object, with its version
    traits: Any  # that object's class and attributes, if it has any of its own

    @property
    def is_current(self) -> bool:
        return self.tensor._version == self.version

    def leave(self) -> None:
        tensor, self.tensor = self.tensor, None
        self.view = self.view or (None, tensor.dtype, tensor.shape)
        self.holder = tensor.device

    def come_back(self, tensor: Tensor) -> None:
        if self.call is None or not self.call.is_handed_over:
            self.tensor, self.version = tensor, tensor._version
            if type(source := self.view[0]) is Value:
                source.storage = weakref.ref(tensor.untyped_storage())

    def note_the_original(self) -> None:
        """Call it before the script's own object is let go of."""
        tensor = self.tensor
        self.original = weakref.ref(tensor), self.version
        has_traits = tensor.__dict__ or type(tensor) is not Tensor
        # An output's attributes may hold its node, which holds us.
        if has_traits and not self.is_a_result_of(tensor.grad_fn):
            self.traits = type(tensor), tensor.__dict__

    def scripts_own(self) -> Tensor | None:
        return self.tensor if self.original is None else alive(self.original[0])

    def is_a_result_of(self, node: Any) -> bool:
        """Stock autograd keeps an op's operands as objects, and its results as data."""
        names = [each for each in dir(node) if each.startswith("_raw_saved_")]
        if not _SHOWS_PACKED:
            return any(each.endswith("tensors") or "result" in each for each in names)
        for name in names:
            found = getattr(node, name)
            if any(
                s.data is self for s in (found if type(found) is tuple else [found])
            ):
                return True
        return False

    def as_it_was_saved(self, unpacked: Tensor, node: Any) -> Tensor:
        """Under hooks, autograd makes a new object of whatever it is given back."""
        own = self.scripts_own()
        if own is not None and own.grad_fn is not node:
            version = self.version if self.original is None else self.original[1]
            if own._version == version:
                return own
        if self.traits is not None:
            cls, attributes = self.traits
            if type(unpacked) is Tensor and cls is not Tensor:
                unpacked = unpacked.as_subclass(cls)
            unpacked.__dict__.update(attributes)
        return unpacked


class SavedTensors:
    """Stands for ``ctx.saved_tensors``, to give a custom Function its own objects."""

    def __get__(self, node: Any, owner: Any = None) -> Any:
        if node is None:
            return _STOCK
        if not _SHOWS_PACKED:
            return _STOCK.__get__(node, owner)
        try:
            packed = [each and each.data for each in node._raw_saved_tensors]
        except RuntimeError:  # they are freed, which the stock attribute explains
            packed = []
        unpacked = _STOCK.__get__(node, owner)
        if Saved not in map(type, packed):
            return unpacked
        with torch._C.DisableTorchFunction():
            return tuple(
                saved.as_it_was_saved(tensor, node)
                if type(saved) is Saved and saved.call.gives_originals
                else tensor
                for saved, tensor in zip(packed, unpacked)
            )
