"""Offloading's copies on a GPU: their order, their rate, and their overlap."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from benchmarks import worker
from benchmarks.full_size import GIB, Machine
from torch_overlay._offload.host import HostStore
from torch_overlay._offload.store import Copy


Row = dict[str, Any]

_TIMED_BYTES, _SIDE, _MATMULS = 2**28, 8192, 16


def under_the_sanitizer() -> Iterator[Row]:
    """Offload and fetch beside other kernels, as ``TORCH_CUDA_SANITIZER=1`` watches.

    The sanitizer is a dispatch mode, under which a model is left as it is. So this
    drives the host's store itself. A race raises an error.
    """
    from torch.cuda._sanitizer import enable_cuda_sanitizer

    enable_cuda_sanitizer()
    store, are_equal = HostStore(device := torch.device("cuda", 0), GIB), []
    for _ in range(3):  # the later ones reuse the host's space, and are not compared
        copies: list[Copy] = []
        for number in range(8):
            source = torch.zeros(2**24, dtype=torch.uint8, device=device).add_(number)
            copies.append(Copy(store, source))
            for earlier in copies[-2:-1]:
                earlier.finish_writing()
        copies[-1].finish_writing()
        while copies:
            fetched = copies.pop().fetch()
            for following in copies[-1:]:
                following.begin_fetching()
            are_equal.append((fetched == len(copies)).all())
            fetched.zero_()
    yield {"case": "copies to the host, under the sanitizer", "passed": all(are_equal)}


def rates(machine: Machine) -> Iterator[Row]:
    """The emulator takes the link to move 25 GB/s, and a copy to slow no kernel."""
    store = HostStore(device := torch.device("cuda", 0), GIB)
    with machine.without_values():
        source = torch.empty(_TIMED_BYTES, dtype=torch.uint8, device=device)
        square = torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device=device)
        (copy := Copy(store, source)).finish_writing()

        def multiply() -> None:
            for _ in range(_MATMULS):
                square @ square

        def both() -> None:
            copy.begin_fetching()
            multiply()
            copy.fetch()

        works = lambda: Copy(store, source).finish_writing(), copy.fetch, multiply, both
        with worker.alone():
            out, back, alone, beside = (seconds_of(each, machine) for each in works)
    yield {
        "case": "copies to the host, timed",
        "passed": True,
        "GB/s out": round(_TIMED_BYTES / out / 1e9, 1),
        "GB/s back": round(_TIMED_BYTES / back / 1e9, 1),
        "matmuls beside a fetch, over their time alone": round(beside / alone, 3),
    }


def seconds_of(work: Callable[[], object], machine: Machine) -> float:
    """The first copies are checked, and so are not timed."""
    for _ in range(5):
        work()
    start = machine.clock()
    for _ in range(machine.steps):
        work()
    return (machine.clock() - start) / machine.steps
