"""One pass of a model, with a stand-in for each block, as a list of moments."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import fx, nn, Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from .._graphs.costs.model import CostModel
from .._model import finding
from .eager_block import Call, Given, signature_of
from .hollow import eagerly, hollow_like, hollowed, storage_of, Tape, tensors_in
from .tiled_head import LOGITS, Logits, PRODUCT


# From a batch and a length to the loss.
Step = Callable[[int, Any], Tensor]


class Run(NamedTuple):
    call: Call
    weight_bytes: int
    gradient_bytes: int  # of those weights that no later run has too
    input_bytes: int  # of its inputs that the run before it made, or a like one would


class Moment(NamedTuple):
    live: Counter[str]  # the bytes outside the blocks, by their labels
    event: Literal["", "forward", "head", "middle", "head's backward", "backward"] = ""
    number: int = 0  # of the run or the head


@dataclass
class Outline:
    logits: Logits
    moments: list[Moment] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    times: Counter[str] = field(default_factory=Counter)


class _Block(NamedTuple):
    kind: Hashable
    weight_bytes: int
    trained: dict[int, int]  # the bytes of each such weight, by its id


class Outliner:
    """Like calls of a block are run once, so depth costs little."""

    def __init__(
        self, models: list[nn.Module], step: Step, costs: CostModel, accumulates: bool
    ) -> None:
        self._step, self._costs, self._accumulates = step, costs, accumulates
        found = (b for m in models for b in finding.blocks_in(m) or finding.whole(m))
        self._blocks = {block: _described(block) for block in found}
        inside = {id(m) for block in self._blocks for m in block.modules()}
        every = dict.fromkeys(each for model in models for each in model.modules())
        self._outside = outside = [each for each in every if id(each) not in inside]
        heads: list[Any] = [each.weight for each in outside if finding.is_head(each)]
        # A projector between two towers widens too, but far less.
        heads = [w for w in heads if 4 * len(w) > max(map(len, heads))]
        self._heads = heads or [t for m in outside for _, t in finding.tables_in(m)]
        self._tables = [m.weight for m in outside if isinstance(m, nn.Embedding)]
        self.outer_weights = list({w: 0 for m in outside for w in m.parameters(False)})
        self.outline = functools.cache(self._outline)

    def _outline(self, batch: int, length: int | None) -> Outline:
        made = Outline(Logits(self._heads, self._tables, self._accumulates))
        recorder = _Recorder(made, self._costs, self._accumulates)
        with contextlib.ExitStack() as stack:
            stack.enter_context(eagerly(self._costs))
            outside = nn.ModuleList(self._outside)
            tensors = [
                (f"{place}.{name}", tensor)
                for place, each in enumerate(outside)
                for name, tensor in (*each._parameters.items(), *each._buffers.items())
                if tensor is not None
            ]
            stack.enter_context(hollowed(outside, tensors, self._accumulates))
            for module, block in self._blocks.items():
                call = functools.partial(recorder.call, module, module.forward, block)
                stack.enter_context(replaced(module, "forward", call))
            recorder.record(functools.partial(self._step, batch, length))
        return made


@contextlib.contextmanager
def replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _described(block: nn.Module) -> _Block:
    weights = list(block.parameters())
    trained = {id(each): each.nbytes for each in weights if each.requires_grad}
    return _Block(finding.kind_of(block), sum(w.nbytes for w in weights), trained)


class _Recorder:
    def __init__(self, outline: Outline, costs: CostModel, accumulates: bool) -> None:
        self._outline, self._costs, self._accumulates = outline, costs, accumulates
        self._tape = Tape(costs, self._label)
        self._calls: dict[Hashable, Call] = {}
        self._trained: list[dict[int, int]] = []
        self._events: dict[int, tuple[Any, int]] = {}
        self._anchor = torch.zeros((), requires_grad=True)

    def record(self, step: Callable[[], Tensor]) -> None:
        outline, tape = self._outline, self._tape
        with tape:
            loss = step()
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise ValueError(f"the loss must be one number, got {loss!r:.80}")
            if not loss.requires_grad:
                raise ValueError("the loss has no gradient: no weight is trained")
            self.mark("middle")
            loss.backward()
            self.mark("")
        for place, live in enumerate(tape.moments):
            outline.moments.append(Moment(live, *self._events.get(place, ())))
        outline.times = tape.times
        wide = (each[LOGITS] + each[PRODUCT] for each in tape.moments)
        outline.logits.most_bytes = max(wide)
        seen: set[int] = set()
        for place, trained in reversed(list(enumerate(self._trained))):
            new = sum(size for key, size in trained.items() if key not in seen)
            outline.runs[place] = outline.runs[place]._replace(gradient_bytes=new)
            seen.update(trained)

    def mark(self, event: str, index: int = 0) -> None:
        self._events[len(self._tape.moments)] = event, index
        self._tape.moments.append(self._tape.live.copy())

    def call(
        self,
        module: nn.Module,
        forward: Any,
        block: _Block,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        inputs = tensors_in((args, kwargs))
        has_backward = torch.is_grad_enabled() and (
            bool(block.trained) or any(each.requires_grad for each in inputs)
        )
        with _disable_current_modes():
            call = self._call(module, forward, block, (args, kwargs), has_backward)
        index, results = len(self._outline.runs), tensors_in(call.outputs)
        made_alike = (t for t in inputs if any(t.shape == r.shape for r in results))
        stream = (
            sum(t.nbytes for t in made_alike if t.is_floating_point()) * has_backward
        )
        # A checkpoint of the model's own runs it again, and would be taken over.
        if torch._C._current_autograd_node() is None:
            self._outline.runs.append(Run(call, block.weight_bytes, 0, stream))
            self._trained.append(block.trained if has_backward else {})
            self.mark("forward", index)
        leaves, layout = tree_flatten(call.outputs)
        like = [each for each in leaves if isinstance(each, Tensor)]
        anchor = self._anchor if has_backward else None
        made = iter(_StandIn.apply(self, index, like, anchor, *inputs))

        def output(item: Any) -> Any:
            if isinstance(item, Given):
                return inputs[item.place]
            return next(made) if isinstance(item, Tensor) else item

        return tree_unflatten(list(map(output, leaves)), layout)

    def _call(
        self, module: nn.Module, forward: Any, block: _Block, given: Any, trains: bool
    ) -> Call:
        # The first block's input may need no gradient. That saves little, and would
        # take a second trace.
        first = next(iter(tensors_in(given)), None)
        lacks = trains and first is not None and first.is_floating_point()
        lacks = lacks and not first.requires_grad  # type: ignore[union-attr]
        if lacks:
            twin = hollow_like(first).requires_grad_()  # type: ignore[arg-type]
            given = tree_map_only(Tensor, lambda t: twin if t is first else t, given)
        is_on = torch.is_autocast_enabled("cpu")
        autocast = torch.get_autocast_dtype("cpu") if is_on else None
        traits, shapes = signature_of(given)
        signature = block.kind, autocast, trains, traits
        if (key := (signature, shapes)) not in self._calls:
            given = tree_map_only(Tensor, hollow_like, given)
            how = autocast, trains, signature, self._costs, self._accumulates
            self._calls[key] = Call(module, forward, given, *how)
        return self._calls[key]

    def _label(self, node: fx.Node) -> str:
        logits, labels = self._outline.logits, self._tape.labels
        was_open = logits.is_open
        label = logits.label(
            node, lambda t: labels.get(id(storage_of(t))) in (LOGITS, PRODUCT)
        )
        if label == PRODUCT:
            self.mark("head", len(logits.heads) - 1)
        elif was_open and not logits.is_open:
            self.mark("head's backward")
        return label


class _StandIn(torch.autograd.Function):
    """It holds its inputs, and makes its outputs and their gradients."""

    @staticmethod
    def forward(
        ctx: Any, recorder: _Recorder, index: int, like: Any, _: Any, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.recorder, ctx.index, ctx.inputs = recorder, index, inputs
        made = tuple(map(torch.empty_like, like))
        pairs = zip(made, like)
        ctx.mark_non_differentiable(*(a for a, b in pairs if not b.requires_grad))
        return made

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor | None, ...]:
        ctx.recorder.mark("backward", ctx.index)
        pairs, ctx.inputs = zip(ctx.inputs, ctx.needs_input_grad[4:]), None
        return *[None] * 4, *(torch.empty_like(t) if n else None for t, n in pairs)
