"""Letting the layers of a model share a compile, though each has its place in a cache.

A ``transformers`` layer calls ``cache.update(keys, values, self.layer_idx)``, and
Dynamo compiles again for every value of an index that is used. So a layer is given a
view of the cache that knows its place, and an index that the view has no need to read.
"""

import copy
import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def is_cache(item: Any) -> bool:
    return type(item).__name__.endswith("Cache") and hasattr(item, "get_seq_length")


def as_it_is_now(cache: Any) -> Any:
    """Return a copy that a layer can update again. An update replaces its tensors."""
    twin = copy.copy(cache)
    for name, value in vars(cache).items():
        if is_cache(value):
            vars(twin)[name] = as_it_is_now(value)
        elif isinstance(value, list):
            vars(twin)[name] = [copy.copy(v) if name == "layers" else v for v in value]
        elif isinstance(value, dict):
            vars(twin)[name] = dict(value)
    return twin


@contextmanager
def own_place(
    block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Yield the arguments, with a view in place of any cache."""
    caches = [each for each in (*args, *kwargs.values()) if is_cache(each)]
    # With no cache, attention hands its index to kernels such as FlashAttention.
    modules = block.modules() if caches else filter(_has_a_config, block.children())
    indexed = [m for m in map(vars, modules) if type(m.get("layer_idx")) is int]
    if len(places := {each["layer_idx"] for each in indexed}) != 1 or len(caches) > 1:
        yield args, kwargs
        return
    (place,) = places
    views, index = {id(each): _view(each, place) for each in caches}, _Index(place)
    try:
        for each in indexed:
            each["layer_idx"] = index
        yield (
            tuple(views.get(id(each), each) for each in args),
            {name: views.get(id(each), each) for name, each in kwargs.items()},
        )
        for cache in caches:
            _write_back(views[id(cache)], cache)
    finally:
        for each in indexed:
            each["layer_idx"] = place


def _has_a_config(module: nn.Module) -> bool:
    return "config" in vars(module)


def _on_the_value(function: Any, is_reflected: bool = False) -> Any:
    def method(self: "_Index", *others: Any) -> Any:
        if is_reflected:
            return function(*others, self.value)
        return function(self.value, *others)

    return method


class _Index:
    """A layer index that Dynamo guards on only if the layer computes with it."""

    def __init__(self, value: int) -> None:
        self.value = value

    __index__ = __int__ = _on_the_value(int)
    __float__, __bool__, __hash__, __str__ = map(
        _on_the_value, (float, bool, hash, str)
    )
    __eq__, __ne__ = map(_on_the_value, (operator.eq, operator.ne))
    __lt__, __le__ = map(_on_the_value, (operator.lt, operator.le))
    __gt__, __ge__ = map(_on_the_value, (operator.gt, operator.ge))
    __add__, __sub__ = map(_on_the_value, (operator.add, operator.sub))
    __mul__, __mod__ = map(_on_the_value, (operator.mul, operator.mod))
    __floordiv__, __truediv__ = map(
        _on_the_value, (operator.floordiv, operator.truediv)
    )
    __radd__, __rmul__, __rsub__ = __add__, __mul__, _on_the_value(operator.sub, True)


class _Flags:
    """Stands for a cache's dictionary by layer, such as ``is_updated``."""

    def __init__(self, flags: dict[int, Any], place: int) -> None:
        self.flags, self.place, self.own = flags, place, flags.get(place)

    def get(self, index: Any) -> Any:
        return self.own if isinstance(index, _Index) else self.flags.get(index)

    def __getitem__(self, index: Any) -> Any:
        return self.own if isinstance(index, _Index) else self.flags[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, _Index):
            self.own = value
        else:
            self.flags[index] = value


def _view(cache: Any, place: int) -> Any:
    view, state = copy.copy(cache), vars(cache)
    for name, value in state.items():
        if is_cache(value):
            vars(view)[name] = _view(value, place)
        elif name == "is_updated":
            vars(view)[name] = _Flags(value, place)
    # Only the base class's methods are known to do nothing else with the index.
    base: Any = type(cache)
    methods = base.update, base.get_seq_length
    is_plain = all(each.__qualname__.startswith("Cache.") for each in methods)
    if is_plain and "layers" in state and not state.get("offloading"):
        while state.get("layer_class_to_replicate") and len(cache.layers) <= place:
            cache.layers.append(cache.layer_class_to_replicate())
        if place < len(cache.layers):
            view.__class__, view.own_layer = (
                _view_type(base),
                cache.layers[place],
            )
    return view


def _write_back(view: Any, cache: Any) -> None:
    for name, value in vars(view).items():
        if is_cache(value):
            _write_back(value, vars(cache)[name])
        elif isinstance(value, _Flags):
            if value.own is not None:
                value.flags[value.place] = value.own
        elif name != "own_layer":
            vars(cache)[name] = value


@functools.cache
def _view_type(base: Any) -> type:
    def update(
        self: Any, keys: Any, values: Any, layer_idx: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(layer_idx, _Index):
            return self.own_layer.update(keys, values, *args, **kwargs)
        return base.update(self, keys, values, layer_idx, *args, **kwargs)

    def get_seq_length(self: Any, layer_idx: Any = 0) -> Any:
        if isinstance(layer_idx, _Index) and hasattr(self.own_layer, "get_seq_length"):
            return self.own_layer.get_seq_length()
        return base.get_seq_length(self, layer_idx)

    methods = {"update": update, "get_seq_length": get_seq_length}
    return type(base.__name__, (base,), methods)
