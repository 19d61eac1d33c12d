"""Linear layers with packed weights, as far as their memory goes."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn, Tensor


class Packing(NamedTuple):
    bits: int
    scale_bytes: float  # for each weight
    compute: torch.dtype | None = None  # None for the input's type

    def bytes_for(self, weights: int) -> int:
        return math.ceil(weights * (self.bits / 8 + self.scale_bytes))


def packing_of(config: dict[str, Any]) -> Packing:
    """Read a ``quantization_config`` of ``transformers``."""
    method = str(config.get("quant_method", "bitsandbytes")).lower()
    if method == "bitsandbytes" and config.get("load_in_4bit"):
        # A scale in fp32 for each 64 weights, or one byte with a scale for each 256.
        is_double = config.get("bnb_4bit_use_double_quant")
        compute = getattr(torch, str(config.get("bnb_4bit_compute_dtype") or "float32"))
        return Packing(4, (1 + 4 / 256) / 64 if is_double else 4 / 64, compute)
    if method == "bitsandbytes" and config.get("load_in_8bit"):
        return Packing(8, 0)
    bits, group = config.get("bits"), config.get("group_size", 128)
    if method in ("gptq", "awq") and bits in (2, 3, 4, 8) and isinstance(group, int):
        # A scale in half precision and a packed zero, for each group.
        return Packing(bits, (2 + bits / 8) / group if group > 0 else 0)
    raise ValueError(
        f"its quantization ({method}) cannot be estimated. Those of bitsandbytes, GPTQ "
        "and AWQ can."
    )


class PackedLinear(nn.Linear):
    """It stands for a layer of any of those libraries."""

    def __init__(
        self, layer: nn.Module, widths: tuple[int, int], packing: Packing
    ) -> None:
        super().__init__(*widths, device="meta")
        self.compute_dtype = packing.compute
        size = packing.bytes_for(math.prod(widths))
        packed = torch.empty(size, dtype=torch.uint8, device="meta")
        self.weight, self.bias = nn.Parameter(packed, False), layer.bias  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        return packed_forward(self, x)


def is_packed(module: nn.Module) -> bool:
    """True of a layer of bitsandbytes, and of one that stands for it."""
    weight = module._parameters.get("weight")
    is_marked = hasattr(weight, "quant_state") or hasattr(weight, "SCB")
    return type(module) is PackedLinear or (is_marked and isinstance(module, nn.Linear))


def packed_forward(layer: Any, x: Tensor) -> Tensor:
    given = x.to(getattr(layer, "compute_dtype", None) or x.dtype)
    result = _PackedProduct.apply(given, layer.weight, layer.out_features)
    return (result if layer.bias is None else result + layer.bias).to(x.dtype)


def weight_bytes(name: str, weight: Tensor) -> int:
    """Count the scales that bitsandbytes keeps too, and refuse what is unknown."""
    if type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ValueError(
            f"{name} is a {type(weight).__name__}, whose memory cannot be estimated"
        )
    if not hasattr(weight, "quant_state"):
        return weight.nbytes
    if (state := weight.quant_state) is None:  # it is packed when it reaches a device
        is_double = {"bnb_4bit_use_double_quant": weight.compress_statistics}  # type: ignore[attr-defined]
        return packing_of({"load_in_4bit": True, **is_double}).bytes_for(weight.numel())
    states = filter(None, (state, state.state2))
    return weight.nbytes + sum(each.absmax.nbytes for each in states)


class _PackedProduct(torch.autograd.Function):
    """Each half dequantizes the weight, and nothing is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, width: int) -> Tensor:
        ctx.packed, ctx.width = packed, x.shape[-1]
        return F.linear(x, _dequantized(packed[:1], width, x.shape[-1], x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        sizes = gradient.shape[-1], ctx.width
        return (
            gradient @ _dequantized(ctx.packed[-1:], *sizes, gradient.dtype),
            None,
            None,
        )


def _dequantized(start: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return start.flatten()[:1].expand(rows, columns).to(dtype, copy=True).contiguous()
