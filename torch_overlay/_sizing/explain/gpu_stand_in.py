"""Making fake CPU tensors trace as CUDA's would, on a machine that has no GPU.

A CPU build of PyTorch aborts when a fake CUDA tensor needs a gradient. Attention,
dropout and autocast differ most between the devices' graphs, so those are replaced.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._pytree import tree_map_only


_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_DROPOUT = torch.ops.aten.dropout.default
_HEAD_ALIGNMENT, _WIDEST_FLASH_HEAD = 8, 256
# CUDA's autocast runs these in fp32, and the CPU's leaves them alone.
_FP32_OPS = (
    *("acos", "asin", "cosh", "cosine_similarity", "cumprod", "cumsum", "dist"),
    *("erfinv", "exp", "expm1", "group_norm", "layer_norm", "linalg_vector_norm"),
    *("log", "log10", "log1p", "log2", "log_softmax.int", "logsumexp"),
    *("native_layer_norm", "pow.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor"),
    *("reciprocal", "rms_norm", "rsqrt", "sinh", "softmax.int", "softplus", "sum"),
    *("sum.dim_IntList", "tan", "upsample_bicubic2d", "upsample_bilinear2d"),
    *("upsample_nearest2d", "upsample_nearest3d", "upsample_trilinear3d"),
)


@contextmanager
def cpu_as_gpu() -> Iterator[None]:
    """Change this thread's traces. Other threads get the ordinary kernels."""
    thread = threading.current_thread()
    kernels: dict[Any, Any] = {_ATTENTION: _cuda_attention, _DROPOUT: _cuda_dropout}

    def dispatch(op: Any, *args: Any, **kwargs: Any) -> Tensor:
        is_ours = threading.current_thread() is thread
        return (kernels[op] if is_ours else op.decompose)(*args, **kwargs)

    def in_fp32(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        autocast = torch._C.DispatchKeySet(DispatchKey.AutocastCPU)
        with torch._C._ExcludeDispatchKeyGuard(autocast):
            if threading.current_thread() is thread:
                args = tree_map_only(Tensor, _widened, args)
            return op(*args, **kwargs)

    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _FP32_OPS:
            on = (has_kernel(f"aten::{name}", f"Autocast{d}") for d in ("CUDA", "CPU"))
            if tuple(on) == (True, False):
                packet, _, overload = name.partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, functools.partial(in_fp32, op), "AutocastCPU")
        for op in kernels:
            library.impl(op, functools.partial(dispatch, op), "AutogradCPU")
            op._dispatch_cache.clear()
        try:
            yield
        finally:
            for op in kernels:
                op._dispatch_cache.clear()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _cuda_dropout(given: Tensor, p: float, train: bool) -> Tensor:
    """It saves a mask of booleans, where the CPU's saves one in the input's type."""
    return torch.native_dropout(given, p, True)[0] if train and p else given


def _cuda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Choose a kernel as an A100 does: flash, memory-efficient, or else plain ops."""
    aten, width = torch.ops.aten, query.shape[-1]
    can_fuse = query.dim() == 4 and query.dtype != torch.float64
    is_narrow = width == value.shape[-1] <= _WIDEST_FLASH_HEAD
    if can_fuse and is_narrow and attn_mask is None and query.element_size() == 2:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    if can_fuse and width % _HEAD_ALIGNMENT == 0 and query.shape[1] == key.shape[1]:
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(
            query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_attention_math(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )[0]
