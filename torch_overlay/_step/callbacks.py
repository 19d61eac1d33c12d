"""Our own work, which may run within the script's compiles, modes and transforms."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch


@contextmanager
def aside() -> Iterator[None]:
    """No tape records the ops, and no transform wraps their results."""
    with no_dispatch(), torch._C._DisableFuncTorch():
        yield


def untraced(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    return functools.partial(_call_untraced, function, *args)


@torch.compiler.disable
def _call_untraced(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
