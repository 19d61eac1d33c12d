"""Values for the kernels of bitsandbytes, from its own CPU backend."""

import functools
from typing import Any

import torch
from torch import Tensor

from .runtime import give_values, overriding_kernels


_library = torch.library.Library("bitsandbytes", "IMPL")
# Its CUDA code is ATen's ops and the library's others, which have values.
_COMPOSED = "bitsandbytes::int8_double_quant"


def install() -> None:
    import bitsandbytes

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = torch._C._dispatch_get_all_op_names()
    own = [n for n in names if n.startswith("bitsandbytes::") and has_kernel(n, "CUDA")]
    with overriding_kernels():
        for name in (n for n in own if n.endswith(".out") and not has_kernel(n, "CPU")):
            op = getattr(torch.ops.bitsandbytes, name.split("::")[1].partition(".")[0])
            _library.impl(name, functools.partial(_into_out, op.default), "CPU")
        give_values(name for name in own if name != _COMPOSED)
    # The only kernel that is no op fills paged state, which is a CPU tensor to PyTorch.
    bitsandbytes.functional.fill = _fill  # type: ignore[assignment]


def _into_out(op: Any, *args: Any) -> None:
    *operands, out = args
    out.copy_(op(*operands).reshape(out.shape))


def _fill(tensor: Tensor, value: float, *_: Any, **__: Any) -> None:
    """New managed memory is zero, and touching a large one would take the host's."""
    if value:
        tensor.fill_(value)
