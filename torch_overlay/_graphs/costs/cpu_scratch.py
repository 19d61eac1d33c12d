"""Memory that a CPU kernel holds while it runs, beyond its operands and results.

The rules come from watching the allocator. A kernel that has none is given some.
"""

import math

import torch

from .call import Call
from .common_scratch import copies_for_blas, NEEDS_CONTIGUOUS, needs_no_scratch
from .cpu_bf16 import matmul_buffers, multiplies_in_vectors
from .cpu_convolution import convolution_scratch


_FP32 = 4
_PRIM_BYTES_PER_ELEMENT = 56  # seven int64, the most seen
# A transposed matrix is copied through a buffer of this many elements.
_TRANSPOSE_BLOCK = 60 * 60
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
# Attention works on blocks of keys, and of queries by how many there are.
_KEY_BLOCK, _QUERY_BLOCKS = 512, ((768, 256), (192, 64), (0, 32))
_REDUCTIONS = {
    *("aten::all", "aten::amax", "aten::amin", "aten::any", "aten::argmax"),
    *("aten::argmin", "aten::linalg_vector_norm", "aten::max", "aten::mean"),
    *("aten::min", "aten::prod", "aten::sum", "aten::var", "aten::var_mean"),
    *("aten::cumsum", "aten::std"),
}
_FRUGAL = {
    *("aten::embedding_dense_backward", "aten::index_put", "aten::_unsafe_index"),
    *("aten::_unsafe_index_put", "aten::nll_loss_backward", "aten::nll_loss_forward"),
    *("aten::gelu_backward", "aten::silu_backward", "aten::threshold_backward"),
    *("aten::sigmoid_backward", "aten::tanh_backward", "aten::where"),
}
# These take images that are contiguous or channels last, and copy any other.
_ON_IMAGES = (
    "aten::_native_batch_norm_legit",
    "aten::native_batch_norm",
    "aten::native_group_norm",
    "aten::max_pool2d_with_indices",
)


def cpu_scratch(call: Call, threads: int) -> int:
    name, operands, result = call.name, call.operands, call.results[0]
    if name == "prims::convert_element_type":
        return 0 if operands[0].is_dense else operands[0].bytes
    if name in _FRUGAL or needs_no_scratch(call):
        transposes = any(len(x.shape) == 2 and not x.is_contiguous for x in operands)
        return _TRANSPOSE_BLOCK * result.dtype.itemsize if transposes else 0
    if name in ("aten::convolution", "aten::convolution_backward"):
        return convolution_scratch(call, threads)
    if name.startswith(_ATTENTION):
        return _attention(call, threads)
    if (copies := copies_for_blas(call)) is not None:
        return copies + _matmul(call, threads)
    if name in NEEDS_CONTIGUOUS or name.startswith(_ON_IMAGES):
        return _normalization(call, threads)
    if name in _REDUCTIONS:
        return _reduction(call, threads)
    if name == "aten::_safe_softmax":
        # It marks the entries that are minus infinity, and the rows that have no other.
        marks = result.numel + math.prod(result.shape[:-1])
        return operands[0].copy_if_strided + marks
    if call.is_pointwise and name.startswith("aten::"):
        # Operands of a narrower type are cast first.
        widest = max(
            (x.dtype.itemsize for x in (*operands, result) if x.shape), default=0
        )
        return sum(x.numel * widest for x in operands if x.dtype.itemsize < widest)
    if name == "aten::logsumexp":
        return operands[0].bytes + result.bytes
    if name.startswith("prims::") and not call.is_pointwise:
        # Outside Inductor, its own ops are written in Python, with many temporaries.
        return max(call.largest_bytes, _PRIM_BYTES_PER_ELEMENT * result.numel)
    return call.largest_bytes


def _attention(call: Call, threads: int) -> int:
    query, key = call.arguments["query"], call.arguments["key"]
    *_, rows, width = query.shape
    block = next(size for least, size in _QUERY_BLOCKS if rows >= least)
    block, keys = min(block, rows), min(_KEY_BLOCK, key.shape[-2])
    scores = block * keys * (_FP32 + query.dtype.itemsize * query.is_reduced)
    if not call.name.endswith("_backward"):
        # Processors with matrix units pack the keys and the values too.
        packed = 2 * key.bytes * _has_matrix_units(query.dtype)
        return threads * (scores + block * (width + 2) * _FP32) + packed
    gradient = call.arguments["grad_out"]
    is_rows_first = (
        gradient.strides[-1] == 1 and gradient.strides[1] <= gradient.strides[2]
    )
    copy = 0 if gradient.is_dense and is_rows_first else gradient.bytes
    buffers = 0
    if multiplies_in_vectors(query.dtype):
        # Each head is a task, whose matmuls take buffers as if they had every thread.
        buffers = min(threads, math.prod(query.shape[:-2])) * max(
            matmul_buffers(block, width, keys, False, threads),
            matmul_buffers(block, keys, width, False, threads),
            matmul_buffers(keys, block, width, True, threads),
        )
    return threads * (2 * scores + block * _FP32) + copy + buffers


def _matmul(call: Call, threads: int) -> int:
    left, result = call.operands[-2], call.results[0]
    if multiplies_in_vectors(result.dtype):
        *batch, rows, columns = result.shape
        depth = left.shape[-1]
        is_transposed = left.strides[-1] != 1 or left.strides[-2] < depth
        return matmul_buffers(
            rows, depth, columns, is_transposed, threads, math.prod(batch)
        )
    return math.prod(result.shape[-2:]) * _FP32 * _has_matrix_units(result.dtype)


def _has_matrix_units(dtype: torch.dtype) -> bool:
    """Say whether oneDNN, whose buffers are not known, multiplies in this type."""
    if (
        dtype not in (torch.bfloat16, torch.float16)
        or not torch.backends.mkldnn.is_available()
    ):
        return False
    kind = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported")()


def _normalization(call: Call, threads: int) -> int:
    first = call.operands[0]
    if call.name in NEEDS_CONTIGUOUS:
        copies = sum(each.copy_if_strided for each in call.operands)
        # A norm's threads each sum the gradients of its scale and its shift.
        sums = 2 * threads * math.prod(first.shape[-1:]) if "norm" in call.name else 0
        return copies + sums * _FP32
    images = [each for each in call.operands if len(each.shape) > 2]
    if "batch_norm" in call.name:
        # Its backward makes a contiguous gradient twice.
        is_contiguous = all(each.is_contiguous for each in images)
        copies = first.bytes * (is_contiguous and call.name.endswith("_backward"))
    else:
        is_uniform = len({each.is_contiguous for each in images}) <= 1
        copies = sum(
            each.bytes for each in images if not (is_uniform and each.is_dense)
        )
    return copies + (threads + 2) * math.prod(first.shape[:2]) * _FP32


def _reduction(call: Call, threads: int) -> int:
    source, result = call.operands[0], call.results[0]
    if call.name == "aten::mean" and source.is_reduced:
        return (source.numel + result.numel) * _FP32
    is_cast = source.dtype != result.dtype and not call.name.startswith("aten::arg")
    return source.numel * result.dtype.itemsize * is_cast
