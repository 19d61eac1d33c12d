"""The FLOPs of an op, from PyTorch's formulas and from ours."""

import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import fx
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import flop_registry

from ..graph.ops import op_name
from ..graph.sizes import Sizes


Shape = list[int]


def _attention_flops(query: Shape, key: Shape, value: Shape) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _grouped_mm_flops(left: Shape, right: Shape) -> int:
    # Where one side is 2-D the groups divide it, so they count only if both are 3-D.
    groups = left[0] if len(left) == len(right) == 3 else 1
    return 2 * groups * left[-2] * left[-1] * right[-1]


_ATTENTION = (
    "cudnn_attention",
    "efficient_attention",
    "flash_attention",
    "flash_attention_for_cpu",
    "fused_attention_overrideable",
)
# Each op's formula, and how many of its first operands that takes. They are kept apart
# from flop_registry, which the user's own FlopCounterMode reads.
OWN_FORMULAS: dict[str, tuple[int, Callable[..., int]]] = {
    # Before 2.12, PyTorch's formula for these refuses grouped heads.
    **{
        f"aten::_scaled_dot_product_{kind}": (3, _attention_flops)
        for kind in _ATTENTION
    },
    "aten::_grouped_mm": (2, _grouped_mm_flops),
    # As if its mask were full.
    "higher_order::flex_attention": (3, _attention_flops),
}
_BUILTIN_NAMESPACES = (
    "aten",
    "prims",
    "higher_order",
    "inductor",
    "_c10d_functional",
    "_dtensor",
    "",
)


def is_custom(node: fx.Node) -> bool:
    return op_name(node).partition("::")[0] not in _BUILTIN_NAMESPACES


def has_flop_formula(node: fx.Node) -> bool:
    return op_name(node) in OWN_FORMULAS or _registered_formula(node) is not None


def flops_of(node: fx.Node, sizes: Sizes) -> int:
    """Return at least 1 for an op with a formula, and 0 for any other."""
    if op_name(node) in OWN_FORMULAS:
        operands, own = OWN_FORMULAS[op_name(node)]
        sources = cast(Iterable[fx.Node], node.args[:operands])
        return max(own(*(sizes.shape(each.meta["val"]) for each in sources)), 1)
    if formula := _registered_formula(node):

        def concrete(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return torch.empty(sizes.shape(value), dtype=value.dtype, device="meta")
            return sizes.of(value)

        traced = fx.map_arg((node.args, node.kwargs, node), lambda n: n.meta.get("val"))
        with no_dispatch():  # under the fake mode, each tensor is slow to make
            args, kwargs, result = tree_map(concrete, traced)
        return max(formula(*args, **kwargs, out_val=result), 1)
    return 0


def _registered_formula(node: fx.Node) -> Callable[..., int] | None:
    return flop_registry.get(getattr(node.target, "_overloadpacket", None))
