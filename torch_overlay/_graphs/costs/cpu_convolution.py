"""The memory that a convolution holds on the CPU, from watching the allocator."""

import math

import torch
from torch.utils._mode_utils import no_dispatch

from .call import Call, Layout
from .cpu_bf16 import convolution_buffers, convolves_in_vectors


# oneDNN reads an image with fewer channels than this as it is.
_FEWEST_BLOCKED_CHANNELS = 4
# The most seen of what oneDNN holds for one thread.
_THREAD_BUFFER_BYTES = 24 * 1024


def convolution_scratch(call: Call, threads: int) -> int:
    image, weight = call.arguments["input"], call.arguments["weight"]
    channels_last = _is_channels_last(image) or _is_channels_last(weight)
    operands = filter(None, (image, weight, call.arguments.get("grad_output")))
    copies = sum(_reordered(each, channels_last) for each in operands)
    backend = _backend(call)
    # oneDNN's backend for transposed convolutions has no name in Python.
    if convolves_in_vectors(image.dtype) and "Slow" not in backend:
        return copies + convolution_buffers(call, threads, channels_last)
    if "Mkldnn" not in backend:
        return copies + _unfolded(call, threads)
    if channels_last:
        # Each thread has buffers, and sums the weight's gradient apart.
        buffers = (2 * threads - 1) * _THREAD_BUFFER_BYTES
        return copies + (threads + 1) * weight.bytes + buffers
    results = sum(each.bytes for each in call.results)
    scratch = max(_blocked_peak(call, threads) - results, 0)
    upsamples = call.arguments["transposed"] != ("grad_output" in call.arguments)
    if upsamples and math.prod(call.arguments["stride"]) > 1:
        # That kernel reorders the weight twice, and gives each thread a buffer.
        scratch = max(scratch, 2 * weight.bytes + threads * _THREAD_BUFFER_BYTES)
    return copies + scratch


def _is_channels_last(layout: Layout) -> bool:
    is_image = len(layout.shape) >= 4 and layout.is_dense
    return is_image and not layout.is_contiguous and layout.strides[1] == 1


def _reordered(operand: Layout, channels_last: bool) -> int:
    """Return the size of the copy that puts an operand in the kernel's order."""
    if not channels_last:
        return operand.copy_if_strided
    is_either = 1 in (operand.shape[1], math.prod(operand.shape[2:]))
    suits = _is_channels_last(operand) or (is_either and operand.is_contiguous)
    return 0 if suits else operand.bytes


def _unfolded(call: Call, threads: int) -> int:
    """Without oneDNN, a convolution is a matmul on the image's unfolded patches."""
    given = call.arguments
    image, weight, groups = given["input"], given["weight"], given["groups"]
    output = given.get("grad_output") or call.results[0]
    coarse, fine = (image, output) if given["transposed"] else (output, image)
    kernel = math.prod(weight.shape[2:])
    patches = coarse.bytes // coarse.shape[1] * fine.shape[1] * kernel // groups
    if kernel == math.prod(given["stride"]) == 1:
        patches = 0
    scratch = patches * (2 if given["transposed"] and threads > 1 else 1)
    if groups > 1:
        # Each group runs alone, and the results are joined.
        joined = sum(each.bytes for each in call.results) + image.bytes // groups
        scratch = max(scratch, joined)
    return scratch + (threads - 1) * weight.bytes


def _blocked_peak(call: Call, threads: int) -> int:
    """oneDNN works on copies whose channels are padded to whole vectors.

    Returns the most that it holds, the results included.
    """
    given = call.arguments
    image, weight, gradient = given["input"], given["weight"], given.get("grad_output")
    output = gradient or call.results[0]
    x, w, y = image.bytes, weight.bytes, output.bytes
    channels, filters = image.shape[1], output.shape[1]
    is_blocked = channels >= _FEWEST_BLOCKED_CHANNELS
    padded_x = x * _padded(channels) // channels * is_blocked
    padded_y = y * _padded(filters) // filters
    padded_w = w * _padded(filters) * _padded(channels) // (filters * channels)
    if gradient is None:
        return max(padded_x + padded_w + padded_y, padded_y + y)
    wants_x, is_strided = given["output_mask"][0], math.prod(given["stride"]) > 1
    further_threads = (threads - 1) * (padded_w + _THREAD_BUFFER_BYTES)
    signals = 0
    if is_strided and math.prod(image.shape[2:-1]) == 1:
        # Each thread copies a row, which is all of a signal. A ragged end takes more.
        batch, is_ragged = image.shape[0], image.shape[-1] % given["stride"][-1] > 0
        signals = threads * padded_y + is_ragged * 2 * min(threads, batch) * padded_x
        signals //= batch
    return max(
        wants_x * (padded_x + padded_y + signals),
        wants_x * ((padded_x or x) + x * (2 if is_strided else 1)),
        wants_x * x + padded_x + padded_y + padded_w + further_threads,
        wants_x * x + padded_w + w,
    )


def _padded(channels: int) -> int:
    vector = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return -(-channels // vector) * vector


def _backend(call: Call) -> str:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    settings = [call.arguments[name] for name in names]
    with no_dispatch():
        # One element each is enough to ask.
        x, w = (
            torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape)
            for each in (call.arguments["input"], call.arguments["weight"])
        )
        backend = torch._C._select_conv_backend(x, w, None, *settings, None)  # type: ignore[attr-defined]
    return str(backend)
