"""Triton's launches: interpreted if all tensors have values, and otherwise compiled."""

from collections.abc import Iterable
from typing import Any

from triton import JITFunction

import torch

from .runtime import has_all_values, library, uncounted


def install() -> None:
    compiled = JITFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        result = None
        if not has_all_values():
            result = compiled(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        elif not warmup:
            known = {k: v for k, v in kwargs.items() if k in kernel.arg_names}
            (named := kernel.signature.bind(*args, **known)).apply_defaults()
            launch_interpreted(kernel, grid, named.arguments)
        if not warmup:
            charge([*args, *kwargs.values()])
        return result

    JITFunction.run = run


def launch_interpreted(kernel: JITFunction, grid: Any, named: dict[str, Any]) -> None:
    from .interpreter import interpret

    library.gpu_launch(_stream())
    with uncounted():
        interpret(kernel, grid, named)


def charge(args: Iterable[Any]) -> None:
    """A kernel takes as long as reading or writing each of its tensors once."""
    size = sum(each.nbytes for each in args if isinstance(each, torch.Tensor))
    library.gpu_work(_stream(), 0, size)


def _stream() -> int:
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device())
