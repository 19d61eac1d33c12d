"""What a graph's inputs are in the user's code."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn, Tensor
from torch._guards import TracingContext
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._core.graph.sizes import Sizes
from .._core.size_guards import text_of
from .._report.text import dotted_path


def names_of(inputs: list[fx.Node]) -> tuple[str, ...]:
    """Return a path in the user's code for each, or else its name in the graph."""
    known = dict(_traced_storages()) if inputs else {}
    return tuple(
        next((known[s] for s in Sizes().storages([node]) if s in known), node.name)
        for node in inputs
    )


def leaves_among(inputs: list[fx.Node]) -> set[fx.Node]:
    """Return the inputs that are plain leaves, which their fake values do not show."""
    storages = {
        StorageWeakRef(fake.untyped_storage())
        for real, fake, _ in _traced_tensors()
        if type(real) in (Tensor, nn.Parameter) and real.layout == torch.strided
        if real.is_leaf and real.requires_grad
    }
    return {n for n in inputs if not storages.isdisjoint(Sizes().storages([n]))}


def _traced_tensors() -> Iterator[tuple[Tensor, Tensor, Any]]:
    context: Any = TracingContext.try_get()
    for real, origin in getattr(context, "tensor_to_context", {}).items():
        fake = context.fake_mode.fake_tensor_converter._get_memo(real)
        if fake is not None:
            yield real, fake, origin


def _traced_storages() -> Iterator[tuple[StorageWeakRef, str]]:
    for _, fake, origin in _traced_tensors():
        if source := getattr(origin, "tensor_source", None):
            yield from _storages_in(fake, dotted_path(text_of(source)))


def _storages_in(tensor: Tensor, name: str) -> Iterator[tuple[StorageWeakRef, str]]:
    if is_traceable_wrapper_subclass(tensor):
        for part in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, part), Tensor):
                yield from _storages_in(inner, f"{name}.{part}")
    elif not tensor.is_sparse:
        yield StorageWeakRef(tensor.untyped_storage()), name
