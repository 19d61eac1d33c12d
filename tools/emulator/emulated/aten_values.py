"""Values for ATen's ops, with CPU kernels for those that only CUDA has."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import attention
from .runtime import give_values, overriding_kernels


aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
# They launch no kernel, or read a value that is already there.
_WITHOUT_VALUES = (
    *("empty", "resize", "set_", "record_stream", "_local_scalar", "is_set_to"),
    *("_fused_sdp_choice", "_efficientzero"),
)


def install() -> None:
    torch.backends.cudnn.enabled = False
    with overriding_kernels():
        _add_cpu_kernels()
        allocations = "aten::empty.memory_format", "aten::empty_strided"
        computed = filter(_is_computed, torch._C._dispatch_get_all_op_names())
        give_values([*allocations, "aten::copy_", *computed])


def _is_computed(full_name: str) -> bool:
    namespace, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    return (
        namespace == "aten"
        and not name.startswith(_WITHOUT_VALUES)
        and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        and not getattr(getattr(aten, name), overload or "default").is_view
    )


def _add_cpu_kernels() -> None:
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in ("dtype", "dtype_out"):
            kernel = functools.partial(_widened_matmul, getattr(torch, name))
            _library.impl(f"{name}.{overload}", kernel, "CPU")
    for name in ("_softmax", "_log_softmax"):
        widened = {name: _widened_softmax, f"{name}_backward_data": _narrowed_gradient}
        for op, wrapper in widened.items():
            stock = torch.library.get_kernel(f"aten::{op}", "CPU")
            _library.impl(
                op, functools.partial(wrapper, stock), "CPU", with_keyset=True
            )
    for op, function in attention.KERNELS.items():
        _library.impl(op, function, "CPU")


def _widened_matmul(matmul: Any, *args: Any, out: Any = None, **scales: Any) -> Tensor:
    *operands, dtype = args
    result = matmul(*(each.float() for each in operands), **scales).to(dtype)
    return result if out is None else out.copy_(result)


def _widened_softmax(stock: Any, keys: Any, x: Tensor, dim: int, widens: bool) -> Any:
    return stock.call_boxed(keys, x.float() if widens else x, dim, False)


def _narrowed_gradient(
    stock: Any, keys: Any, gradient: Tensor, result: Tensor, dim: int, dtype: Any
) -> Tensor:
    return stock.call_boxed(keys, gradient, result, dim, gradient.dtype).to(dtype)
