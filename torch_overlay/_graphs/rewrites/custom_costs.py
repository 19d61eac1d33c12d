"""The cost of running another library's op again, when it has no FLOP formula."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.utils._mode_utils import no_dispatch

from ..costs.call import call_of, Layout
from ..graph.nodes import tensors_of
from ..graph.ops import op_name
from ..graph.sizes import Sizes
from .stopwatch import flops_meanwhile


# The others of bitsandbytes convert a tensor, and take the time of their bytes.
_QUANTIZED_MATMULS = (
    *("gemm_4bit", "gemv_4bit"),
    *("int8_linear_matmul", "int8_scaled_mm", "int8_mixed_scaled_mm"),
)


def has_a_cost(node: fx.Node) -> bool:
    return op_name(node).startswith("bitsandbytes::") or _may_be_timed(node)


def custom_cost(node: fx.Node, sizes: Sizes, may_run: bool) -> int:
    library, _, name = op_name(node).partition("::")
    if library == "bitsandbytes":
        if name not in _QUANTIZED_MATMULS:
            return 0
        call = call_of(node, sizes)
        return 2 * call.results[0].numel * call.operands[0].shape[-1]
    if not (may_run and _may_be_timed(node)):
        return 0
    arguments = _frozen(list(call_of(node, sizes).arguments.items()))
    return _timed(node.target, arguments, tensors_of(node)[0].device)


def _may_be_timed(node: fx.Node) -> bool:
    """Made-up integers could index out of bounds, and a collective could hang."""
    operands = [t for each in node.all_input_nodes for t in tensors_of(each)]
    devices = {each.device for each in (*operands, *tensors_of(node))}
    is_alone = not (dist.is_available() and dist.is_initialized())
    is_floating = all(each.is_floating_point() for each in operands)
    is_pure = not node.is_impure() and bool(tensors_of(node))
    return is_alone and is_floating and is_pure and len(devices) == 1


@functools.lru_cache(1024)
def _timed(op: Any, arguments: Any, device: torch.device) -> int:
    def real(item: Any) -> Any:
        if isinstance(item, Layout):
            count = 1 + sum((n - 1) * step for n, step in zip(*item[:2]))
            flat = torch.ones(max(count, 0), dtype=item.dtype, device=device)
            return flat.as_strided(item.shape, item.strides)
        return list(map(real, item)) if isinstance(item, tuple) else item

    gpus = [] if device.type == "cpu" else [device]
    with no_dispatch(), torch.no_grad(), torch.random.fork_rng(gpus):
        try:
            given = {name: real(value) for name, value in arguments}
            return flops_meanwhile(lambda: op(**given), device)
        except Exception:  # it refuses these values, so it is taken to be a matmul
            layouts = (each for _, each in arguments if isinstance(each, Layout))
            return max(
                (2 * math.prod(x.shape) * max(x.shape, default=1) for x in layouts),
                default=0,
            )


def _frozen(item: Any) -> Any:
    if isinstance(item, Layout):
        return Layout(*map(_frozen, item))
    return tuple(map(_frozen, item)) if isinstance(item, (list, tuple)) else item
