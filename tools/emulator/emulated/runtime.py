"""The functions that the emulator's two libraries have beside CUDA's."""

import ctypes
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_double, c_void_p


library = ctypes.CDLL(f"{os.environ['GPU_BUILT']}/libcuda.so.1")
library.gpu_largest_value.restype = c_double
library.gpu_limit_values.argtypes = library.gpu_uncount.argtypes = [c_double]
library.gpu_launch.argtypes = [c_void_p]
library.gpu_work.argtypes = [c_void_p, c_double, c_double]

_UNLIMITED = 1e18


def has_all_values() -> bool:
    return library.gpu_largest_value() >= _UNLIMITED


@contextmanager
def uncounted() -> Iterator[None]:
    """The host's clock stands still, since a GPU would do this work."""
    began = time.thread_time()
    try:
        yield
    finally:
        library.gpu_uncount(time.thread_time() - began)


def give_values(ops: Iterable[str]) -> None:
    """Have each op's CPU kernel compute the results of its CUDA kernel."""
    values = ctypes.CDLL(f"{os.environ['GPU_BUILT']}/values.so")
    for each in ops:
        name, _, overload = each.partition(".")
        values.gpu_give_values(name.encode(), overload.encode())


@contextmanager
def overriding_kernels() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
