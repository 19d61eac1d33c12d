"""Giving the partitioner a value for the ops that it cannot value, or saying so."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._functorch import config

from .._graphs.costs.flops import flops_of, has_flop_formula, is_custom, OWN_FORMULAS
from .._graphs.graph.nodes import is_checkpointed, was_traced_in_backward
from .._graphs.graph.ops import op_name
from .._graphs.graph.sizes import Sizes
from .._graphs.policy.setting import configured_estimator
from .._graphs.rewrites.custom_costs import has_a_cost
from .._state import state
from .traced_kernels import only_moves_bytes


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


def op_list(stock: Callable[[], Any]) -> Any:
    """Add the ops that we value to those that become knapsack items."""
    op_types = stock()
    costly = op_types.compute_intensive_ops.copy()
    for namespace, name in (each.split("::") for each in OWN_FORMULAS):
        if op := getattr(getattr(torch.ops, namespace), name, None):
            costly.add(op)
    return dataclasses.replace(op_types, compute_intensive_ops=costly)


def estimate_runtime(stock: Callable[[fx.Node], float], node: fx.Node) -> float:
    if configured_estimator() is None and op_name(node) in OWN_FORMULAS:
        return flops_of(node, Sizes())
    return stock(node)


def unvalued_op_warnings(
    recomputed: Iterable[fx.Node], peak_planned: bool
) -> list[str]:
    """Return a warning for each kind of op that was recomputed as if it were free."""
    messages: dict[str, str | None] = {}
    for node in recomputed:
        if not is_checkpointed(node) and not was_traced_in_backward(node):
            name = op_name(node)
            messages[name] = _remedy(node, peak_planned) or messages.get(name)
    return [
        f"{name} will be recomputed in the backward as if it cost nothing. If it is "
        f"costly, {remedy}."
        for name, remedy in sorted(messages.items())
        if remedy
    ]


def _remedy(node: fx.Node, peak_planned: bool) -> str | None:
    if (name := op_name(node)).startswith("torch_overlay::"):
        return None
    if peak_planned and only_moves_bytes(node):
        return None
    must_save = "mark it MUST_SAVE with selective activation checkpointing"
    if name.startswith(_COSTLY_BUILTINS) and not has_flop_formula(node):
        return must_save
    is_limited = state.options is not None and state.options.memory_limit is not None
    if not is_custom(node) or (peak_planned and is_limited and has_a_cost(node)):
        return None
    steps = []
    own_estimator = configured_estimator() is not None
    if not has_flop_formula(node) and (peak_planned or not own_estimator):
        steps.append("give it torch.utils.flop_counter.register_flop_formula")
    if not peak_planned and not getattr(config, "is_non_builtin_to_include", False):
        if not hasattr(config, "is_non_builtin_to_include"):  # before 2.10
            return must_save
        steps.append("set torch._functorch.config.is_non_builtin_to_include = True")
    return f"{' and '.join(steps)}, or {must_save}" if steps else None
