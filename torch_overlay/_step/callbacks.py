"""Callbacks, which may run where Dynamo would otherwise compile them."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def untraced(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    return functools.partial(_call_untraced, function, *args)


@torch.compiler.disable
def _call_untraced(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
