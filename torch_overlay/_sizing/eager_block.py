"""What one call of a block takes in eager, with and without a checkpoint."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import fx, nn, Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .._graphs.costs.model import CostModel
from .._model.blocks.layer_cache import as_it_is_now, is_cache
from .hollow import hollow_like, hollowed, storage_of, Tape, tensors_in


_CAST = "a trained weight's cast, which autocast keeps"
# Half of what a layer saves is from element-wise ops, with this share of its time.
_CHEAP_HALF = 0.1


class BlockCost(NamedTuple):
    """Bytes beyond the block's inputs, and the gradients of its outputs."""

    forward: int  # at its fullest
    held: int  # from the forward to the backward, without the outputs
    backward: int  # at its fullest, with what was held
    time: float
    casts: int = 0  # held besides, as by autocast, until the model's forward ends
    cached: int = 0  # held besides, by a cache of keys and values


@dataclass(eq=False)
class Call:
    """It stands for all calls of one kind of block with the same sizes."""

    block: nn.Module
    forward: Callable[..., Any]
    inputs: Any  # args and kwargs
    autocast: torch.dtype | None
    has_backward: bool
    signature: Hashable  # all that decides its graph, but for its sizes
    costs: CostModel
    accumulates: bool

    def __post_init__(self) -> None:
        """An output that is one of the inputs is given as that one's ``Given``."""
        inputs = tree_map_only(Tensor, hollow_like, self.inputs)
        args, kwargs = tree_map(lambda x: as_it_is_now(x) if is_cache(x) else x, inputs)
        block, tape = self.block, Tape(self.costs, self._label)
        own = (*block.named_parameters(), *block.named_buffers())
        # As far as a checkpoint runs it again.
        self.forward_time = self._moments_rerun = 0

        def pack(tensor: Tensor) -> Tensor:
            self.forward_time = tape.times.total()
            self._moments_rerun = len(tape.moments)
            return tensor.detach()

        with hollowed(block, own, self.accumulates):
            with (
                torch.set_grad_enabled(self.has_backward),
                torch.autocast("cpu", self.autocast, self.autocast is not None),
                torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t),
                tape,
            ):
                outputs = self.forward(*args, **kwargs)
                with_casts, middle = tape.live.total(), len(tape.moments)
                largest, casts = tape.largest, tape.live[_CAST]
                torch.clear_autocast_cache()
            new = {id(s := storage_of(t)): s.nbytes() for t in tensors_in(outputs)}
            returned = sum(size for key, size in new.items() if key in tape.labels)
            held = tape.live.total()
            self.outputs = _template(outputs, tensors_in(inputs))
            ends = [t for t in tensors_in(outputs) if t.grad_fn is not None]
            edges = [torch.autograd.graph.get_gradient_edge(each) for each in ends]
            tangents = [torch.empty_like(each) for each in ends]
            del outputs, ends, s
            with torch.autocast("cpu", enabled=False), tape:
                torch.autograd.backward(edges, tangents)
            with_cache = tape.live.total()
            del args, kwargs, edges
            cached = with_cache - tape.live.total()
        totals = [each.total() for each in tape.moments]
        self.plain = BlockCost(
            forward=max(totals[:middle], default=0),
            held=max(held - returned - cached, 0),
            backward=max(max(totals[middle:], default=0) - cached, 0),
            time=tape.times.total(),
            casts=with_casts - held,
            cached=cached,
        )
        # A kind's first call is replayed once while it holds all that it saved. That
        # takes a saved value, and the temporaries that it is made from.
        lasting = accumulate([held, *tape.starts[1:middle][::-1]], min)
        brief = (now - kept for now, kept in zip(totals[:middle][::-1], lasting))
        self.trial_peak = self.plain.held + largest + max(brief, default=0)
        time = self.plain.time + self.forward_time
        again = totals[: self._moments_rerun] + totals[middle:]
        rerun = BlockCost(0, 0, max(again, default=0), time, casts)
        self.checkpointed = rerun if self.has_backward else self.plain

    @property
    def replayed(self) -> list[BlockCost]:
        """Return the costs with all replayed, with the cheap values, and with none."""
        low, high = self.checkpointed._replace(cached=self.plain.cached), self.plain
        if not self.has_backward:
            return [high]
        half = (low.held + high.held) // 2
        time = _CHEAP_HALF * self.forward_time
        # A call keeps all that it saves until it ends.
        low = low._replace(forward=high.forward)
        return [low, high._replace(held=half, time=high.time + time), high]

    @property
    def stream_bytes(self) -> int:
        return sum(each.nbytes for each in tensors_in(self.inputs)[:1])

    @property
    def inputs_without_cache(self) -> Any:
        return tree_map(lambda each: None if is_cache(each) else each, self.inputs)

    def _label(self, node: fx.Node) -> str:
        if self.autocast is None or node.target is not torch.ops.aten._to_copy.default:
            return ""
        source = node.all_input_nodes[0].meta["val"]
        is_trained = source.requires_grad and source.is_leaf
        is_own = is_trained and any(source is w for w in self.block.parameters())
        return _CAST if is_own else ""


@dataclass(frozen=True)
class Given:
    place: int  # among the tensors of the inputs


def _template(outputs: Any, inputs: list[Tensor]) -> Any:
    places = {id(each): Given(place) for place, each in enumerate(inputs)}
    return tree_map_only(Tensor, lambda t: places.get(id(t)) or hollow_like(t), outputs)


def signature_of(inputs: Any) -> tuple[Hashable, Hashable]:
    """Return what decides a graph apart from its sizes, and those sizes."""
    leaves = tree_leaves(inputs)

    def trait(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.dtype, item.dim(), item.requires_grad
        return item if isinstance(item, (bool, str)) else type(item)

    shapes = tuple(each.shape for each in leaves if isinstance(each, Tensor))
    return (*inputs[1], *map(trait, leaves)), shapes
