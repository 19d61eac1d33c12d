"""Letting Dynamo trace through Liger's choice of a backend, which Liger hides from it.

The choice is made as a block is traced, and holds for that trace.
"""

import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


_DISPATCH = "liger_kernel.backends.dispatch"
_CALLER = "liger_kernel.transformers.rope"  # its other callers are losses


class LigerDispatch:
    def __init__(self) -> None:
        self._chosen = types.SimpleNamespace()

        @torch.compiler.assume_constant_result
        def choose(name: str, device: torch.device) -> str:
            found = sys.modules[_DISPATCH].resolve_impl(
                name, requested=None, device=device
            )
            vars(self._chosen)[name] = found.call
            return name

        def dispatch(name: str, *args: Any, **kwargs: Any) -> Any:
            is_plain = not any(kwargs.get(each) for each in ("impl", "backend", "mode"))
            if not (is_plain and torch.compiler.is_dynamo_compiling()):
                return sys.modules[_DISPATCH].dispatch(name, *args, **kwargs)
            return getattr(self._chosen, choose(name, args[0].device))(*args, **kwargs)

        self._dispatch = dispatch

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        stock = getattr(sys.modules.get(_DISPATCH), "dispatch", _DISPATCH)
        names = getattr(sys.modules.get(_CALLER), "__dict__", {})
        if names.get("dispatch") is not stock:
            yield
            return
        names["dispatch"] = self._dispatch
        try:
            yield
        finally:
            names["dispatch"] = stock
