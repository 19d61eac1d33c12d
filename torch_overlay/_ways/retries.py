"""Giving an op that runs out of memory what we hold and the script would have freed.

The code after the last block may need more than any pass has shown, as when a loss gets
a new term. CUDA's allocator lets nothing free memory before it raises. So each op that
only makes new tensors gets a kernel that runs it again. A thread uses those only from
the last block to the backward.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _dispatch_tls_set_dispatch_key_included
from torch._ops import OpOverload

from .._runtime.callbacks import excluding, RETRY_KEY
from .._state import state
from .generators import draw_of
from .op_facts import facts_of
from .spare_keys import register, RETRY


def start_retrying(free: Callable[[], bool]) -> None:
    """``free`` says whether it has freed anything."""
    if state.retry_kernels is None:
        with state.lock:
            state.retry_kernels = state.retry_kernels or register(
                RETRY_KEY, _only_makes_tensors, functools.partial(_kernel_for, free)
            )
    _dispatch_tls_set_dispatch_key_included(RETRY, True)


def stop_retrying() -> None:
    _dispatch_tls_set_dispatch_key_included(RETRY, False)


def _only_makes_tensors(name: str, schema: torch.FunctionSchema) -> bool:
    """A composite op is left to the ops within it."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    keys = "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    if not any(map(has, keys)) or has("CompositeImplicitAutograd"):
        return False
    # A batch norm writes to its statistics, and does not say so.
    if schema.is_mutable or any(a.name == "running_mean" for a in schema.arguments):
        return False
    results = [str(r.type) == "Tensor" and not r.alias_info for r in schema.returns]
    return bool(results) and all(results)


def _kernel_for(free: Callable[[], bool], op: OpOverload) -> Callable[..., Any]:
    unwatched = excluding(RETRY_KEY)
    draws = torch.Tag.nondeterministic_seeded in op.tags

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with unwatched(), torch._C.DisableTorchFunction():
            draw = draw_of(facts_of(op), args, kwargs) if draws else None
            try:
                return op._op(*args, **kwargs)
            except torch.OutOfMemoryError:
                if not free():
                    raise
            if draw is not None:  # it may have drawn before it ran out
                draw.source.set_state(draw.before.get_state())
            return op._op(*args, **kwargs)

    return kernel
