"""Seeing a tensor's memory swapped, resized or handed out, which no subclass sees."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from .._model.head.deferred import assign_data, Deferred
from .._model.head.snapshots import end_sharing
from .._runtime.engine import is_in_backward
from .._runtime.storages import is_unknown_to_python
from .._schedule.placement import Role
from .._state import state
from .._ways import changes, launches
from .._ways.call_inputs import Change, is_weight
from .._ways.op_facts import KERNEL_LIBRARIES
from .._ways.tape import tape_on_top
from .loading import note_weight
from .module_calls import is_under_dynamo


_STOCK = vars(torch._C.TensorBase)["data"]
# They take pointers to find tied weights, as they load, place or save a model.
_ONLY_COMPARE = ("accelerate.", "safetensors.", "transformers.modeling_utils")


class DataAttribute:
    """Read from the class, it gives PyTorch's own, by which subclasses know it."""

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        alias = _STOCK.__get__(tensor, owner)
        if tensor is not None and not _is_traced():
            changes.note_alias(alias, isinstance(tensor, torch.nn.Parameter))
            if storage := _movable_storage(alias):
                state.weights.accesses.note_alias(storage)
        return alias

    def __set__(self, tensor: Any, data: Any) -> None:
        if not _is_traced():
            changes.before_a_swap(tensor, data)
        if type(tensor) is Deferred or type(data) is Deferred:
            assign_data(_STOCK.__set__, tensor, data)
        else:
            _STOCK.__set__(tensor, data)
        if isinstance(tensor, torch.nn.Parameter) and not _is_traced():
            note_weight(tensor)


def before_a_hand_out(
    stock: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any
) -> Any:
    if not torch.compiler.is_compiling() and isinstance(tensor, torch.Tensor):
        if storage := _movable_storage(tensor):
            state.weights.accesses.before_a_hand_out(storage, is_for_a_launch=False)
        changes.before_a_hand_out(tensor, Change.WRITE)
    return stock(tensor, *args, **kwargs)


def before_a_pointer(stock: Callable[[Any], int], tensor: Any) -> int:
    """Triton takes one for each operand, so untaped kernels are passed over."""
    if torch.compiler.is_compiling():
        return stock(tensor)
    if (storage := _movable_storage(tensor)) and _only_reads(storage):
        return tensor.const_data_ptr()
    if not state.is_launching.get():
        is_a_kernels = state.run.get() or state.block.get() or is_in_backward()
        if not is_a_kernels or tape_on_top():
            _note_pointer(tensor)
    return stock(tensor)


def launch(stock: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Within a function that the script compiles, Dynamo would trace our frames."""
    if is_under_dynamo():
        return stock(kernel, *args, **kwargs)
    return launches.launch(stock, kernel, *args, **kwargs)


def benchmark(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if tape_on_top() is None:
        return stock(*args, **kwargs)
    return launches.benchmark(stock, *args, **kwargs)


def before_a_resize(
    stock: Callable[..., Any], own: Any, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch cannot resize a storage that is shared by copy-on-write."""
    if not torch.compiler.is_compiling() and state.regions is not None:
        is_tensor = type(own) in (torch.Tensor, torch.nn.Parameter)
        if not is_tensor or torch._C._has_storage(own):
            end_sharing(own.untyped_storage() if is_tensor else own)
        if storage := _movable_storage(own) if isinstance(own, torch.Tensor) else own:
            state.weights.accesses.before_a_resize(storage)
        if isinstance(own, torch.UntypedStorage):
            changes.before_a_resize(own)
    return stock(own, *args, **kwargs)


def before_a_replay(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A CUDA graph may write to a weight by its address, as a captured update does."""
    end_sharing()
    state.weights.close()
    stock(*args, **kwargs)


def _note_pointer(tensor: Any) -> None:
    """Kernel libraries declare their writes. Triton keeps no pointer past a launch."""
    caller = _caller()
    if caller.startswith("triton.") and is_weight(tensor):
        changes.before_a_launch(tensor)
    elif not caller.startswith((*KERNEL_LIBRARIES, *_ONLY_COMPARE)):
        changes.before_a_hand_out(tensor, Change.POINTER)


def _only_reads(storage: torch.UntypedStorage) -> bool:
    """A pointer to write through would have the storage copied back to the host."""
    accesses, caller = state.weights.accesses, _caller()
    is_a_launch = state.weights.depth or is_in_backward() or state.is_launching.get()
    is_a_librarys = caller.startswith(KERNEL_LIBRARIES)
    accesses.before_a_hand_out(storage, bool(is_a_launch or is_a_librarys))
    return is_a_librarys and accesses.movable(storage).role is Role.FROZEN


def _movable_storage(tensor: Any) -> torch.UntypedStorage | None:
    if not state.weights.active:
        return None
    with torch._C.DisableTorchFunction():
        if not changes.has_storage(tensor) or is_unknown_to_python(tensor):
            return None
        storage = tensor.untyped_storage()
    return storage if state.weights.accesses.movable(storage) else None


def _caller() -> str:
    frame = sys._getframe(3).f_back  # beyond its own, and the seam's two
    return frame.f_globals.get("__name__", "") if frame else ""


def _is_traced() -> bool:
    return bool(torch.compiler.is_compiling() or state.block.get() or is_under_dynamo())


# A script's torch.compile would compile these frames too.
skip_code(DataAttribute.__get__.__code__)
skip_code(DataAttribute.__set__.__code__)
skip_code(before_a_resize.__code__)
skip_code(before_a_hand_out.__code__)
skip_code(before_a_pointer.__code__)
skip_code(launch.__code__)
skip_code(benchmark.__code__)
skip_code(_note_pointer.__code__)
skip_code(_is_traced.__code__)
skip_code(_only_reads.__code__)
skip_code(_movable_storage.__code__)
skip_code(_caller.__code__)
