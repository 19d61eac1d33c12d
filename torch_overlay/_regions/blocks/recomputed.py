"""Checkpointing a block eagerly, so that its second run leaves no trace."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn, Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from ..._step.measure.census import parts_of
from .layer_cache import as_it_is_now, is_cache
from .own_checkpoints import switched_off


class Recomputer:
    """Serves one kind of block."""

    def __init__(self) -> None:
        # By training mode: whether a run writes to its inputs or buffers.
        self._writes: dict[bool, bool] = {}

    def __call__(
        self,
        block: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_measured: Callable[[int], None] | None,
    ) -> Any:
        """``on_measured`` is told, in the backward, the bytes that a run would hold."""
        given, mode = (args, kwargs, _buffers(block)), block.training
        tensors = _tensors(given)
        versions = _versions(tensors)
        kept = tree_map(lambda a: as_it_is_now(a) if is_cache(a) else a, given)
        copies = self._writes.get(mode, True) and tree_map_only(Tensor, _copy, kept)
        forward, has_run = block.forward, False

        def run(_: Tensor) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*args, **kwargs)
            if not copies and _versions(tensors) != versions:
                raise RuntimeError(
                    f"an input or a buffer of {type(block).__name__} was changed in "
                    "place, and the backward needs it to run that block again"
                )
            again = tree_map_only(Tensor, _copy, copies) if copies else kept
            again = tree_map(lambda a: as_it_is_now(a) if is_cache(a) else a, again)
            with (
                _as_it_was(block, again[2]),
                switched_off(block, args, kwargs),
                _Measure(on_measured) if on_measured else nullcontext(),
            ):
                return block.forward(*again[0], **again[1])

        # The checkpoint takes from its arguments the devices whose draws to replay.
        anchor = torch.empty(0, device=next(block.parameters()).device)
        result = checkpoint(run, anchor, use_reentrant=False)
        now = _tensors((args, kwargs, _buffers(block)))
        is_same = list(map(id, now)) == list(map(id, tensors))
        if is_same and _versions(now) == versions:
            self._writes.setdefault(mode, False)
            copies = copies if self._writes[mode] else None
        else:
            self._writes[mode] = True
        return result


def _versions(tensors: list[Tensor]) -> list[int]:
    return [each._version for each in tensors if not each.is_inference()]


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _copy(tensor: Tensor) -> Tensor:
    """Return a copy that is not a leaf, so that the block may write to it in place."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _buffers(block: nn.Module) -> list[dict[str, Any]]:
    return [dict(each._buffers) for each in block.modules()]


@contextmanager
def _as_it_was(block: nn.Module, buffers: list[dict[str, Any]]) -> Iterator[None]:
    """Swap in copies of the buffers, so that a rerun does not update them twice."""
    present = _buffers(block)
    try:
        for module, own in zip(block.modules(), buffers):
            module._buffers.update(own)
        yield
    finally:
        for module, own in zip(block.modules(), present):
            module._buffers.update(own)


class _Measure(TorchDispatchMode):
    """Counts the storages that ops made, and that are alive at the end."""

    def __init__(self, on_measured: Callable[[int], None]) -> None:
        super().__init__()
        self._on_measured = on_measured
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **kwargs or {})
        if not any(each.alias_info for each in op._schema.returns):
            parts = (p for each in tree_leaves(result) for p in parts_of(each, None))
            self._made.update(part.untyped_storage() for part in parts)
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._on_measured(sum(storage.nbytes() for storage in self._made))
