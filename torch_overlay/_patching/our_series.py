"""Sharing the work with a PyTorch that has this project's patches."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._functorch import config

from .._state import Observer, state


def has_a_limit() -> bool:
    return getattr(config, "activation_memory_peak_limit", None) is not None


def save_random_draws(
    stock: Callable[..., list[fx.Node]], saved_values: list[fx.Node], *args: Any
) -> list[fx.Node]:
    """Skip the patch's saving of draws if the overlay has already handled them."""
    return saved_values if state.partitioning.get() else stock(saved_values, *args)


def plan_for_peak_limit(stock: Callable[..., Any], *args: Any) -> Any:
    """PyTorch's own limit holds, unless ``explain()`` is waiting for the graph."""
    if state.observer.get(Observer()).on_graph:
        return None
    if has_a_limit() and state.options and state.options.plans_peak:
        raise ValueError(
            "activation_memory_peak_limit is set, and torch_overlay plans the peak "
            "too. Set it to None, and give torch_overlay.apply() a peak_limit instead."
        )
    return stock(*args)
