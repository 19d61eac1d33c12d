"""The wrappers around Inductor."""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx, Tensor

from .._graphs.inductor import barrier, lowering
from .._graphs.inductor.lowered import op_behind
from .._graphs.rewrites import accumulation, alignment
from .._state import state
from .source import source_digest


def run_joint_passes(
    stock: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    token = state.heads.set(alignment.align_heads(module))
    try:
        return stock(module, *args, **kwargs)
    finally:
        state.heads.reset(token)


def may_pad(stock: Callable[..., bool], left: Tensor, right: Tensor) -> bool:
    """Keep ``pad_mm`` off a head's matmuls, which it would time at full size."""
    return stock(left, right) and alignment.sides(left, right) not in state.heads.get()


def lower(stock: Callable[..., Any], graph: Any, *args: Any) -> Any:
    return lowering.run(functools.partial(stock, graph), graph, *args)


def can_fuse(
    stock: Callable[..., bool], scheduler: Any, *args: Any, **kwargs: Any
) -> bool:
    return not barrier.bars_fusion(*args[:2]) and stock(scheduler, *args, **kwargs)


def keep_for_reuse(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not barrier.bars_reuse():
        stock(*args, **kwargs)


def buffer_sizes(
    stock: Callable[..., dict[str, Any]], name_to_buf: dict[str, Any]
) -> dict[str, Any]:
    """Show Inductor's scheduler that adding a gradient in place frees its memory."""
    sizes = stock(name_to_buf)
    added = (
        n for n, each in name_to_buf.items() if op_behind(each.node) is accumulation.OP
    )
    return sizes | dict.fromkeys(added, (0, 0))


def extend_key(
    stock: Callable[..., None], details: Any, gm: Any, *args: Any, **kwargs: Any
) -> None:
    stock(details, gm, *args, **kwargs)
    if barrier.is_protected(gm):
        details.torch_overlay_peak_planned = source_digest()
