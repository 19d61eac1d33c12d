"""Recognizing the checkpoints that a model puts around its blocks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .layer_cache import is_cache


_CALLS = ("__call__", "_wrapped_call_impl", "_call_impl")


@contextmanager
def switched_off(
    block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[None]:
    """Clear the flag of ``transformers``, unless it also holds back a cache."""
    own = vars(block)
    is_on = own.get("gradient_checkpointing") is True
    if not is_on or any(map(is_cache, (*args, *kwargs.values()))):
        yield
        return
    own["gradient_checkpointing"] = False
    try:
        yield
    finally:
        own["gradient_checkpointing"] = True


def calls_a_block(function: Any, is_block: Callable[[nn.Module], bool]) -> bool:
    """Say whether a checkpointed function names a block, or something that has one."""

    def has_a_block(item: Any) -> bool:
        if isinstance(item, (list, tuple)):
            return any(isinstance(m, nn.Module) and has_a_block(m) for m in item)
        return isinstance(item, nn.Module) and any(map(is_block, item.modules()))

    def reaches(item: Any, names: tuple[str, ...]) -> bool:
        """Of a model, only the children that the code names are run."""
        if not isinstance(item, nn.Module):
            return has_a_block(item)
        if is_block(item):
            return "forward" not in names
        is_container = isinstance(item, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
        children = item._modules.items()
        return any(has_a_block(m) for n, m in children if is_container or n in names)

    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", None)
    if isinstance(function, nn.Module):
        return has_a_block(function)
    if getattr(function, "__name__", "") in _CALLS:
        return has_a_block(owner)
    if (code := getattr(function, "__code__", None)) is None:
        return False
    # A block's own forward is not called through the overlay.
    if isinstance(owner, nn.Module) and is_block(owner):
        return False
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    named = (function.__globals__.get(name) for name in code.co_names)
    known = owner, *cells, *(function.__defaults__ or ()), *named
    return any(reaches(each, code.co_names) for each in known)
