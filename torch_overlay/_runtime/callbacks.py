"""Our own work, which may run within the script's compiles, modes and transforms."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch


# Dispatch keys that PyTorch leaves unused. At these, writes are watched, and ops that
# run out of memory are run again.
WATCH_KEY, RETRY_KEY = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"


def keys_named(*names: str) -> torch._C.DispatchKeySet:
    keys = (torch._C.DispatchKeySet(torch._C._dispatch_key_parse(n)) for n in names)
    return functools.reduce(operator.or_, keys)


def excluding(*names: str) -> Callable[[], Any]:
    """Return what makes a context that turns these dispatch keys off."""
    return functools.partial(torch._C._ExcludeDispatchKeyGuard, keys_named(*names))


_ASIDE = excluding(
    *("Python", "PythonTLSSnapshot", "PreDispatch", WATCH_KEY, RETRY_KEY),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
)


def aside() -> Any:
    """No tape records the ops, no transform wraps them, and no write is reported.

    The context is PyTorch's own, since Ctrl-C could leave one of Python's halfway.
    """
    return _ASIDE()


def untraced(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    return functools.partial(_call_untraced, function, *args)


@torch.compiler.disable
def _call_untraced(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
