"""Seeing the writes that copy-on-write misses.

CUDA's kernels over lists of tensors, the ``_foreach_`` ops and the fused optimizers,
write through const pointers. So they would change a weight's snapshots with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import _is_cow_tensor  # type: ignore[attr-defined]

from ..._state import state


_PREFIXES = ("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")


def watch_list_writes(before_a_write: Callable[[UntypedStorage], None]) -> None:
    """Report each shared storage that such an op is about to write, from now on.

    The dispatch key of the kernels is one that every call has, below all modes.
    """
    with state.lock:
        if state.list_writes is not None:
            return
        library = state.list_writes = torch.library.Library("aten", "IMPL")
        for full_name in torch._C._dispatch_get_all_op_names():
            if full_name.startswith(_PREFIXES):
                name, _, overload = full_name.removeprefix("aten::").partition(".")
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                if written := _written_lists(op):
                    kernel = functools.partial(_run, op, written, before_a_write)
                    library.impl(op, kernel, "BackendSelect", with_keyset=True)


def stop_watching_list_writes() -> None:
    if (library := state.list_writes) is not None:
        state.list_writes = None
        library._destroy()


def _written_lists(op: Any) -> list[int]:
    """An ``out`` list is filled by ``copy_``, which copy-on-write sees."""
    return [
        place
        for place, each in enumerate(op._schema.arguments)
        if each.is_write and not each.is_out and str(each.type) == "List[Tensor]"
    ]


def _run(
    op: Any, written: list[int], report: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    for place in written:
        tensors: list[Tensor] = args[place]
        with torch._C.DisableTorchFunction():
            for each in filter(_is_cow_tensor, filter(torch._C._has_storage, tensors)):
                state.weights.accesses.note_write(storage := each.untyped_storage())
                report(storage)
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return op.redispatch(keys & below, *args, **kwargs)
