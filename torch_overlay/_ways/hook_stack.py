"""Reading autograd's stack of saved-tensor hooks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._runtime.engine import is_in_backward
from .._state import state


class Hooks(NamedTuple):
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


def top_hooks() -> Hooks | None:
    if read := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        top = read(True)
    else:
        top = next(reversed(state.saved_hooks.get()), None)
    return top and Hooks(*top)


def pop_those_of_calls() -> None:
    """Take ours off the top, where Ctrl-C has kept their calls from it."""
    while (top := top_hooks()) and hasattr(
        getattr(top.pack, "__self__", 0), "has_hooks"
    ):
        torch._C._autograd._pop_saved_tensors_default_hooks()
        top.pack.__self__.has_hooks = False  # type: ignore[attr-defined]


def remove_hooks(is_ours: Callable[[Any], bool]) -> None:
    """Take off those whose owners are ours, from under any of the script's."""
    others = []
    while (top := top_hooks()) is not None:
        torch._C._autograd._pop_saved_tensors_default_hooks()
        if is_ours(owner := getattr(top.pack, "__self__", None)):
            owner.has_hooks = False  # type: ignore[union-attr]
        else:
            others.append(top)
    for each in reversed(others):
        torch._C._autograd._push_saved_tensors_default_hooks(*each)


def is_in_a_checkpoint() -> bool:
    """True of its second run too."""
    top = top_hooks()
    return getattr(top and top.pack, "__module__", "") == "torch.utils.checkpoint"


def is_run_again() -> bool:
    """Say whether a backward is running this forward for a checkpoint.

    A hook in a backward may also run new forwards, as a cached contrastive loss does.
    """
    if not is_in_backward():
        return False
    node = torch._C._current_autograd_node()
    return top_hooks() is not None or isinstance(node, BackwardCFunction)


# Before 2.8 the stack cannot be read, so these two follow it.
def push(stock: Callable[..., None], pack: Any, unpack: Any) -> None:
    stock(pack, unpack)
    state.saved_hooks.set((*state.saved_hooks.get(), (pack, unpack)))


def pop(stock: Callable[[], None]) -> None:
    stock()
    state.saved_hooks.set(state.saved_hooks.get()[:-1])
