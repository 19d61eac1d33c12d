"""Showing the planner the matmuls in libraries' ops, so that they can run in tiles."""

from typing import Any

import torch
from torch import fx

from .._graphs.graph.ops import argument, op_name
from .._graphs.rewrites.grouped import GROUPED_MM
from .._model.blocks.refusals import CannotCompile


# The scales of the scales, under double quantization, each serve this many.
_SCALES_IN_A_BLOCK = 256


def ungroup_experts(module: fx.GraphModule) -> None:
    """Under Dynamo, transformers has an op of its own for experts not in bf16."""
    for each in (m for m in module.modules() if isinstance(m, fx.GraphModule)):
        name = "transformers::grouped_mm_fallback"
        if found := [node for node in each.graph.nodes if _name_of(node) == name]:
            for node in found:
                given = *node.args, *node.kwargs.values()
                node.target, node.args, node.kwargs = GROUPED_MM, given, {}
            each.recompile()


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "_qualified_op_name", None) or op_name(node)


def unfuse_matmuls(module: fx.GraphModule) -> None:
    """With many rows, bitsandbytes itself dequantizes and then multiplies."""
    for each in (m for m in module.modules() if isinstance(m, fx.GraphModule)):
        fused = [n for n in each.graph.nodes if op_name(n) == "bitsandbytes::gemm_4bit"]
        for node in fused:
            with each.graph.inserting_before(node):
                node.replace_all_uses_with(made := _unfused(node))
            made.meta.update(node.meta)
            each.graph.erase_node(node)
        if fused:
            each.recompile()


def _unfused(node: fx.Node) -> fx.Node:
    ops, graph = torch.ops.bitsandbytes, node.graph

    def call(function: Any, *args: Any) -> fx.Node:
        return graph.call_function(function, args)

    def given(*names: str) -> list[Any]:
        return [argument(node, name) for name in names]

    x, packed, scales, codes = given("A", "B", "absmax", "absmax_8bit")
    dtype, kind = x.meta["example_value"].dtype, x.meta["example_value"].device.type
    # The op's result then has autocast's type or its own, by the kernel that it picks.
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != dtype:
        raise CannotCompile("bnb_4bit_compute_dtype differs from autocast's type")
    if codes is not None:
        table, offset = given("absmax_code", "absmax_offset")
        how = table, _SCALES_IN_A_BLOCK, torch.float32
        scales = call(ops.dequantize_blockwise.default, codes, scales, *how)
        scales = call(torch.add, scales, offset)
    how = *given("blocksize", "quant_type", "shapeB"), dtype
    # In the shape that the backward uses, the two would be merged and then saved.
    packed = call(torch.flatten, packed)
    weight = call(ops.dequantize_4bit.default, packed, scales, *how)
    return call(torch.nn.functional.linear, x, weight, *given("bias"))
