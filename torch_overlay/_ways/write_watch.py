"""Hearing of each op that writes to a tensor, before it does, through whichever alias.

Such ops get a kernel at a dispatch key that PyTorch leaves unused. A thread includes
that key only while some call awaits its backward, and other ops fall through it.
A mode would see every op, and would have to nest within the script's own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_tls_set_dispatch_key_included

from .._runtime.callbacks import excluding, RETRY_KEY, WATCH_KEY
from .._state import state
from .autocast_reach import register_autocast_kernels
from .op_facts import argument
from .retries import stop_retrying


_KEY = torch._C._dispatch_key_parse(WATCH_KEY)
# Their schemas declare a write, and they change no values.
_HARMLESS = ("record_stream", "requires_grad_", "retain_grad", "set_data", "_backward")

Report = Callable[[list[Tensor], bool], None]  # and whether their versions will move


def start_watching() -> None:
    _dispatch_tls_set_dispatch_key_included(_KEY, True)


def stop_watching() -> None:
    _dispatch_tls_set_dispatch_key_included(_KEY, False)
    stop_retrying()


def keys_of_a_python_op(stock: Callable[..., Any], *args: Any) -> Any:
    """A higher-order op is dispatched in Python, which has no fallback at our keys."""
    return stock(*args).remove(_KEY).remove(torch._C._dispatch_key_parse(RETRY_KEY))


def register_kernels(report: Report) -> None:
    """``report`` gets the tensors that an op of a watching thread is about to write.

    The kernels stay for the process, since this takes a tenth of a second.
    """
    with state.lock:
        if state.write_kernels is not None:
            return
        others, own = (torch.library.Library(each, "IMPL") for each in ("_", "aten"))
        others.fallback(torch.library.fallthrough_kernel, WATCH_KEY)
        for full_name in torch._C._dispatch_get_all_op_names():
            library, _, rest = full_name.partition("::")
            name, _, overload = rest.partition(".")
            if library != "aten" or name in _HARMLESS:
                continue
            if torch._C._get_schema(f"aten::{name}", overload).is_mutable:
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                own.impl(op, _kernel_for(op, report), WATCH_KEY)
        register_autocast_kernels(own)
        state.write_kernels = others, own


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
