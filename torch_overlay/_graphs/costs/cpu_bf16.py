"""oneDNN's buffers on processors that multiply bf16 in vectors: AVX-512 BF16, no AMX.

There each thread packs the blocks that it works on, so a kernel's scratch follows the
blocks and the threads, and not the size of the result.
"""

import math
import os

import torch

from .call import Call, Layout


_BF16, _FP32 = 2, 4
# The largest block of a result, and how many blocks of columns a thread sums at once.
_ROWS, _COLUMNS, _COLUMN_BLOCKS = 256, 64, 16
_DEPTH, _LONG_DEPTH = 512, 1024
_LINE = 32  # elements in a cache line
_BOOKKEEPING_BYTES = 1536  # for each thread
# PyTorch does not call oneDNN for this many multiplications, or fewer.
_SMALL_PRODUCT = 16**3
_CHANNELS = 16  # a convolution pads its channels to a multiple of this
# The most seen of a convolution's tables for one thread, with and without a stride.
_STRIDED_TABLE_BYTES, _TABLE_BYTES = 48 * 1024, 24 * 1024
_TABLE_ENTRY_BYTES = 64  # more, for each position in the window


def multiplies_in_vectors(dtype: torch.dtype) -> bool:
    is_capped = _cap() in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return convolves_in_vectors(dtype) and _has("avx512_bf16") and not is_capped


def convolves_in_vectors(dtype: torch.dtype) -> bool:
    """With AVX-512 alone, a convolution emulates bf16 in much the same kernels."""
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():
        return False
    uses_amx = _has("amx_tile") and ("AMX" in _cap() or "AVX512_CORE" not in _cap())
    return not uses_amx and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _cap() -> str:
    """oneDNN uses no instructions beyond those that this variable names."""
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return cap.upper()


def _has(feature: str) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):  # from 2.11
        return bool(torch.cpu.get_capabilities().get(feature))
    return getattr(torch.cpu, f"_is_{feature}_supported")()


def matmul_buffers(
    rows: int,
    depth: int,
    columns: int,
    is_transposed: bool,
    threads: int,
    batch: int = 1,
) -> int:
    """Return the most that a matmul holds. ``is_transposed`` is of the left operand."""
    if batch * rows * depth * columns <= _SMALL_PRODUCT:
        return 0
    is_long = depth > _LONG_DEPTH and not is_transposed
    step = _round_up(min(depth, _LONG_DEPTH if is_long else _DEPTH), _LINE)
    height = min(rows, _ROWS)
    # Rows that lie a large power of two apart would evict each other from the cache.
    is_power_of_two = depth & (depth - 1) == 0
    packs_left = is_transposed or (is_power_of_two and depth >= 4096 and rows >= 1024)
    left = height * (step + _LINE * (step >= _DEPTH)) * packs_left
    right = step * _COLUMNS
    sums = height * min(columns, _COLUMNS)
    if packs_left and depth > _DEPTH and columns > _COLUMNS:
        sums = height * min(_round_up(columns, _COLUMNS), _COLUMN_BLOCKS * _COLUMNS)
    lacks_work = batch == 1 and threads * _COLUMNS >= columns + _COLUMNS
    if is_transposed and lacks_work and is_power_of_two and depth >= 2048:
        # The threads share out the depth, and each sums a whole result.
        sums = max(sums, rows * _round_up(columns, min(columns, _COLUMNS)))
    return threads * ((left + right) * _BF16 + sums * _FP32 + _BOOKKEEPING_BYTES)


