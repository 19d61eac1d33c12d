"""The models that have been called, and what stands in for each region's forward.

Nothing is stored on a module, so saving and copying give what they gave.
"""

import functools
import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from .._report.found import BlockRecord, HeadRecord, ModelRecord
from .._state import state
from .._step.training import Training
from .._ways.changes import before_a_write
from .._ways.kind import Kind
from . import finding
from .blocks.block import Block
from .blocks.checkpoints import Checkpoints
from .blocks.compiled import CompiledKind, CompileTime
from .blocks.eager import tensors_among
from .blocks.first_pass import FEWEST_STREAMS, lone_need, stream_among
from .blocks.gaps import Owner
from .head.functional import HeadForward, Products
from .head.linear import Head
from .head.lookups import run_embedding
from .head.snapshots import Snapshots


# Is given the module, and then its arguments.
Forward = Callable[..., Any]
# In an unknown pass, what follows a module is taken to need this many of its results.
_RESULT_COPIES = 4


class _Found(NamedTuple):
    type: str
    blocks: list[tuple[str, str, Block | None]]  # None if the script compiles it
    heads: dict[str, Head]
    eager: list[str]


class Regions:
    def __init__(self, backend: str | None, training: Training) -> None:
        self._backend, self.training, self._clock = backend, training, CompileTime()
        # By the id of every module that is known. None leaves it as it is.
        self.forwards: dict[int, Forward | None] = {}
        self._watches: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._kinds: dict[Hashable, tuple[Kind, CompiledKind]] = {}
        self._graphs: dict[Hashable, Kind] = {}
        self.checkpoints = Checkpoints(training, self.forwards)
        self._found: dict[int, _Found] = {}
        self._last: _Found | None = None
        # By their ids, the layers that may become blocks: each one's name and model.
        self._lone: dict[int, tuple[str, _Found]] = {}
        self._gaps = Kind("the code between blocks")

    @property
    def manages_checkpoints(self) -> bool:
        return bool(self._kinds or self._graphs)

    def kind_of_graphs(self, family: Hashable, name: str, count: int) -> Kind:
        """A family is what one function was traced to, for like modules."""
        return self._graphs.setdefault(family, Kind(name, count, is_a_graph=True))

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind, _ in list(self._kinds.values())]

    def is_head(self, module: nn.Module) -> bool:
        return type(self.forwards.get(id(module))) is HeadForward

    def forward_for(self, module: nn.Module) -> Forward | None:
        if id(module) not in self.forwards:
            with state.lock:
                count = len(self.forwards)
                try:
                    self._meet(module)
                except KeyboardInterrupt:  # half a model would never be searched again
                    for key in list(self.forwards)[count:]:
                        del self.forwards[key]
                    raise
        return self.forwards[id(module)]

    def before_a_module(self, module: nn.Module, args: Any) -> Forward | None:
        """In an unknown pass, a lone layer that may not fit becomes a block."""
        if id(module) not in self._lone or not torch.is_grad_enabled():
            return None
        stream = stream_among([t for t in args if type(t) is torch.Tensor])
        if stream is None or not stream.requires_grad:
            return None
        scheduler, need = self.training.schedulers.get(stream.device), lone_need(stream)
        if (
            scheduler is None
            or not FEWEST_STREAMS * stream.nbytes < scheduler.room() < need
        ):
            return None
        name, found = self._lone.pop(id(module))
        self._make_blocks([module], False)
        block: Any = self.forwards[id(module)]
        block.kind.least_need = need
        found.blocks.append((name, type(module).__name__, block))
        found.eager[:] = (e for e in found.eager if not f"{e}.".startswith(f"{name}."))
        return block

    def after_a_module(self, result: Any) -> None:
        """Call it in an unknown pass, for a module that is outside the blocks."""
        results = result.values() if isinstance(result, dict) else [result]
        plain = (t for t in tensors_among(results) if type(t) is torch.Tensor)
        for each in plain:
            if scheduler := self.training.schedulers.get(each.device):
                # A loss is computed in fp32.
                scheduler.be_cautious(_RESULT_COPIES * 4 * each.numel())

    def _meet(self, module: nn.Module) -> None:
        """Search the model around a module that is called for the first time."""
        if next(module.parameters(), None) is None or hasattr(module, "_is_replica"):
            self._assign(module, None)
        elif blocks := finding.blocks_in(model := _model_around(module)):
            self._take(model, blocks)
        else:
            self._take(module, finding.whole(module), is_whole=True)

    def before_an_update(self, optimizer: torch.optim.Optimizer) -> None:
        if any(each.holdings.minds_changes for each in self.training.all_schedulers):
            # Others may write through pointers.
            is_plain = type(optimizer).__module__.startswith("torch.optim.")
            with torch._C.DisableTorchFunction():
                for group in optimizer.param_groups:
                    before_a_write(group["params"], is_plain and not group.get("fused"))
        for head in self.heads:
            head.before_an_update()

    @property
    def heads(self) -> list[Head]:
        return [h for each in list(self._found.values()) for h in each.heads.values()]

    def records(self) -> tuple[ModelRecord, ...]:
        """A model that is gone is left out, unless it was the last to be found."""
        found = [*self._found.values()] or [*filter(None, [self._last])]
        return tuple(_record(each) for each in found if each.blocks or each.heads)

    def _take(
        self, model: nn.Module, blocks: list[nn.Module], is_whole: bool = False
    ) -> None:
        state.weights.meet(model, [] if is_whole else blocks, finding.has_a_head)
        names = {id(each): name for name, each in model.named_modules()}
        inside = {id(each) for block in blocks for each in block.modules()}
        outside = [each for each in model.modules() if id(each) not in inside]
        for each in model.modules():
            self._assign(each, None)
            self._found.pop(id(each), None)
            self._lone.pop(id(each), None)
        compiled = filter(
            finding.is_compiled_by_the_script, model.modules() if is_whole else outside
        )
        # Nothing could fetch resting weights within one graph of all the blocks.
        is_ours = self._backend is not None or state.weights.active
        if next(compiled, None) is not None and not is_ours:
            return
        heads = self._take_heads(list(model.modules()) if is_whole else outside, names)
        if not (heads or is_whole):
            heads = self._take_products(model, outside, names)
        for each in filter(finding.is_compiled_by_the_script, outside):
            if not is_whole and any(id(inner) in inside for inner in each.modules()):
                self._assign(each, _uncompiled)
        own = [b for b in blocks if not finding.is_compiled_by_the_script(b)]
        self._make_blocks(own, is_whole)
        for each in () if is_whole else finding.owners_of(own, model):
            self._assign(
                each, Owner(self.training, self._gaps, self.forwards[id(each)])
            )
        listed: Any = [
            (names[id(b)], type(b).__name__, self.forwards[id(b)]) for b in blocks
        ]
        left = (m for m in outside if m._parameters and names[id(m)] not in heads)
        eager = [names[id(each)] or type(each).__name__ for each in left]
        self._found[id(model)] = _Found(type(model).__name__, listed, heads, eager)
        self._last = self._found[id(model)] if blocks or heads else self._last
        for each in () if is_whole else finding.lone_layers_in(model, set(blocks)):
            self._lone[id(each)] = names[id(each)], self._found[id(model)]

    def _take_heads(
        self, modules: list[nn.Module], names: dict[int, str]
    ) -> dict[str, Head]:
        embeddings = [each for each in modules if isinstance(each, nn.Embedding)]
        tables = {id(each._parameters.get("weight")) for each in embeddings}
        for embedding in embeddings:
            self._assign(embedding, _embedding)
        heads = {}
        for each in filter(finding.is_head, modules):
            weight = each._parameters.get("weight")
            head = heads[names[id(each)]] = self._new_head(weight, id(weight) in tables)
            self._assign(each, HeadForward(head))
        return heads

    def _take_products(
        self, model: nn.Module, modules: list[nn.Module], names: dict[int, str]
    ) -> dict[str, Head]:
        """Take parameters with a head's shape, for a model that has no head module."""
        named, by_weight = {}, {}
        for module in modules:
            for name, table in finding.tables_in(module):
                head = self._new_head(table, isinstance(module, nn.Embedding))
                head.is_certain = False
                named[f"{names[id(module)]}.{name}".lstrip(".")] = head
                by_weight[id(table)] = head
        if by_weight:
            owner = model._orig_mod if isinstance(model, OptimizedModule) else model
            self._assign(owner, functools.partial(_with_products, by_weight))
        return named

    def _new_head(self, weight: torch.Tensor | None, is_tied: bool) -> Head:
        snapshots = Snapshots(weight, is_tied)
        return Head(snapshots, self._backend == "inductor", self.training.scheduler)

    def _make_blocks(self, modules: Iterable[nn.Module], is_whole_model: bool) -> None:
        keys = {module: finding.kind_of(module) for module in modules}
        counts = Counter(keys.values())
        for module, key in keys.items():
            if key not in self._kinds:
                kind = Kind(type(module).__name__)
                name = f"{kind.label}_{len(self._kinds)}"
                compiled = CompiledKind(kind, name, self._backend, self._clock)
                self._kinds[key] = kind, compiled
            kind, compiled = self._kinds[key]
            kind.count = counts[key]
            self._assign(module, Block(kind, self.training, compiled, is_whole_model))

    def _assign(self, module: nn.Module, forward: Forward | None) -> None:
        if (key := id(module)) not in self._watches:
            tables = self.forwards, self._found, self._lone, self._watches
            # These callbacks have no Python frame, so Dynamo cannot try to compile
            # them.
            drops = (functools.partial(table.pop, key) for table in tables)
            self._watches[key] = [weakref.ref(module, drop) for drop in drops]
        self.forwards[key] = forward


