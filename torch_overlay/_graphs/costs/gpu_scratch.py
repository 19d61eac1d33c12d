"""Memory that a GPU kernel holds while it runs, beyond its operands and results.

The rules come from the kernels' sources. A kernel that has none is given some.
"""

import math

import torch

from .call import Call, Layout
from .common_scratch import copies_for_blas, NEEDS_CONTIGUOUS, needs_no_scratch


# These read strided and mixed-type operands in place, and reduce in registers.
_FRUGAL = {
    *("aten::amax", "aten::amin", "aten::argmax", "aten::argmin", "aten::max"),
    *("aten::mean", "aten::min", "aten::sum", "aten::var", "aten::var_mean"),
    *("aten::native_dropout", "aten::native_dropout_backward"),
    *("aten::linalg_vector_norm", "aten::nll_loss_forward", "aten::nll_loss_backward"),
}
# Attention's backward accumulates in fp32, in whole blocks of rows and of columns.
_ROW_BLOCK, _COLUMN_BLOCK, _FP32 = 128, 32, 4
_NARROW_HEAD = 128  # wider ones have blocks of twice as many columns
# As many as the largest cards have. Flash attention's deterministic sums go by it.
_MULTIPROCESSORS = 192


def gpu_scratch(call: Call) -> int:
    if call.name.startswith("aten::_scaled_dot_product_"):
        return _attention_backward(call) if call.name.endswith("_backward") else 0
    if call.is_pointwise or call.name in _FRUGAL or needs_no_scratch(call):
        return 0
    if call.name in NEEDS_CONTIGUOUS:
        return sum(operand.copy_if_strided for operand in call.operands)
    if (copies := copies_for_blas(call)) is not None:
        return copies
    if call.name.startswith("aten::convolution"):
        # cuDNN may reorder every operand and result into its workspace.
        return sum(each.bytes for each in (*call.operands, *call.results))
    return call.largest_bytes


def _attention_backward(call: Call) -> int:
    query, key = call.arguments["query"], call.arguments["key"]
    *batch, rows, columns = query.shape
    block = _COLUMN_BLOCK * (1 if columns <= _NARROW_HEAD else 2)
    rows, columns = rows + -rows % _ROW_BLOCK, columns + -columns % block
    is_flash, heads, sums = "flash" in call.name, max(math.prod(batch), 1), 1
    if is_flash and torch.are_deterministic_algorithms_enabled():
        sums = math.ceil(_MULTIPROCESSORS / heads)
    # The query's gradient, and one sum for each row.
    scratch = heads * rows * (sums * columns + 1) * _FP32
    if "cudnn" not in call.name:
        scratch += _copy_by_token(call.operands[0])  # the result's gradient
    if is_flash:
        scratch += _copy_by_token(call.arguments["out"])
    if (repeats := query.shape[-3] // key.shape[-3]) > 1:
        # Grouped heads get a gradient for each query head first.
        scratch += repeats * (key.bytes + call.arguments["value"].bytes)
    if "efficient" in call.name and query.is_reduced:
        scratch += (key.numel + call.arguments["value"].numel) * _FP32
    return scratch


def _copy_by_token(heads: Layout) -> int:
    """The kernels copy it unless each token's heads lie side by side."""
    order = [*range(len(heads.shape) - 3), -2, -3, -1]
    shape, strides = [heads.shape[d] for d in order], [heads.strides[d] for d in order]
    return Layout(shape, strides, heads.dtype).copy_if_strided
