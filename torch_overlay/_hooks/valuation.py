"""What it costs to run an op again, where PyTorch does not know."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import fx
from torch._functorch import config, partitioners
from torch.utils.flop_counter import flop_registry

from .joint_graph import is_checkpointed, op_name, was_traced_in_backward
from .tensors import tensors_of, traced_size


Shape = list[int]


def _attention_flops(query: Shape, key: Shape, value: Shape) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _grouped_mm_flops(left: Shape, right: Shape) -> int:
    # Where one side is 2-D the groups divide it, so they count only if both are 3-D.
    groups = left[0] if len(left) == len(right) == 3 else 1
    return 2 * groups * left[-2] * left[-1] * right[-1]


# Kept apart from flop_registry, which the user's own FlopCounterMode reads.
_FORMULAS: dict[str, tuple[int, Callable[..., int]]] = {
    "aten::_scaled_dot_product_flash_attention_for_cpu": (3, _attention_flops),
    "aten::_grouped_mm": (2, _grouped_mm_flops),
    # As if its mask were full. Only the peak planner makes an item of it.
    "higher_order::flex_attention": (3, _attention_flops),
}
_COSTLY_BUILTINS = (
    "aten::_cdist_forward",
    "aten::_cudnn_rnn",
    "aten::_fft_",
    "aten::_linalg_",
    "aten::_trilinear",
    "aten::linalg_cholesky",
    "aten::linalg_inv",
    "aten::linalg_matrix_exp",
    "aten::linalg_qr",
    "aten::linalg_solve",
    "aten::mkldnn_rnn_layer",
    "higher_order::triton_kernel_wrapper_functional",
)
_BUILTIN_NAMESPACES = (
    "aten",
    "prims",
    "higher_order",
    "inductor",
    "_c10d_functional",
    "",
)


def op_list(stock: Callable[[], Any]) -> Any:
    """Add the ops valued here to those that become knapsack items."""
    op_types = stock()
    costly = op_types.compute_intensive_ops.copy()
    names = (name.removeprefix("aten::") for name in _FORMULAS)
    costly.update(
        getattr(torch.ops.aten, n) for n in names if hasattr(torch.ops.aten, n)
    )
    return dataclasses.replace(op_types, compute_intensive_ops=costly)


def estimate_runtime(stock: Callable[[fx.Node], float], node: fx.Node) -> float:
    counts_flops = config.activation_memory_budget_runtime_estimator == "flops"
    if counts_flops and op_name(node) in _FORMULAS and not _is_registered(node):
        return _formula_flops(node)
    return stock(node)


def _formula_flops(node: fx.Node) -> int:
    operands, formula = _FORMULAS[op_name(node)]
    sources = cast(Iterable[fx.Node], node.args[:operands])
    shapes = ([*map(traced_size, source.meta["val"].shape)] for source in sources)
    return max(formula(*shapes), 1)


def _is_registered(node: fx.Node) -> bool:
    return getattr(node.target, "_overloadpacket", None) in flop_registry


def has_flop_formula(node: fx.Node) -> bool:
    return op_name(node) in _FORMULAS or _is_registered(node)


class RerunCosts:
    """The configured estimator's value for each costly op, and 0 for a cheap one."""

    def __init__(self) -> None:
        self._known: dict[str, float] = {}

    def of(self, node: fx.Node) -> float:
        counts_flops = config.activation_memory_budget_runtime_estimator == "flops"
        is_custom = op_name(node).partition("::")[0] not in _BUILTIN_NAMESPACES
        if not has_flop_formula(node) and (counts_flops or not is_custom):
            return 0
        if op_name(node) == "higher_order::flex_attention":
            return _formula_flops(node)
        # Like layers repeat their ops, and each estimate takes a millisecond.
        shapes = fx.map_arg(node.args, lambda n: [t.shape for t in tensors_of(n)] or n)
        key = f"{node.target} {shapes} {node.kwargs}" if counts_flops else node.name
        if key not in self._known:
            self._known[key] = estimate_runtime(partitioners.estimate_runtime, node)
        return self._known[key]


def unvalued_op_warnings(
    recomputed: Iterable[fx.Node], peak_planned: bool
) -> list[str]:
    """Return a warning for each kind of op that was recomputed as if it were free."""
    messages = {}
    for node in recomputed:
        if not is_checkpointed(node) and not was_traced_in_backward(node):
            messages[op_name(node)] = _remedy(node, peak_planned)
    return [
        f"{name} will be recomputed in the backward as if it cost nothing. If it is "
        f"costly, {remedy}."
        for name, remedy in sorted(messages.items())
        if remedy
    ]


def _remedy(node: fx.Node, peak_planned: bool) -> str | None:
    name = op_name(node)
    must_save = "mark it MUST_SAVE with selective activation checkpointing"
    if name.startswith(_COSTLY_BUILTINS) and not has_flop_formula(node):
        return must_save
    if name.partition("::")[0] in _BUILTIN_NAMESPACES:
        return None
    steps = []
    own_estimator = config.activation_memory_budget_runtime_estimator != "flops"
    if not has_flop_formula(node) and (peak_planned or not own_estimator):
        steps.append("give it torch.utils.flop_counter.register_flop_formula")
    if not peak_planned and not getattr(config, "is_non_builtin_to_include", False):
        if not hasattr(config, "is_non_builtin_to_include"):
            return must_save
        steps.append("set torch._functorch.config.is_non_builtin_to_include = True")
    return f"{' and '.join(steps)}, or {must_save}" if steps else None
