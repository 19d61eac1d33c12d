"""The memory that a convolution holds on the CPU, from watching the allocator."""

import math

import torch
from torch.utils._mode_utils import no_dispatch

from .call import Call, Layout


# oneDNN reads an image with fewer channels than this as it is.
_FEWEST_BLOCKED_CHANNELS = 4
# The most seen of what oneDNN holds for one thread.
_THREAD_BUFFER_BYTES = 24 * 1024


def convolution_scratch(call: Call, threads: int) -> int:
    image, weight = call.arguments["input"], call.arguments["weight"]
    gradient = call.arguments.get("grad_output")
    # Only images can be channels last. Any other layout is copied first.
    channels_last = _is_channels_last(image) or _is_channels_last(weight)
    copies = sum(
        0
        if channels_last and _is_channels_last(each, True)
        else each.bytes
        if channels_last
        else each.copy_if_strided
        for each in (image, weight, gradient)
        if each
    )
    results = sum(each.bytes for each in call.results)
    return copies + max(_peak(call, channels_last, threads) - results, 0)


def _is_channels_last(layout: Layout, or_ambiguous: bool = False) -> bool:
    if len(layout.shape) < 4 or not layout.is_dense:
        return False
    if layout.is_contiguous:
        return or_ambiguous and 1 in (layout.shape[1], math.prod(layout.shape[2:]))
    return layout.strides[1] == 1


def _peak(call: Call, channels_last: bool, threads: int) -> int:
    """Return the most that the kernel holds, its results included."""
    given = call.arguments
    image, weight, gradient = given["input"], given["weight"], given.get("grad_output")
    output = gradient or call.results[0]
    x, w, y = image.bytes, weight.bytes, output.bytes
    wants_x = gradient is not None and given["output_mask"][0]
    results = y if gradient is None else x * wants_x + w
    stride, kernel = given["stride"], weight.shape[2:]
    channels, filters = image.shape[1], output.shape[1]
    if not _uses_onednn(call):
        is_pointwise = math.prod(kernel) == math.prod(stride) == 1
        positions = (
            x // channels * filters if given["transposed"] else y // filters * channels
        )
        columns = (
            0 if is_pointwise else positions * math.prod(kernel) // given["groups"]
        )
        # Each group runs alone, and the results are joined.
        joined = results + x // given["groups"] if given["groups"] > 1 else 0
        return (
            results
            + max(columns, joined)
            + w * (threads - 1)
            + columns * (threads > 1) * given["transposed"]
        )
    # Each further thread sums the weight's gradient apart, or packs rows of the image.
    per_thread = w + _THREAD_BUFFER_BYTES
    if channels_last:
        return (
            results
            + 2 * w
            + threads * _THREAD_BUFFER_BYTES
            + (threads - 1) * per_thread
        )

    # oneDNN works on copies whose channels are padded to whole vectors.
    is_blocked = channels >= _FEWEST_BLOCKED_CHANNELS
    padded_x = x * _padded(channels) // channels * is_blocked
    padded_y = y * _padded(filters) // filters
    padded_w = w * _padded(filters) * _padded(channels) // (filters * channels)
    if gradient is None:
        return max(padded_x + padded_w + padded_y, padded_y + y)
    return max(
        wants_x * ((padded_x or x) + x * (2 if math.prod(stride) > 1 else 1)),
        wants_x * x
        + padded_x
        + padded_y
        + padded_w
        + (threads - 1) * (padded_w + _THREAD_BUFFER_BYTES),
        wants_x * x + padded_w + w,
    )


def _padded(channels: int) -> int:
    vector = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return -(-channels // vector) * vector


def _uses_onednn(call: Call) -> bool:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    settings = [call.arguments[name] for name in names]
    with no_dispatch():
        # One element each is enough to ask.
        x, w = (
            torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape)
            for each in (call.arguments["input"], call.arguments["weight"])
        )
        backend = torch._C._select_conv_backend(x, w, None, *settings, None)  # type: ignore[attr-defined]
    return "Mkldnn" in str(backend)
