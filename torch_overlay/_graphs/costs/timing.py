"""How long an op takes, as the FLOPs that a large matmul would do meanwhile.

The figures are fixed and never measured, so that all ranks make the same plan.
"""

import math
import sys
from collections.abc import Iterator, Mapping, Set

import torch
from torch import fx, Tensor

from ..graph.nodes import base_of, tensors_of
from ..graph.ops import argument, op_name
from ..graph.sizes import Sizes


# The FLOPs that a device does while it moves one byte. A GPU's are in half precision,
# and lie between an A100's and an H100's. A CPU's tensors are often in its cache.
_GPU_FLOPS_PER_BYTE, _CPU_FLOPS_PER_BYTE = 200, 8
# And while it starts a kernel, which takes about ten microseconds.
_GPU_FLOPS_PER_LAUNCH, _CPU_FLOPS_PER_LAUNCH = 5 * 10**9, 5 * 10**5
# Between TF32 and true fp32.
_GPU_FP32_SLOWDOWN = 4
_ATTENTION_SLOWDOWN = 1.5
# Causal attention skips only whole blocks of keys.
_GPU_KEY_BLOCK, _CPU_KEY_BLOCK = 128, 512
# These read no more of an operand than they return.
_LOOKUPS = ("aten::embedding", "aten::gather", "aten::index", "aten::_unsafe_index")

# Each node that takes no room, with the buffers that its readers load in its place.
Fused = Mapping[fx.Node, Set[fx.Node]]


def time_of(node: fx.Node, flops: int, sizes: Sizes, fused: Fused, on_gpu: bool) -> int:
    """An op is bound by its arithmetic or by the bytes that it moves."""
    results = tensors_of(node)
    if node in fused or not results:
        return 0
    moved = sum(_bytes(each, sizes) for each in results)
    most_read = moved if op_name(node) in _LOOKUPS else sys.maxsize
    moved += sum(min(size, most_read) for size in _reads(node, sizes, fused))
    slowdown = _attention_slowdown(node, sizes, on_gpu) if flops else 1.0
    if on_gpu and results[0].dtype in (torch.float32, torch.float64):
        slowdown *= _GPU_FP32_SLOWDOWN
    return int(max(flops * slowdown, overhead_time(0, moved, on_gpu)))


def overhead_time(launches: int, moved_bytes: int, on_gpu: bool) -> int:
    if on_gpu:
        return launches * _GPU_FLOPS_PER_LAUNCH + moved_bytes * _GPU_FLOPS_PER_BYTE
    return launches * _CPU_FLOPS_PER_LAUNCH + moved_bytes * _CPU_FLOPS_PER_BYTE


def _reads(node: fx.Node, sizes: Sizes, fused: Fused) -> Iterator[int]:
    for source in node.all_input_nodes:
        for operand in tensors_of(source):
            if base_of(source) not in fused:
                yield _bytes(operand, sizes)
                continue
            elements = math.prod(sizes.shape(operand))
            for buffer in (
                t for each in fused[base_of(source)] for t in tensors_of(each)
            ):
                yield min(_bytes(buffer, sizes), elements * buffer.element_size())


def _bytes(tensor: Tensor, sizes: Sizes) -> int:
    """A slice is smaller than its storage, and a broadcast larger."""
    return min(sizes.dense_bytes(tensor), sizes.storage_bytes(tensor))


def _attention_slowdown(node: fx.Node, sizes: Sizes, on_gpu: bool) -> float:
    if not op_name(node).startswith("aten::_scaled_dot_product"):
        return 1
    keys = sizes.shape(argument(node, "key").meta["val"])[-2]
    return attention_slowdown(keys, argument(node, "is_causal"), on_gpu)


def attention_slowdown(keys: int, is_causal: bool, on_gpu: bool) -> float:
    """Return its time over that of a matmul with as many FLOPs as if it had no mask."""
    if not (is_causal and keys):
        return _ATTENTION_SLOWDOWN
    block = _GPU_KEY_BLOCK if on_gpu else _CPU_KEY_BLOCK
    return _ATTENTION_SLOWDOWN * min((keys + block) / (2 * keys), 1)
