"""Running a model eagerly on tensors with no values, and counting their bytes.

Fake tensors would not do. A library that sees one takes its path for tracing, where
``transformers`` builds a mask that grows with the square of the length. Here the
tokens, positions and masks are real, so the model decides as it does in training.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, ExitStack
from typing import Any

import torch
from torch import fx, nn, Tensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import return_and_correct_aliasing, TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._graphs.costs.model import CostModel
from .._graphs.graph.sizes import Sizes
from .explain.gpu_stand_in import cpu_as_gpu
from .op_times import eager_time, is_gpu


# Results up to this size are computed, if no weight goes into them.
_MOST_REAL_BYTES = 2**24


class Hollow(Tensor):
    """A CPU tensor to autograd and autocast, and a meta tensor to the kernels."""

    meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor) -> "Hollow":
        wrap: Any = Tensor._make_wrapper_subclass
        layout = meta.shape, meta.stride(), meta.storage_offset()
        made = wrap(cls, *layout, dtype=meta.dtype, device="cpu")
        made.meta = meta
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run(op, args, kwargs or {})


def meta_like(tensor: Tensor) -> Tensor:
    made = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
    )
    return made.requires_grad_(tensor.requires_grad)


def hollow_like(tensor: Tensor) -> Tensor:
    """Return a new leaf. A small real tensor keeps its values."""
    if _has_values(tensor) and _is_small(tensor) and not tensor.requires_grad:
        return tensor.to("cpu", copy=True)
    return Hollow(meta_like(tensor).detach()).requires_grad_(tensor.requires_grad)


@contextmanager
def hollowed(
    module: nn.Module, tensors: Iterable[tuple[str, Tensor]], has_gradients: bool
) -> Iterator[None]:
    """Swap these parameters and buffers. Tied ones stay tied."""
    named = dict(tensors)
    made = {each: hollow_like(each) for each in dict.fromkeys(named.values())}
    for each in made.values():
        if has_gradients and each.requires_grad:
            each.grad = torch.empty_like(each)
    with _reparametrize_module(module, {n: made[t] for n, t in named.items()}):
        yield


@contextmanager
def eagerly(costs: CostModel) -> Iterator[None]:
    """Choose kernels as the device does, and leave the random state alone."""
    with torch.random.fork_rng([]), torch.enable_grad(), ExitStack() as stack:
        if is_gpu(costs):
            stack.enter_context(cpu_as_gpu())
        yield


def tensors_in(items: Any) -> list[Tensor]:
    return [each for each in tree_leaves(items) if isinstance(each, Tensor)]


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor.meta if isinstance(tensor, Hollow) else tensor).untyped_storage()


class Tape(TorchDispatchMode):
    """Counts the bytes of what is made under it, by a label, and the ops' time."""

    def __init__(
        self, costs: CostModel, label: Callable[[fx.Node], str] = lambda node: ""
    ) -> None:
        super().__init__()
        self.live: Counter[str] = Counter()
        self.times: Counter[str] = Counter()
        # What was live while each op ran, with its scratch.
        self.moments: list[Counter[str]] = []
        self.starts: list[int] = []  # the bytes that were live before each op
        self.labels: dict[int, str] = {}  # by the id of each live storage
        self.largest = 0
        self._costs, self._label = costs, label

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = _run(op, args, kwargs := kwargs or {})
        if op.is_view or not (made := _operands(results)):
            return results
        given = {id(storage_of(each)) for each in _operands((args, kwargs))}
        is_new = [id(storage_of(each)) not in given for each in made]
        if any(is_new) or op._schema.is_mutable:
            with _as_a_node(op, args, kwargs, results) as node:
                self._count(node, [t for t, new in zip(made, is_new) if new])
        return results

    def _count(self, node: fx.Node, made: list[Tensor]) -> None:
        label, costs = self._label(node), self._costs
        before = self.live.copy()
        self.starts.append(before.total())
        for storage in map(storage_of, made):
            size = costs.allocated(storage.nbytes(), torch.device("cpu"))
            self.labels[id(storage)] = label
            self.live[label] += size
            self.largest = max(self.largest, size)
            weakref.finalize(storage, self._free, id(storage), size)
        if _adds_two_gradients(node):
            self.moments.append(before)
        else:
            self.moments.append(self.live.copy())
            if made and node.target is not _TABLE_GRADIENT:
                self.moments[-1][label] += costs.scratch_bytes(node, Sizes())
        self.times[label] += eager_time(node, costs)

    def _free(self, key: int, size: int) -> None:
        self.live[self.labels.pop(key)] -= size


