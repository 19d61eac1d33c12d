"""Memory that a CPU kernel holds while it runs, beyond its results.

The rules come from watching the allocator. CUDA kernels read strided and mixed-type
operands in place; cuDNN's workspace is not modelled.
"""

import math

import torch
from torch import fx, Tensor
from torch.utils._mode_utils import no_dispatch

from ..graph.nodes import argument, op_name, tensors_of
from ..graph.sizes import Sizes


_MATMULS = ("aten::mm", "aten::addmm")
_NEEDS_CONTIGUOUS = (
    "aten::_log_softmax",
    "aten::_log_softmax_backward_data",
    "aten::_softmax",
    "aten::_softmax_backward_data",
    "aten::native_layer_norm",
    "aten::native_layer_norm_backward",
)


def scratch_bytes(node: fx.Node, sizes: Sizes) -> int:
    results = tensors_of(node)
    if not results or results[0].device.type != "cpu":
        return 0
    name, result = op_name(node), results[0]
    operands = [t for source in node.all_input_nodes for t in tensors_of(source)]
    if name in ("aten::convolution", "aten::convolution_backward"):
        return max(
            _convolution_peak(node, sizes) - sum(map(sizes.dense_bytes, results)), 0
        )
    if name == "aten::native_batch_norm_backward":
        return sizes.dense_bytes(operands[0])
    if name == "aten::_safe_softmax":
        # It marks the entries that are minus infinity.
        return math.prod(sizes.shape(result))
    if name in _MATMULS:
        return sum(
            sizes.dense_bytes(t) for t in operands[-2:] if not _suits_blas(t, sizes)
        )
    if name in _NEEDS_CONTIGUOUS:
        return sum(
            sizes.dense_bytes(t) for t in operands if not _is_contiguous(t, sizes)
        )
    if name in ("aten::native_dropout", "aten::native_dropout_backward"):
        # The mask in the input's type, and the product before it is scaled.
        return sizes.dense_bytes(result)
    if (
        torch.Tag.pointwise in getattr(node.target, "tags", ())
        and name != "aten::where"
    ):
        widest = max((t.element_size() for t in operands if t.dim()), default=0)
        cast = (t for t in operands if t.element_size() < widest)
        return sum(math.prod(sizes.shape(t)) * widest for t in cast)
    return 0


def _is_contiguous(tensor: Tensor, sizes: Sizes) -> bool:
    expected = 1
    for size, stride in zip(sizes.shape(tensor)[::-1], tensor.stride()[::-1]):
        if size > 1 and sizes.of(stride) != expected:
            return False
        expected *= size
    return True


def _suits_blas(matrix: Tensor, sizes: Sizes) -> bool:
    strides = sorted(map(sizes.of, matrix.stride()))
    return strides[0] == 1 or min(sizes.shape(matrix)) == 1


def _convolution_peak(node: fx.Node, sizes: Sizes) -> int:
    """Return the most that a convolution holds, its results included."""
    image, weight = (argument(node, name).meta["val"] for name in ("input", "weight"))
    gradient = argument(node, "grad_output")
    output = (gradient or node).meta["val"]
    x, w, y = (
        sizes.dense_bytes(image),
        sizes.dense_bytes(weight),
        sizes.dense_bytes(output),
    )
    wants_x = gradient is not None and argument(node, "output_mask")[0]
    results = y if gradient is None else x * wants_x + w
    stride, kernel = argument(node, "stride"), sizes.shape(weight)[2:]
    if not _uses_onednn(node, image, weight, sizes):
        is_pointwise = math.prod(kernel) == math.prod(stride) == 1
        columns = (
            y // sizes.shape(output)[1] * sizes.shape(image)[1] * math.prod(kernel)
        )
        return results + (0 if is_pointwise else columns)
    if sizes.of(image.stride(1)) == 1 or sizes.of(weight.stride(1)) == 1 < math.prod(
        kernel
    ):
        return results + 2 * w

    # oneDNN works on copies whose channels are padded to whole vectors.
    channels, filters = sizes.shape(image)[1], sizes.shape(output)[1]
    few_channels = channels < 4
    padded_x = 0 if few_channels else x * _padded(channels) // channels
    padded_y = y * _padded(filters) // filters
    padded_w = w * _padded(filters) * _padded(channels) // (filters * channels)
    if gradient is None:
        return max(padded_x + padded_w + padded_y, padded_y + y)
    return max(
        wants_x * ((padded_x or x) + x * (2 if math.prod(stride) > 1 else 1)),
        wants_x * x + padded_x + padded_y + padded_w,
        wants_x * x + padded_w + w,
    )


def _padded(channels: int) -> int:
    vector = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return -(-channels // vector) * vector


def _uses_onednn(node: fx.Node, image: Tensor, weight: Tensor, sizes: Sizes) -> bool:
    names = ("stride", "padding", "dilation", "transposed")
    settings = [argument(node, name) for name in (*names, "output_padding", "groups")]
    if any(
        source.meta.get("val").__class__ is torch.SymInt
        for source in node.all_input_nodes
    ):
        return True
    with no_dispatch():
        # One element each, with no symbolic size on which to guard.
        x, w = (
            torch.empty((), dtype=t.dtype, device="cpu").expand(sizes.shape(t))
            for t in (image, weight)
        )
        backend = torch._C._select_conv_backend(x, w, None, *settings, None)  # type: ignore[attr-defined]
    return "Mkldnn" in str(backend)
