"""Giving an op that runs out of memory what we hold and the script would have freed.

The code after the last block may need more than any pass has shown, as when a loss gets
a new term. CUDA's allocator lets nothing free memory before it raises. So each op that
only makes new tensors gets a kernel at an unused dispatch key, which runs it again. A
thread includes that key only from the last block to the backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _dispatch_tls_set_dispatch_key_included

from .._runtime.callbacks import excluding, RETRY_KEY
from .._state import state


_KEY = torch._C._dispatch_key_parse(RETRY_KEY)


def start_retrying(free: Callable[[], bool]) -> None:
    """``free`` says whether it has freed anything."""
    if state.retry_kernels is None:
        _register_kernels(free)
    _dispatch_tls_set_dispatch_key_included(_KEY, True)


def stop_retrying() -> None:
    _dispatch_tls_set_dispatch_key_included(_KEY, False)


def _register_kernels(free: Callable[[], bool]) -> None:
    with state.lock:
        if state.retry_kernels is not None:
            return
        others, own = (torch.library.Library(each, "IMPL") for each in ("_", "aten"))
        others.fallback(torch.library.fallthrough_kernel, RETRY_KEY)
        for full_name in torch._C._dispatch_get_all_op_names():
            library, _, rest = full_name.partition("::")
            name, _, overload = rest.partition(".")
            if library == "aten" and _has_a_kernel(full_name):
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                if _only_makes_tensors(op):
                    own.impl(op, _kernel_for(op, free), RETRY_KEY)
        state.retry_kernels = others, own


def _has_a_kernel(name: str) -> bool:
    """A composite op is left to the ops within it."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return any(has(name, key) for key in keys) and not has(
        name, "CompositeImplicitAutograd"
    )


def _only_makes_tensors(op: Any) -> bool:
    schema = op._schema
    if schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    # A batch norm writes to its statistics, and does not say so.
    if any(each.name.startswith("running_") for each in schema.arguments):
        return False
    results = schema.returns
    return bool(results) and all(
        str(r.type) == "Tensor" and not r.alias_info for r in results
    )


def _kernel_for(op: Any, free: Callable[[], bool]) -> Callable[..., Any]:
    unwatched = excluding(RETRY_KEY)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with unwatched(), torch._C.DisableTorchFunction():
            try:
                return op._op(*args, **kwargs)
            except torch.OutOfMemoryError:
                if not free():
                    raise
            return op._op(*args, **kwargs)

    return kernel
