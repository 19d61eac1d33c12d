"""The models that have been called, and what stands in for each region's forward.

Nothing is stored on a module, so saving and copying give what they gave.
"""

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from .._report.found import BlockRecord, HeadRecord, ModelRecord
from .._step.training import Training
from . import finding
from .blocks.block import Block, Kind
from .head.functional import Products
from .head.linear import Head
from .head.lookups import run_embedding


# Is given the module, and then its arguments.
Forward = Callable[..., Any]


class _Found(NamedTuple):
    type: str
    blocks: list[tuple[str, str, Block | None]]  # None if the script compiles it
    heads: dict[str, Head]
    eager: tuple[str, ...]


class Regions:
    def __init__(self, backend: str, training: Training) -> None:
        self._backend, self._training = backend, training
        # By the id of every module that is known. None leaves it as it is.
        self.forwards: dict[int, Forward | None] = {}
        self._watches: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._found: dict[int, _Found] = {}
        self._last: _Found | None = None

    def is_block(self, module: nn.Module) -> bool:
        return isinstance(self.forwards.get(id(module)), Block)

    def meet(self, module: nn.Module) -> Forward | None:
        """Search the model around a module that is called for the first time."""
        if next(module.parameters(), None) is None or hasattr(module, "_is_replica"):
            self._assign(module, None)
        elif blocks := finding.blocks_in(model := _model_around(module)):
            self._take(model, blocks)
        else:
            self._take(module, finding.whole(module), is_whole=True)
        return self.forwards[id(module)]

    def before_an_update(self) -> None:
        for found in list(self._found.values()):
            for head in found.heads.values():
                head.before_an_update()

    def records(self) -> tuple[ModelRecord, ...]:
        """A model that is gone is left out, unless it was the last to be found."""
        found = [*self._found.values()] or [*filter(None, [self._last])]
        return tuple(_record(each) for each in found if each.blocks or each.heads)

    def _take(
        self, model: nn.Module, blocks: list[nn.Module], is_whole: bool = False
    ) -> None:
        names = {id(each): name for name, each in model.named_modules()}
        inside = {id(each) for block in blocks for each in block.modules()}
        outside = [each for each in model.modules() if id(each) not in inside]
        for each in model.modules():
            self._assign(each, None)
            self._found.pop(id(each), None)
        # A whole model runs eagerly in evaluation, or if it cannot be compiled.
        heads = self._take_heads(list(model.modules()) if is_whole else outside, names)
        if not (heads or is_whole):
            heads = self._take_products(model, outside, names)
        for each in filter(finding.is_compiled_by_the_script, outside):
            if not is_whole and any(id(inner) in inside for inner in each.modules()):
                self._assign(each, _uncompiled)
        own = [b for b in blocks if not finding.is_compiled_by_the_script(b)]
        self._make_blocks(own, 1, is_whole_model=is_whole)
        listed: Any = [
            (names[id(b)], type(b).__name__, self.forwards[id(b)]) for b in blocks
        ]
        left = (m for m in outside if m._parameters and names[id(m)] not in heads)
        eager = tuple(names[id(each)] or type(each).__name__ for each in left)
        self._found[id(model)] = _Found(type(model).__name__, listed, heads, eager)
        self._last = self._found[id(model)] if blocks or heads else self._last

    def _take_heads(
        self, modules: list[nn.Module], names: dict[int, str]
    ) -> dict[str, Head]:
        embeddings = [each for each in modules if isinstance(each, nn.Embedding)]
        tables = {id(each._parameters.get("weight")) for each in embeddings}
        for embedding in embeddings:
            self._assign(embedding, _embedding)
        heads = {}
        for each in filter(finding.is_head, modules):
            head = self._new_head(id(each._parameters.get("weight")) in tables)
            heads[names[id(each)]] = head
            self._assign(each, head.forward)
        return heads

    def _take_products(
        self, model: nn.Module, modules: list[nn.Module], names: dict[int, str]
    ) -> dict[str, Head]:
        """Take parameters with a head's shape, for a model that has no head module."""
        named, by_weight = {}, {}
        for module in modules:
            for name, table in finding.tables_in(module):
                head = self._new_head(isinstance(module, nn.Embedding))
                head.is_certain = False
                named[f"{names[id(module)]}.{name}".lstrip(".")] = head
                by_weight[id(table)] = head
        if by_weight:
            owner = model._orig_mod if isinstance(model, OptimizedModule) else model
            self._assign(owner, functools.partial(_with_products, by_weight))
        return named

    def _new_head(self, is_tied: bool) -> Head:
        return Head(is_tied, self._backend == "inductor", self._room)

    def _make_blocks(self, modules: Iterable[nn.Module], runs: int, **how: Any) -> None:
        kinds = [(each, finding.kind_of(each)) for each in modules]
        counts = Counter(kind for _, kind in kinds)
        for module, key in kinds:
            if key not in self._kinds:
                name = f"{type(module).__name__}_{len(self._kinds)}"
                self._kinds[key] = Kind(name, self._backend, self._training)
            block = Block(self._kinds[key], runs * counts[key], self._divide, **how)
            self._assign(module, block)

    def _divide(self, module: nn.Module, runs: int) -> None:
        self._make_blocks(finding.parts_in(module), runs, is_part=True)

    def _assign(self, module: nn.Module, forward: Forward | None) -> None:
        if (key := id(module)) not in self._watches:
            tables = self.forwards, self._found, self._watches
            # These callbacks have no Python frame, so Dynamo cannot try to compile
            # them.
            drops = (functools.partial(table.pop, key) for table in tables)
            self._watches[key] = [weakref.ref(module, drop) for drop in drops]
        self.forwards[key] = forward

    def _room(self, device: torch.device) -> int:
        self._training.compiled()  # a head in tiles is a use of the limit too
        return self._training.controller(device).room()


