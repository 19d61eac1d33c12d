"""What a graph's inputs are in the user's code."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn, Tensor
from torch._guards import TracingContext
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._graphs.dynamic.size_guards import text_of
from .._graphs.graph.sizes import Sizes
from .._report.text import dotted_path
from .._state import state


class Inputs(NamedTuple):
    """Inputs' names, and which are leaves, keyed by their fake tensors' storages."""

    names: dict[StorageWeakRef, str]
    leaves: set[StorageWeakRef]


def names_of(inputs: list[fx.Node]) -> tuple[str, ...]:
    """Return a path in the user's code for each, or else its name in the graph."""
    known = _inputs().names if inputs else {}
    return tuple(
        next((known[s] for s in Sizes().storages([node]) if s in known), node.name)
        for node in inputs
    )


def leaves_among(inputs: list[fx.Node]) -> set[fx.Node]:
    leaves = _inputs().leaves
    return {n for n in inputs if not leaves.isdisjoint(Sizes().storages([n]))}


def traced_inputs() -> Inputs:
    """Read them from Dynamo's compile, the only place that knows the real tensors."""
    context: Any = TracingContext.try_get()
    inputs = Inputs({}, set())
    for real, origin in getattr(context, "tensor_to_context", {}).items():
        if (fake := context.fake_mode.fake_tensor_converter._get_memo(real)) is None:
            continue
        if source := getattr(origin, "tensor_source", None):
            inputs.names.update(_storages_in(fake, dotted_path(text_of(source))))
        is_plain = type(real) in (Tensor, nn.Parameter) and real.layout == torch.strided
        if is_plain and real.is_leaf and real.requires_grad:
            inputs.leaves.add(StorageWeakRef(fake.untyped_storage()))
    return inputs


def _inputs() -> Inputs:
    compiling = state.compiling.get()
    return traced_inputs() if compiling is None else compiling.inputs


def _storages_in(tensor: Tensor, name: str) -> Iterator[tuple[StorageWeakRef, str]]:
    if is_traceable_wrapper_subclass(tensor):
        for part in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, part), Tensor):
                yield from _storages_in(inner, f"{name}.{part}")
    elif not tensor.is_sparse:
        yield StorageWeakRef(tensor.untyped_storage()), name
