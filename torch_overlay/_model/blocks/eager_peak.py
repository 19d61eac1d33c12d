"""What an eager call of a traced block would take, from a run on fake tensors."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves


def eager_peak(module: fx.GraphModule, inputs: Sequence[Any]) -> int:
    """Return the most that its forward and backward hold, beyond its inputs.

    It is read between ops, so a kernel's own scratch is left out.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    run = _Run(module, args := [_stand_in(each, mode) for each in inputs])
    with mode, torch.autograd.set_multithreading_enabled(False):
        with torch.autograd.graph.saved_tensors_hooks(run.pack, lambda saved: saved):
            results = run.run(*args)
        ends = [t for t in tree_leaves(results) if getattr(t, "grad_fn", None)]
        edges = [torch.autograd.graph.get_gradient_edge(each) for each in ends]
        tangents = [torch.empty_like(each) for each in ends]
        for node in _nodes_behind([each.node for each in edges]):
            node.register_hook(run.note)
        del results, ends
        trained = [each for each in args if getattr(each, "requires_grad", False)]
        with torch._C._DisableAutocast():
            torch.autograd.grad(edges, trained, tangents, allow_unused=True)  # type: ignore[arg-type]
    return run.peak


class _Run(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, args: Sequence[Any]) -> None:
        super().__init__(module)
        self.peak, self.user_to_last_uses = 0, _freed_after(module.graph)
        self._live = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._live.update(dict.fromkeys(_storages_in(args), 0))

    def run_node(self, n: fx.Node) -> Any:
        self.note(result := super().run_node(n))
        return result

    def pack(self, saved: Tensor) -> Tensor:
        self.note(saved)
        return saved.detach()

    def note(self, *made: Any) -> None:
        for storage in _storages_in(made):
            self._live.setdefault(storage, storage.nbytes())
        self.peak = max(self.peak, sum(self._live.values()))


def _freed_after(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """Python holds a module's arguments until it returns, long after their last use."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    calls = {node: set(node.meta.get("nn_module_stack", ())) for node in places}
    ends = {call: node for node in places for call in calls[node]}
    freed: dict[fx.Node, list[fx.Node]] = {}
    for node in (each for each in places if each.users):
        entered = (call for user in node.users for call in calls[user] - calls[node])
        holders = *node.users, *map(ends.__getitem__, entered)
        freed.setdefault(max(holders, key=places.__getitem__), []).append(node)
    return freed


def _storages_in(items: Any) -> list[torch.UntypedStorage]:
    return [t.untyped_storage() for t in tree_leaves(items) if isinstance(t, Tensor)]


def _stand_in(given: Any, mode: FakeTensorMode) -> Any:
    """Dynamo hands on a float that has changed as a tensor, whose value is read."""
    if not isinstance(given, Tensor):
        return given.node.hint if isinstance(given, torch.SymInt) else given
    value = given.item() if given.is_cpu and not given.dim() else None
    how: Any = {"dtype": given.dtype, "requires_grad": given.requires_grad}
    with mode:
        if value is not None:
            return torch.tensor(value, device="cpu", **how)
        layout = given.shape, given.stride()
        return torch.empty_strided(*layout, device=given.device, **how)


def _nodes_behind(nodes: list[Any]) -> Iterator[Any]:
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += (each for each, _ in node.next_functions)
            yield node
