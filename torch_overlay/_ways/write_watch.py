"""Hearing of each op that writes to a tensor, before it does, through whichever alias.

A thread watches only while some call awaits its backward.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_tls_set_dispatch_key_included

from .._runtime.callbacks import excluding, WATCH_KEY
from .._state import state
from .autocast_reach import register_autocast_kernels
from .op_facts import argument
from .retries import stop_retrying
from .spare_keys import register, WATCH


# Their schemas declare a write, and they change no values.
_HARMLESS = ("record_stream", "requires_grad_", "retain_grad", "set_data", "_backward")

Report = Callable[[list[Tensor], bool], None]  # and whether their versions will move


def start_watching() -> None:
    _dispatch_tls_set_dispatch_key_included(WATCH, True)


def stop_watching() -> None:
    _dispatch_tls_set_dispatch_key_included(WATCH, False)
    stop_retrying()


def register_kernels(report: Report) -> None:
    """``report`` gets the tensors that an op of a watching thread is about to write."""
    with state.lock:
        if state.write_kernels is None:
            kernel_for = functools.partial(_kernel_for, report=report)
            state.write_kernels = register(WATCH_KEY, _writes, kernel_for)
            register_autocast_kernels(state.write_kernels[1])


def _writes(name: str, schema: torch.FunctionSchema) -> bool:
    return schema.is_mutable and schema.name.removeprefix("aten::") not in _HARMLESS


def _kernel_for(op: Any, report: Report) -> Callable[..., Any]:
    written = [
        (place, each.name)
        for place, each in enumerate(op._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]

    moves_versions = "fused" not in op._schema.name
    unwatched = excluding(WATCH_KEY)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with unwatched(), torch._C.DisableTorchFunction():
            for formal in written:
                if (given := argument(formal, args, kwargs)) is not None:
                    report(given if type(given) is list else [given], moves_versions)
            return op._op(*args, **kwargs)

    return kernel
