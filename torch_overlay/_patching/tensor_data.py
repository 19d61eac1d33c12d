"""Seeing a tensor's memory swapped or resized, which PyTorch shows to no subclass."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from .._regions.head.deferred import assign_data, Deferred
from .._regions.head.snapshots import end_sharing
from .._state import state
from .._step.runs import is_in_backward


_STOCK = vars(torch._C.TensorBase)["data"]


class DataAttribute:
    """Read from the class, it gives PyTorch's own, by which subclasses know it."""

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        if tensor is not None:
            note_exposure(tensor)
        return _STOCK.__get__(tensor, owner)

    def __set__(self, tensor: Any, data: Any) -> None:
        note_exposure(tensor)
        if type(tensor) is Deferred or type(data) is Deferred:
            assign_data(_STOCK.__set__, tensor, data)
        else:
            _STOCK.__set__(tensor, data)


def note_exposure(tensor: Any) -> None:
    """Outside a block, the script may now write to the tensor and move no version."""
    if state.run.get() or state.block.get() or (regions := state.regions) is None:
        return
    if type(tensor) is torch.nn.Parameter:
        if not is_in_backward():
            regions.before_a_raw_write(tensor)
    elif type(tensor) is torch.Tensor and torch._C._has_storage(tensor):
        state.exposed.add(tensor.untyped_storage())


def before_a_resize(
    stock: Callable[..., Any], own: Any, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch cannot resize a storage that is shared by copy-on-write."""
    if not torch.compiler.is_compiling() and state.regions is not None:
        is_tensor = type(own) in (torch.Tensor, torch.nn.Parameter)
        if not is_tensor or torch._C._has_storage(own):
            end_sharing(own.untyped_storage() if is_tensor else own)
    return stock(own, *args, **kwargs)


def before_a_replay(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A CUDA graph may write to a weight by its address, as a captured update does."""
    end_sharing()
    stock(*args, **kwargs)


# A script's torch.compile would compile these frames too.
skip_code(DataAttribute.__get__.__code__)
skip_code(DataAttribute.__set__.__code__)
skip_code(before_a_resize.__code__)
skip_code(note_exposure.__code__)
