"""Memory that a GPU kernel holds while it runs, beyond its operands and results.

The rules come from the kernels' sources. A kernel that has none is given some.
"""

import math

from .call import Call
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
    rows, columns = rows + -rows % _ROW_BLOCK, columns + -columns % _COLUMN_BLOCK
    # The query's gradient, and one sum for each row.
    scratch = math.prod(batch) * rows * (columns + 1) * _FP32
    if (repeats := query.shape[-3] // key.shape[-3]) > 1:
        # Grouped heads get a gradient for each query head first.
        scratch += repeats * (key.bytes + call.arguments["value"].bytes)
    if "efficient" in call.name and query.is_reduced:
        scratch += (key.numel + call.arguments["value"].numel) * _FP32
    return scratch
