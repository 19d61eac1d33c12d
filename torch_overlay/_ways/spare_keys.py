"""Giving some of ATen's ops a kernel at a dispatch key that PyTorch leaves unused.

A thread includes such a key only while it needs it, and other ops fall through it. A
mode would see every op, and would have to nest within the script's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.library import Library

from .._runtime.callbacks import RETRY_KEY, WATCH_KEY


WATCH, RETRY = map(torch._C._dispatch_key_parse, (WATCH_KEY, RETRY_KEY))


def register(
    key: str,
    is_wanted: Callable[[str, torch.FunctionSchema], bool],
    kernel_for: Callable[[OpOverload], Callable[..., Any]],
) -> tuple[Library, Library]:
    """The kernels last as long as the result. This takes a tenth of a second."""
    others, own = (Library(each, "IMPL") for each in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel, key)
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("aten::"):
            name, _, overload = full_name.partition(".")
            if is_wanted(full_name, torch._C._get_schema(name, overload)):
                packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
                op = getattr(packet, overload or "default")
                own.impl(op, kernel_for(op), key)
    return others, own


def keys_of_a_python_op(stock: Callable[..., Any], *args: Any) -> Any:
    """A higher-order op is dispatched in Python, which has no fallback at our keys."""
    return stock(*args).remove(WATCH).remove(RETRY)
