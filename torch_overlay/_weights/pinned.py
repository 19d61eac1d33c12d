"""Host memory that a GPU maps, so that tensors in it are still CUDA tensors."""

import contextlib
import ctypes
import mmap
import os

import torch
from torch import UntypedStorage

from .._offload.tiers import has_own_memory


_PORTABLE_AND_MAPPED = 1 | 2
# The driver's attribute for kernels that can use a registered address as it is.
_SAME_ADDRESSES = 91


class CannotPin(RuntimeError):
    """Says why."""


def why_unmappable(device: torch.device) -> str:
    if not hasattr(UntypedStorage, "_swap_data_ptr_"):
        return (
            f"PyTorch {torch.__version__} cannot swap a storage's memory, as 2.13 can"
        )
    if not has_own_memory(device) or torch.version.hip:
        return "that needs an NVIDIA GPU with memory of its own, under Linux"
    driver, handle, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), device.index)
    driver.cuDeviceGetAttribute(ctypes.byref(answer), _SAME_ADDRESSES, handle)
    return "" if answer.value else "this GPU cannot read the host's memory in place"


class Pinned:
    """Whole pages. PyTorch's own pinned memory is rounded up to a power of two."""

    _process = None  # that has registered it

    def __init__(self, size: int, device: torch.device) -> None:
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError as error:
            raise CannotPin(f"the host refused more memory ({error})") from error
        # Linux copies pinned pages at once in a fork, as for a data loader's worker.
        memory.madvise(mmap.MADV_DONTFORK)
        self.bytes, self._device = torch.frombuffer(memory, dtype=torch.uint8), device
        self._address = self.bytes.untyped_storage().data_ptr()
        with torch.cuda.device(device):
            register = torch.cuda.cudart().cudaHostRegister
            if code := int(register(self._address, size, _PORTABLE_AND_MAPPED)):
                _clear_the_last_error(device)
                raise CannotPin(f"CUDA could not pin more memory (error {code})")
        self._process = os.getpid()
        where = {"shape": (size,), "data": (self._address, False)}
        self.__cuda_array_interface__ = {"typestr": "|u1", "version": 2, **where}

    def mapped(self) -> UntypedStorage:
        """Its memory keeps this object alive, under whichever storage it is."""
        return torch.as_tensor(self, device=self._device).untyped_storage()

    def __del__(self, getpid=os.getpid) -> None:  # type: ignore[no-untyped-def]
        if self._process == getpid():
            # As the process exits, CUDA and the modules may be gone.
            with contextlib.suppress(Exception):
                torch.cuda.synchronize(self._device)
                torch.cuda.cudart().cudaHostUnregister(self._address)


def _clear_the_last_error(device: torch.device) -> None:
    """CUDA keeps it for the next launch, which would be the script's."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
