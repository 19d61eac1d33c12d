"""Preferring expandable segments, with which CUDA's allocator wastes much less.

An ordinary segment goes back to the device only when all of it is free. An expandable
one goes back a page at a time.
"""

import ctypes
import os
import platform
import sys

import torch

from .allocator import backend


EXPANDABLE, _OFF = "expandable_segments:True", "expandable_segments:False"
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# The driver's attributes for mapping virtual memory, and for handles that are files.
_NEEDED_ATTRIBUTES = (102, 103)


class Preference:
    """Turns them on when CUDA is initialized, or at once if it already is.

    Until then the script may still fork, choose its devices or set the allocator up.
    """

    def __init__(self) -> None:
        self.is_in_effect, self._is_wanted = False, True
        torch.cuda._lazy_call(self._take_effect)

    def withdraw(self) -> None:
        """Turn them off, unless the script has since set the allocator up."""
        was_in_effect = self.is_in_effect
        self.is_in_effect = self._is_wanted = False
        if not was_in_effect:
            return
        latest = _settings()
        if latest == EXPANDABLE or "expandable_segments" not in latest:
            _set(_OFF)
            # Each call resets some options, and leaves this one as it is.
            _set("" if latest == EXPANDABLE else latest)

    def _take_effect(self) -> None:
        if not self._is_wanted or any(map(os.environ.get, _VARIABLES)):
            return
        if backend() == "native" and _is_supported() and not _settings():
            _set(EXPANDABLE)
            self.is_in_effect = True


def _settings() -> str:
    """Return the text that the allocator was last given. 2.12 can be asked."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return read()
    known = torch.cuda.memory._snapshot().get("allocator_settings", {})
    return next(filter(None, map(known.get, _VARIABLES)), "")


def _set(text: str) -> None:
    """The setter is CUDA's own before 2.10."""
    write = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (write or torch.cuda.memory._set_allocator_settings)(text)


def _is_supported() -> bool:
    """Where they are not, each allocation would fail. Asking creates no context."""
    is_wsl = "microsoft" in platform.release().lower()
    if sys.platform != "linux" or is_wsl or torch.version.hip:
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count, device, answer = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return False
    return all(
        not driver.cuDeviceGet(ctypes.byref(device), index)
        and not driver.cuDeviceGetAttribute(ctypes.byref(answer), attribute, device)
        and answer.value
        for index in range(count.value)
        for attribute in _NEEDED_ATTRIBUTES
    )
