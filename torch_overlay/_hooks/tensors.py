"""Reading a graph's traced values without adding guards on their sizes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves


# What the partitioner assumes for a size that depends on data.
_UNKNOWN_SIZE = 4096


def traced_size(size: Any) -> int:
    """Return the value that a size had when the graph was traced."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(
        expression.xreplace(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE))
    )


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storages_of(nodes: Iterable[fx.Node]) -> dict[StorageWeakRef, int]:
    """Return the bytes of each distinct storage that these nodes' tensors lie in."""
    return {
        StorageWeakRef(tensor.untyped_storage()): storage_bytes(tensor)
        for node in nodes
        for tensor in tensors_of(node)
        if tensor.layout == torch.strided
    }


def storage_bytes(tensor: torch.Tensor) -> int:
    return traced_size(tensor.untyped_storage().nbytes())