def _model_around(module: nn.Module) -> nn.Module:
    """Return the outermost module on the call stack that contains this one.

    A trainer may enter the model through a method such as ``training_step``.
    """
    model, frame = module, inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = _self_in(frame)
            # isinstance() would wake proxies.
            if issubclass(type(owner), nn.Module) and owner is not model:
                held = owner.modules() if "_modules" in vars(owner) else ()  # type: ignore[union-attr]
                if any(each is module for each in held):
                    model = owner  # type: ignore[assignment]
        frame = frame.f_back
    return model


def _self_in(frame: FrameType) -> Any:
    """Before Python 3.13 the frame keeps a copy of its locals, with a first batch."""
    own = frame.f_locals
    found = own.get("self")
    # The frame, this name and the argument hold it, unless the script called locals().
    if type(own) is dict and sys.getrefcount(own) == 3:
        own.clear()
    return found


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
    groups: dict[tuple[str, str | None, Kind | None, str], list[str]] = {}
    for name, type_name, block in found.blocks:
        kind, tiles = (block.kind, _last_resort(block)) if block else (None, "")
        key = type_name, _why_not_compiled(block), kind, tiles
        groups.setdefault(key, []).append(name)
    blocks = tuple(
        BlockRecord(
            names[0],
            type_name,
            len(names),
            why == "",
            why or "",
            *_replays(kind),
            tiles,
        )
        for (type_name, why, kind, tiles), names in groups.items()
    )
    heads = (
        HeadRecord(name, head.tile_rows, head.read_by)
        for name, head in found.heads.items()
        if head.is_certain
    )
    return ModelRecord(found.type, blocks, tuple(heads), tuple(found.eager))


def _why_not_compiled(block: Block | None) -> str | None:
    """Return None without the compile option."""
    if block is None:
        return "the script compiles it itself"
    if block.compiled.last_resort:
        return None
    return block.kind.why_not_compiled or block.why_eager or block.compiled.why_waiting


def _last_resort(block: Block) -> str:
    if not (block.compiled.last_resort and block.compiled.last_resort.was_due):
        return ""
    if why := block.kind.why_not_compiled or block.why_eager:
        return f"cannot run in tiles, since {why}"
    is_traced = block.kind.compiled_calls > 0
    return "is traced and runs in tiles where nothing else meets the limit" * is_traced


def _replays(kind: Kind | None) -> tuple[float, str]:
    if kind is None:
        return 0, ""
    remark = kind.why_not_replayed and f"not replayed, since {kind.why_not_replayed}"
    if kind.runs_once and not remark:
        remark = f"it keeps the result of {kind.runs_once}"
    if kind.why_left_alone:
        remark = f"a checkpoint of it stays, since {kind.why_left_alone}"
    if kind.why_unlimited and not (remark or kind.eager_backwards):
        remark = f"left as it is, since {kind.why_unlimited}"
    return kind.most_dropped / max(kind.most_saved, 1), remark
