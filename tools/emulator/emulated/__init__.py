"""What a script can ask of the emulated GPU. ``docs/emulator.md`` describes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_double
from typing import NamedTuple

from .runtime import library


class Counts(NamedTuple):
    """Totals over all devices, since the process began."""

    launches: float
    waits: float  # of the host, for a device
    to_host: float  # bytes
    to_device: float
    busy: float  # seconds of kernels
    used: float  # bytes of the cards
    pinned: float
    waited: float  # seconds
    mapped: float  # bytes of the host's memory that kernels touched
    now: float  # the host's processor time, with its launches and waits

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts._make(a - b for a, b in zip(self, other))


def counts() -> Counts:
    library.gpu_counts(values := (c_double * len(Counts._fields))())
    return Counts._make(values)


@contextmanager
def values_up_to(size: int) -> Iterator[None]:
    """Meanwhile, larger tensors and all Triton kernels have no values."""
    earlier = library.gpu_largest_value()
    library.gpu_limit_values(size)
    try:
        yield
    finally:
        library.gpu_limit_values(earlier)
