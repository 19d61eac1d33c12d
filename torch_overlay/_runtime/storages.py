"""Counting what holds a storage."""

import ctypes
import functools

import torch
from torch import Tensor

from .callbacks import aside


def use_count(address: int) -> int:
    if hasattr(torch._C, "_storage_Use_Count"):
        return torch._C._storage_Use_Count(address)
    # CPU builds of 2.6 and 2.7 lack it. There the count follows the vtable's pointer.
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


def is_unknown_to_python(tensor: Tensor) -> bool:
    """Say whether its storage surely has no Python object, so that no call reads it.

    Such an object lasts as long as the storage. It counts as a holder, and autograd
    adds to a gradient in place only if that has none, so it must not be made in vain.
    """
    if not _objects_count():
        return False
    address = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    return use_count(address) <= 1 + (tensor._base is not None)


@functools.cache
def _objects_count() -> bool:
    """Early releases let go of a storage as its object is last used."""
    with aside():
        probe = torch.empty(1, device="cpu")
    address = probe.untyped_storage()._cdata
    return use_count(address) > 1