def _model_around(module: nn.Module) -> nn.Module:
    """Return the outermost module on the call stack that contains this one.

    A trainer may enter the model through a method such as ``training_step``.
    """
    model, frame = module, inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            # isinstance() would wake proxies.
            if issubclass(type(owner), nn.Module) and owner is not model:
                held = owner.modules() if "_modules" in vars(owner) else ()  # type: ignore[union-attr]
                if any(each is module for each in held):
                    model = owner  # type: ignore[assignment]
        frame = frame.f_back
    return model


def _with_products(
    heads: dict[int, Head], module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    with Products(heads):
        return module.forward(*args, **kwargs)


def _embedding(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return run_embedding(module.forward, *args, **kwargs)


def _uncompiled(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, OptimizedModule):
        is_export = getattr(module.dynamo_ctx, "export", False)
        return (module.forward if is_export else module._orig_mod)(*args, **kwargs)
    forward: Any = finding.uncompiled_forward(module) or module.forward
    return forward(*args, **kwargs)


def _record(found: _Found) -> ModelRecord:
    groups: dict[tuple[str, Kind | None, str], list[str]] = {}
    for name, type_name, block in found.blocks:
        groups.setdefault(
            (type_name, block.kind if block else None, _reason(block)), []
        ).append(name)
    blocks = tuple(
        BlockRecord(names[0], type_name, len(names), not reason, reason)
        for (type_name, _, reason), names in groups.items()
    )
    heads = (
        HeadRecord(name, head.tile_rows, head.read_by)
        for name, head in found.heads.items()
        if head.is_certain
    )
    return ModelRecord(found.type, blocks, tuple(heads), found.eager)


def _reason(block: Block | None) -> str:
    """Say why a block is not compiled by the overlay."""
    if block is None:
        return "the script compiles it itself"
    unused = "" if block.kind.has_compiled else "it has not run compiled with gradients"
    return block.in_parts_because or block.kind.failure or unused
