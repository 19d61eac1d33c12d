"""Giving numbers to a graph's symbolic sizes, without adding guards on them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .nodes import tensors_of


# What the partitioner assumes for a size that depends on data.
_UNKNOWN_SIZE = 4096


@dataclass(frozen=True)
class Sizes:
    """The sizes at which to plan: each symbol's value, or none for the traced ones."""

    values: Mapping[Any, int] = field(default_factory=dict)
    # For symbols that depend on data. A joint graph adds its own.
    bounds: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)
    # Like layers repeat their sizes, and sympy is slow.
    _known: dict[Any, int] = field(default_factory=dict, init=False, compare=False)

    def of(self, size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        if not self.values and size.node.hint is not None:
            return int(size.node.hint)
        return self.evaluate(size.node.expr, size.node.shape_env)

    def evaluate(self, expression: Any, shape_env: Any) -> int:
        if isinstance(expression, int):
            return expression
        if expression in self._known:
            return self._known[expression]
        is_renamed = hasattr(shape_env, "backed_var_to_val")  # from 2.11
        traced = shape_env.backed_var_to_val if is_renamed else shape_env.var_to_val
        numbers = {
            symbol: self.evaluate(self.bounds[symbol], shape_env)
            if symbol in self.bounds
            else self.values.get(symbol, traced.get(symbol, _UNKNOWN_SIZE))
            for symbol in expression.free_symbols
        }
        return self._known.setdefault(expression, int(expression.xreplace(numbers)))

    def shape(self, tensor: Tensor) -> list[int]:
        return list(map(self.of, tensor.shape))

    def strides(self, tensor: Tensor) -> list[int]:
        return list(map(self.of, tensor.stride()))

    def dense_bytes(self, tensor: Tensor) -> int:
        """Return the size of a contiguous copy."""
        return math.prod(self.shape(tensor)) * tensor.element_size()

    def storage_bytes(self, tensor: Tensor) -> int:
        return self.of(tensor.untyped_storage().nbytes())

    def storages(self, nodes: Iterable[fx.Node]) -> dict[StorageWeakRef, int]:
        """Return the bytes of each distinct storage that the nodes' tensors lie in."""
        return {
            StorageWeakRef(tensor.untyped_storage()): self.storage_bytes(tensor)
            for node in nodes
            for tensor in tensors_of(node)
            if tensor.layout == torch.strided
        }

    def total_bytes(self, nodes: Iterable[fx.Node]) -> int:
        return sum(self.storages(nodes).values())


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Say whether the elements fill a block of memory, each once, in any order."""
    expected = 1
    for stride, size in sorted(zip(strides, shape)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True