# Its scratch grows with the tokens, and the rule for an unknown op with the table.
_TABLE_GRADIENT = torch.ops.aten.embedding_dense_backward.default


def _adds_two_gradients(node: fx.Node) -> bool:
    """Autograd adds a tied table's in place, unless a dispatch mode is on."""
    running = torch._C._current_autograd_node()
    is_after_lookup = running is not None and "Embedding" in running.name()
    return is_after_lookup and node.target is torch.ops.aten.add.Tensor


@contextmanager
def _as_a_node(op: Any, args: Any, kwargs: Any, results: Any) -> Iterator[fx.Node]:
    """The cost model reads graphs."""
    graph = fx.Graph()

    def given(tensor: Tensor) -> fx.Node:
        source = graph.placeholder("operand")
        source.meta["val"] = tensor
        return source

    node = graph.call_function(op, *_mapped(given, (args, kwargs)))
    node.meta["val"] = results
    try:
        yield node
    finally:
        # A graph is a cycle, so it would keep its tensors until a collection.
        for each in graph.nodes:
            each.meta.clear()


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_real = all(map(_has_values, _operands((args, kwargs))))
    is_real &= torch.device(kwargs.get("device") or "cpu").type == "cpu"
    needs_values = torch.Tag.data_dependent_output in op.tags
    if is_real and (op.is_view or op._schema.is_mutable or needs_values):
        return op(*args, **kwargs)
    on_meta = _mapped(_meta_of, (args, kwargs))
    if op is torch.ops.aten.index.Tensor:
        on_meta = (on_meta[0][0], _without_masks(args[1])), {}
    if op._schema.name == "aten::_grouped_mm":
        return Hollow(_grouped_product(*on_meta[0], **on_meta[1]))
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        on_meta[1]["device"] = torch.device("meta")
    try:
        results = op(*on_meta[0], **on_meta[1])
    except (NotImplementedError, RuntimeError):
        if not (needs_values or torch.Tag.dynamic_output_shape in op.tags):
            raise
        if is_real:
            return op(*args, **kwargs)
        raise ValueError(
            f"{op} needs the values of an activation, and none are computed. Control "
            "flow or sizes that depend on them cannot be estimated."
        ) from None
    if is_real and all(map(_is_small, _operands(results))):
        return op(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, Hollow(results))
    if op is torch.ops.aten.topk.default:
        return Hollow(results[0]), _routed_evenly(results[1], args[0].shape[-1])
    written = zip(_operands(on_meta), _operands((args, kwargs)))
    same = {id(meta): own for meta, own in written} if op._schema.is_mutable else {}
    return _mapped(lambda t: same[id(t)] if id(t) in same else Hollow(t), results)


def _without_masks(indices: Any) -> list[Tensor | None]:
    """A mask that has values, as of an image's tokens, tells the result's size."""
    found: list[Tensor | None] = []
    for each in indices:
        if each is not None and each.dtype == torch.bool and _has_values(each):
            picked = torch.empty(int(each.sum()), dtype=torch.long, device="meta")
            found += [picked] * each.dim()
        else:
            found.append(None if each is None else _meta_of(each))
    return found


def _grouped_product(
    left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any
) -> Tensor:
    """Its meta kernel takes only bf16. Groups divide a side that has two dimensions."""
    groups = () if left.dim() != right.dim() else (len(left if offs is None else offs),)
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _routed_evenly(choices: Tensor, experts: int) -> Tensor:
    """Give a router's choices values, so that a loop over experts can follow them."""
    if not _is_small(choices):
        return Hollow(choices)
    return (torch.arange(choices.numel()) % experts).view(choices.shape)


def _meta_of(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, Hollow) else meta_like(tensor).detach()


def _has_values(tensor: Tensor) -> bool:
    return not (isinstance(tensor, Hollow) or tensor.is_meta)


def _is_small(tensor: Tensor) -> bool:
    return tensor.nbytes <= _MOST_REAL_BYTES


def _mapped(function: Callable[[Tensor], Any], item: Any) -> Any:
    """An op's arguments nest only plainly, and this is quicker than a pytree."""
    if isinstance(item, Tensor):
        return function(item)
    if isinstance(item, (list, tuple)):
        parts = [_mapped(function, each) for each in item]
        return parts if isinstance(item, list) else tuple(parts)
    if isinstance(item, dict):
        return {name: _mapped(function, each) for name, each in item.items()}
    return item


def _operands(item: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(found.append, item)
    return found
