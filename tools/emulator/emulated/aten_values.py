"""Values for ATen's ops, with CPU kernels for those that only CUDA has."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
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
        widened: dict[str, Any] = {name: _widened_softmax}
        widened[f"{name}_backward_data"] = _narrowed_gradient
        for op, wrapper in widened.items():
            stock = torch.library.get_kernel(f"aten::{op}", "CPU")
            _library.impl(
                op, functools.partial(wrapper, stock), "CPU", with_keyset=True
            )
    stock = torch.library.get_kernel("aten::histc", "CPU")
    _library.impl("histc", functools.partial(_histc, stock), "CPU", with_keyset=True)
    others = {
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": _rms_norm_backward,
        "log_sigmoid_backward": _log_sigmoid_backward,
        "_conv_depthwise2d": _depthwise_convolution,
    }
    for op, function in (attention.KERNELS | others).items():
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


def _histc(stock: Any, keys: Any, x: Tensor, *args: Any) -> Tensor:
    """Only CUDA's takes integers."""
    wide = x if x.is_floating_point() else x.double()
    return stock.call_boxed(keys, wide, *args).to(x.dtype)


def _log_sigmoid_backward(gradient: Tensor, x: Tensor, _: Tensor) -> Tensor:
    """The CPU's reads a buffer, which CUDA's forward leaves empty."""
    return gradient * torch.sigmoid(-x)


def _rms_norm(
    x: Tensor, shape: list[int], weight: Any, eps: Any
) -> tuple[Tensor, Tensor]:
    wide, dims = x.to(torch.promote_types(x.dtype, torch.float32)), _last(shape)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (wide.square().mean(dims, True) + eps).rsqrt()
    return wide * scale * (1 if weight is None else weight), scale


def _rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], scale: Tensor, weight: Any, _: Any
) -> tuple[Tensor, Tensor]:
    normed, gradient = x * scale, gradient.to(scale.dtype)
    inner = gradient * (1 if weight is None else weight)
    along = (inner * normed).mean(_last(shape), True)
    return (inner - normed * along) * scale, (gradient * normed).sum_to_size(shape)


def _last(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _depthwise_convolution(x: Tensor, weight: Tensor, _: Any, *others: Any) -> Tensor:
    return F.conv2d(x, weight, *others, groups=x.size(1))  # type: ignore[call-overload]