def convolution_buffers(call: Call, threads: int, channels_last: bool) -> int:
    """Return the most that a convolution holds, once its operands are in order.

    oneDNN has many kernels to choose from, so this covers each that may serve.
    """
    given = call.arguments
    image, gradient = given["input"], given.get("grad_output")
    output, weight = gradient or call.results[0], given["weight"]
    is_transposed, is_strided = given["transposed"], math.prod(given["stride"]) > 1
    window = math.prod(weight.shape[2:])
    # Each group is padded on its own only where the channels come last.
    groups = given["groups"] if channels_last else 1
    if _has_depthwise_kernel(call):
        w = _padded(image) * window * _BF16
        own = 2 * w
        if gradient is not None and is_strided:
            # The image's gradient comes from the general kernel.
            own, w = own + _sample(call, output, 1), w * 2 * _CHANNELS
    else:
        pairs = _padded(image, given["groups"]) * _padded(output, given["groups"])
        w = pairs // given["groups"] * window * _BF16
        if not channels_last:
            ungrouped = _padded(image) * _padded(output) // given["groups"]
            w = min(w, 2 * _CHANNELS * ungrouped * window * _BF16)
        own = max(_blocks(call, groups, w), _patches(call, channels_last))
    own += _STRIDED_TABLE_BYTES if is_strided else _TABLE_BYTES
    held = w * (1 + is_transposed) + threads * (own + window * _TABLE_ENTRY_BYTES)
    x, y = (each.bytes // each.shape[1] * _padded(each) for each in (image, output))
    if is_transposed and given.get("bias"):
        held += 2 * y  # the bias is added to the whole result in fp32
    if channels_last:
        return held
    # Any other image is copied with its channels padded, and twice if it is enlarged.
    if gradient is not None:
        return max(held + x + y, 2 * x * is_strided)
    return max(held + x + y - output.bytes, y * (1 + (is_transposed and is_strided)))


def _has_depthwise_kernel(call: Call) -> bool:
    """With one channel in a group, the backward has a kernel only for usual windows."""
    given = call.arguments
    image, weight = given["input"], given["weight"]
    is_depthwise = image.shape[1] == weight.shape[0] == given["groups"] > 1
    if not is_depthwise or given["transposed"] or len(image.shape) > 4:
        return False
    is_usual = weight.shape[2:] == [3, 3] and min(image.shape[2:]) >= 3
    is_usual &= {*given["padding"], *given["dilation"]} == {1}
    return is_usual or "grad_output" not in given


def _blocks(call: Call, groups: int, weight_bytes: int) -> int:
    """Return what one thread holds in the kernels that work on blocks of channels."""
    given = call.arguments
    output = given.get("grad_output") or call.results[0]
    x, y = (_sample(call, each, groups) for each in (given["input"], output))
    is_pointwise = math.prod(given["weight"].shape[2:]) == 1
    if "grad_output" in given:
        # The weight's gradient is summed in fp32, from samples that are transposed.
        return x * (1 + is_pointwise) + y + 2 * weight_bytes
    if is_pointwise:
        # It gathers the pixels that a stride leaves, and sums in fp32.
        return x * (math.prod(given["stride"]) > 1) + 2 * y
    return (x + y) * given["transposed"]


def _patches(call: Call, channels_last: bool) -> int:
    """Return what one thread holds in the kernel of last resort, which unfolds."""
    given = call.arguments
    image, groups = given["input"], given["groups"]
    output = given.get("grad_output") or call.results[0]
    is_ragged = groups > 1 and any(
        each.shape[1] // groups % _CHANNELS for each in (image, output)
    )
    is_backward, is_strided = "grad_output" in given, math.prod(given["stride"]) > 1
    enlarges = given["transposed"] or (is_backward and is_strided)
    is_dilated = max(given["dilation"]) > 1
    if not ((is_ragged and not channels_last) or (enlarges and is_dilated)):
        return 0
    coarse, fine = (image, output) if given["transposed"] else (output, image)
    patch = fine.shape[1] // groups * math.prod(given["weight"].shape[2:])
    patches = patch * math.prod(coarse.shape[2:])
    sums = max(math.prod(each.shape[1:]) for each in (image, output))
    if not is_backward and not given["transposed"]:
        return patches * _BF16 + sums * _FP32
    return (patches + sums + 4 * given["weight"].numel * is_backward) * _FP32


def _sample(call: Call, image: Layout, groups: int) -> int:
    """Return the size of a copy of one sample, with room for the window to overhang."""
    given = call.arguments
    window = given["weight"].shape[2:]
    margins = [(side - 1) * max(given["dilation"]) for side in window]
    margins[-1] += 2 * max(given["stride"])
    sides = (side + margin for side, margin in zip(image.shape[2:], margins))
    return _padded(image, groups) * math.prod(sides) * _BF16


def _padded(image: Layout, groups: int = 1) -> int:
    return groups * _round_up(image.shape[1] // groups, _CHANNELS)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
