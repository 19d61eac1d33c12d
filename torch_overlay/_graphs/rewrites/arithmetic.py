"""How arithmetic differs between devices."""

import functools
from typing import NamedTuple

import torch


# A GPU's quick matmuls need rows of a multiple of the first, and like the second best.
_ALIGNED_BYTES, _PADDED_BYTES = 16, 128


class Arithmetic(NamedTuple):
    # Its sums by atomics have no fixed order, and reading a number waits for it.
    is_gpu: bool = False
    # A matmul in half precision can add into a total in fp32.
    widens_products: bool = False


@functools.cache
def of(device: torch.device) -> Arithmetic:
    if device.type != "cuda":
        return Arithmetic(device.type != "cpu")
    # It came in 2.8, and cuBLAS lacks it for bf16 on a T4 or a V100.
    widens = (
        "dtype_out" in torch.ops.aten.addmm.overloads()
        and not torch.version.hip
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    return Arithmetic(True, widens)


def padding(words: int, dtype: torch.dtype) -> int:
    """Return how many zeros a GPU's matmuls want after a vocabulary such as 50,257."""
    is_aligned = dtype.itemsize > 4 or words * dtype.itemsize % _ALIGNED_BYTES == 0
    return 0 if is_aligned else -words % (_PADDED_BYTES // dtype.itemsize)
