"""Letting ``autocast("cuda")`` act on the CPU tensors that stand in for a GPU's."""

from collections.abc import Callable
from typing import Any

import torch

from .._state import Observer, state


def start(
    stock: Callable[..., None],
    context: Any,
    device_type: str,
    dtype: torch.dtype | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    if device_type == "cuda" and state.observer.get(Observer()).cpu_stands_for_gpu:
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    stock(context, device_type, dtype, *args, **kwargs)
