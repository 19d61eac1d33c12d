"""The process's settings that choose kernels, which a rerun must find as they were."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


Settings = list[Any]
_Access = tuple[Callable[[], Any], Callable[[Any], Any]]


def _accessors() -> Iterator[_Access]:
    c = torch._C
    yield torch.get_default_dtype, torch.set_default_dtype
    yield c._get_cudnn_enabled, c._set_cudnn_enabled
    yield c._get_cudnn_benchmark, c._set_cudnn_benchmark
    yield c._get_cudnn_deterministic, c._set_cudnn_deterministic
    yield c._get_mkldnn_enabled, c._set_mkldnn_enabled
    yield c._get_deterministic_algorithms, _set_deterministic
    for half in ("fp16", "bf16"):
        name = f"cublas_allow_{half}_reduced_precision_reduction"
        yield getattr(c, f"_get_{name}"), _spread(getattr(c, f"_set_{name}"))
    if torch.__version__ < "2.9":
        yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
        yield c._get_cudnn_allow_tf32, c._set_cudnn_allow_tf32
        return
    read, write = c._get_fp32_precision_getter, c._set_fp32_precision_setter
    for place in ((b, op) for b in ("cuda", "mkldnn") for op in ("matmul", "conv")):
        yield functools.partial(read, *place), functools.partial(write, *place)


def _set_deterministic(is_on: bool) -> None:
    torch._C._set_deterministic_algorithms(
        is_on, warn_only=torch.is_deterministic_algorithms_warn_only_enabled()
    )


def _spread(write: Callable[..., None]) -> Callable[[Any], None]:
    """Later releases read a pair, and take it as two arguments."""
    return lambda value: write(*value) if type(value) is tuple else write(value)


_ACCESSORS = tuple(_accessors())


def current_settings() -> Settings:
    return [read() for read, _ in _ACCESSORS]


def under(settings: Settings) -> AbstractContextManager[None]:
    now = current_settings()
    return nullcontext() if now == settings else _switched(now, settings)


@contextmanager
def _switched(now: Settings, then: Settings) -> Iterator[None]:
    changed = [(a[1], x, y) for a, x, y in zip(_ACCESSORS, now, then) if x != y]
    try:
        for write, _, value in changed:
            write(value)
        yield
    finally:
        for write, value, _ in changed:
            write(value)
