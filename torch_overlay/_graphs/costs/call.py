"""One call of a kernel, with numbers in place of symbols."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, Tensor

from ..graph.nodes import tensors_of
from ..graph.ops import op_name
from ..graph.sizes import is_dense, Sizes


class Layout(NamedTuple):
    shape: list[int]
    strides: list[int]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_reduced(self) -> bool:
        """Kernels compute on these types in fp32."""
        return self.dtype in (torch.float16, torch.bfloat16)

    @property
    def is_dense(self) -> bool:
        return is_dense(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        strides = [stride for size, stride in zip(self.shape, self.strides) if size > 1]
        return self.is_dense and strides == sorted(strides, reverse=True)

    @property
    def copy_if_strided(self) -> int:
        return 0 if self.is_contiguous else self.bytes


class Call(NamedTuple):
    name: str  # as in "aten::mm"
    is_pointwise: bool
    arguments: dict[str, Any]  # by their names in the schema, with tensors as layouts
    operands: list[Layout]
    results: list[Layout]

    @property
    def largest_bytes(self) -> int:
        return max(each.bytes for each in (*self.operands, *self.results))


def call_of(
    node: fx.Node, sizes: Sizes, restride: Callable[[Layout], Layout] = lambda x: x
) -> Call:
    """``restride`` gives an operand's layout, where the compiler chose another."""
    operands: list[Layout] = []

    def layout(tensor: Tensor) -> Layout:
        return Layout(sizes.shape(tensor), sizes.strides(tensor), tensor.dtype)

    def concrete(source: fx.Node) -> Any:
        value = source.meta.get("val")
        if not isinstance(value, Tensor):
            return sizes.of(value)
        operands.append(restride(layout(value)))
        return operands[-1]

    args, kwargs = fx.map_arg((node.args, node.kwargs), concrete)  # type: ignore[misc]
    parameters = getattr(getattr(node.target, "_schema", None), "arguments", ())
    arguments = {p.name: p.default_value for p in parameters}
    arguments |= {p.name: value for p, value in zip(parameters, args)} | dict(kwargs)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    results = list(map(layout, tensors_of(node)))
    return Call(op_name(node), is_pointwise, arguments, operands, results)
