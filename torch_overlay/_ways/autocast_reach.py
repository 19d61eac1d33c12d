"""Telling a tape when autocast reaches the matmuls within one of PyTorch's own kernels.

A mode sees only whether the script had autocast on. The rule of an outer op, such as
``pinverse``, may have turned it off since. A kernel at autocast's key runs only if not.
"""

import functools
from typing import Any

import torch

from .op_facts import CALL_MATMULS
from .tape import tape_on_top


_KEYS = ("AutocastCPU", "AutocastCUDA")


def register_autocast_kernels(library: torch.library.Library) -> None:
    for name, overload in CALL_MATMULS.items():
        op = getattr(getattr(torch.ops.aten, name), overload)
        for key in _KEYS:
            library.impl(op, functools.partial(_run, op), key, with_keyset=True)


def _run(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    for each in _KEYS:
        keys = keys.remove(torch._C._dispatch_key_parse(each))
    if (tape := tape_on_top()) is None:
        return op.redispatch(keys, *args, **kwargs)
    tape.is_autocast_on = True
    try:
        return op.redispatch(keys, *args, **kwargs)
    finally:
        tape.is_autocast_on = False
