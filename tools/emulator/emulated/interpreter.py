"""Triton's interpreter, with what kernels need: bf16, libdevice and any reduction."""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton import JITFunction
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

import torch


# Interpreting patches ``triton.language`` for all threads.
_lock = threading.RLock()
_TORCH_NAMES = {"nearbyint": "round", "isinf": "isinf", "finitef": "isfinite"}
_DTYPES = {np.dtype(bool): tl.int1}


def interpret(kernel: JITFunction, grid: Any, named: dict[str, Any]) -> None:
    """Run every program of the grid, over the memory of the tensors themselves."""
    _extend()
    constants = {each.name for each in kernel.params if each.is_constexpr}
    with _lock, _interpreted_language() as enter, np.errstate(all="ignore"):
        given = {k: v if k in constants else _converted(v) for k, v in named.items()}
        sizes = [*(grid(named) if callable(grid) else grid), 1, 1][:3]
        stock.interpreter_builder.set_grid_dim(*sizes)
        for place in itertools.product(*map(range, sizes)):
            stock.interpreter_builder.set_grid_idx(*place)
            enter(kernel)(**given)


@contextmanager
def _interpreted_language() -> Iterator[Callable[[JITFunction], Any]]:
    """Yield what gives a kernel's Python. Triton can compile again afterwards."""
    scope, seen = stock._LangPatchScope(), set()

    def enter(kernel: JITFunction) -> Any:
        if (module := inspect.getmodule(kernel.fn)) and module not in seen:
            seen.add(module)
            for name in _names_from_libdevice(module):
                scope.set_attr(module, name, _on_the_cpu(vars(module)[name].__name__))
        return _rewritten(kernel.fn)

    for change in _language_changes():
        scope.set_attr(*change)
    scope.set_attr(JITFunction, "__call__", lambda f, *a, **k: enter(f)(*a, **k))
    try:
        yield enter
    finally:
        scope.restore()


@functools.cache
def _language_changes() -> list[tuple[Any, str, Any]]:
    """Triton would search for these at each launch, which takes most of its time."""
    scope = stock._patch_lang(_Both)
    changes = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()
    names = _names_from_libdevice(libdevice)
    return changes + [(libdevice, name, _on_the_cpu(name)) for name in names]


class _Both:
    """Stands for a kernel that uses both of the language's modules."""

    __globals__ = {"core": tl.core, "tl": tl}


@functools.cache
def _rewritten(function: Any) -> Any:
    return stock.FunctionRewriter(function).rewrite_ast()


@functools.cache
def _names_from_libdevice(module: Any) -> list[str]:
    functions = (each for each in vars(module).items() if inspect.isfunction(each[1]))
    return [name for name, each in functions if each.__module__ == libdevice.__name__]


def _on_the_cpu(name: str) -> Callable[..., Any]:
    own = _TORCH_NAMES.get(name, name.removeprefix("fast_").removesuffix("f"))

    def function(*operands: Any) -> Any:
        tensors = [stock.interpreter_semantic.to_tensor(each) for each in operands]
        compute = getattr(torch, name, None) or getattr(torch, own)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            given = (torch.from_numpy(each.handle.data.copy()) for each in tensors)
            data = compute(*given).numpy()
        widest = max(tensors, key=lambda each: len(each.shape))
        dtype = _DTYPES.get(data.dtype, tensors[0].dtype)
        shape = list(data.shape) if widest.shape else []
        return _tensor(data.astype(stock._get_np_dtype(dtype)), dtype, shape)

    return function


def _tensor(data: Any, dtype: Any, shape: Sequence[int]) -> Any:
    kind = tl.block_type(dtype, shape) if shape else dtype
    return tl.tensor(TensorHandle(data, dtype), kind)


def _converted(given: Any) -> Any:
    if isinstance(given, float):
        return _tensor(np.array([given], np.float32), tl.float32, [])
    return stock._implicit_cvt(given)


@functools.cache
def _extend() -> None:
    builder, dtype_of = stock.interpreter_builder, stock._get_np_dtype
    bfloat16 = np.dtype(ml_dtypes.bfloat16)

    def np_dtype(kind: Any) -> Any:
        return bfloat16 if kind.scalar.is_bf16() else dtype_of(kind)

    def cast(source: TensorHandle, kind: Any) -> TensorHandle:
        return TensorHandle(source.data.astype(np_dtype(kind)), kind.scalar)

    stock._get_np_dtype, builder.cast_impl = np_dtype, cast
    builder.get_bf16 = lambda value: TensorHandle(
        np.array([value], bfloat16), tl.bfloat16
    )
    builder.create_erf = lambda x: _on_the_cpu("erf")(tl.tensor(x, x.dtype)).handle
    builder.options = replace(builder.options, sanitize_overflow=False)
    stock.ReduceOps.generic_reduce = _reduce_by_halves


def _reduce_by_halves(self: Any, operands: Sequence[Any]) -> list[Any]:
    """A block's sizes are powers of two. Triton would combine one element at a time."""
    rank = len(operands[0].shape)
    operands, axis = self.unravel(operands, self.axis)
    while (size := operands[0].handle.data.shape[axis]) > 1:
        halves = [
            self.to_tensor(each.handle.data.take(part, axis), each.dtype)
            for part in (range(size // 2), range(size // 2, size))
            for each in operands
        ]
        combined = self.combine_fn(*halves)
        operands = [combined] if isinstance(combined, tl.tensor) else combined
    arrays = [each.handle.data for each in operands]
    if not self.keep_dims:
        arrays = [each.take(0, axis) for each in arrays]
    elif self.axis is None:
        arrays = [each.reshape([1] * rank) for each in arrays]
    return [self.to_tensor(data, each.dtype) for data, each in zip(arrays, operands)]
