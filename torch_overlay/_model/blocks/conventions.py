"""Habits of ``transformers`` layers that Dynamo cannot follow by itself.

Inner hooks collect router logits and the like through a context variable. And with a
batch of one, FlashAttention's wrapper branches on the values of the positions. Many
also log a warning once, which the eager step has done.
"""

import builtins
import functools
import logging
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn, Tensor

from ..._ways.linear_layers import has_global_hooks, hooked_within
from .refusals import NotCompiled


_CAPTURING = "transformers.utils.output_capturing"
_FLASH = "transformers.modeling_flash_attention_utils"
_COLLECTOR, _IS_PACKED = "_active_collector", "_is_packed_sequence"
_OTHER_HOOKS = ("_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def only_collects(block: nn.Module) -> bool:
    """Say whether its inner hooks, if any, do no more than collect outputs."""
    return not has_global_hooks() and all(
        not any(own[each] for each in _OTHER_HOOKS)
        and all(map(_collects, own["_forward_hooks"].values()))
        for own in hooked_within(block)
    )


class Collector:
    """Each call collects into new lists, so that all layers share a compile."""

    def __init__(self) -> None:
        self.lists: dict[str, list[Any]] | None = None
        self._globals = {_COLLECTOR: self, "__builtins__": vars(builtins)}

    def get(self) -> dict[str, list[Any]] | None:
        return self.lists

    @contextmanager
    def standing_in(self, block: nn.Module) -> Iterator[None]:
        tables = [own["_forward_hooks"] for own in hooked_within(block)]
        hooks = [(table, *item) for table in tables for item in table.items()]
        if not hooks:
            yield
            return
        wanted = hooks[0][2].__globals__[_COLLECTOR].get() or {}
        self.lists = {k: [] for k, found in wanted.items() if type(found) is list}
        try:
            for table, key, hook in hooks:
                how = hook.__code__, self._globals, None, None, hook.__closure__
                table[key] = types.FunctionType(*how)
            yield
            for name, found in self.lists.items():
                wanted[name] += found
        finally:
            self.lists = None
            for table, key, hook in hooks:
                table[key] = hook


@contextmanager
def known_positions(block: nn.Module, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the keywords, with positions that say that they are not packed."""
    names = getattr(sys.modules.get(_FLASH), "__dict__", {})
    positions, is_packed = kwargs.get("position_ids"), names.get(_IS_PACKED)
    is_one_row = type(positions) is Tensor and positions.shape[:-1] == (1,)
    if not (is_one_row and is_packed and _has_flash_attention(block)):
        yield kwargs
        return
    if _packing_is_read(kwargs) and is_packed(positions, 1):
        raise NotCompiled(
            "FlashAttention finds its packed sequences by their positions"
        )
    (known := positions.view_as(positions)).is_one_sequence = _packing_is_read(kwargs)  # type: ignore[union-attr]
    names[_IS_PACKED] = _unless_known(getattr(is_packed, "stock", is_packed))
    try:
        yield kwargs | {"position_ids": known}
    finally:
        names[_IS_PACKED] = is_packed


@contextmanager
def without_warnings_once() -> Iterator[None]:
    once = getattr(logging.Logger, "warning_once", None)
    ignored: set[Any] = getattr(torch._dynamo.config, "ignore_logger_methods", set())
    added = {once} - {None, *ignored}
    ignored |= added
    try:
        yield
    finally:
        ignored -= added


def _packing_is_read(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cu_seq_lens_q") is None and kwargs.get("attention_mask") is None


@functools.cache
def _unless_known(stock: Callable[..., Any]) -> Callable[..., Any]:
    def is_packed(position_ids: Any, batch_size: int) -> Any:
        is_known = getattr(position_ids, "is_one_sequence", False)
        return False if is_known else stock(position_ids, batch_size)

    vars(is_packed)["stock"] = stock
    return is_packed


def _has_flash_attention(block: nn.Module) -> bool:
    configs = (vars(each).get("config") for each in block.children())
    return any("flash" in str(getattr(c, "_attn_implementation", "")) for c in configs)


def _collects(hook: Any) -> bool:
    """One for hidden states looks at how many there are so far."""
    if type(hook) is not types.FunctionType or hook.__module__ != _CAPTURING:
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or ()))
    is_known = "key" in cells and _COLLECTOR in hook.__code__.co_names
    return is_known and cells["key"].cell_contents != "hidden_states"
