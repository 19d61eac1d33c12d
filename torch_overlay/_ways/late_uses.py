"""Backwards that one compiled node would get wrong, and that run eagerly instead.

A compiled node has no second derivative, takes an unused output's gradient to be zeros,
and hides the gradient that one output gets from another. So its outputs pass through
gates, which also lead straight to its inputs. A gate usually hands its gradients to
the node. For those uses it runs the traced graph again, under eager autograd.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, Tensor
from torch._C import _current_graph_task_id
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import TensorWeakRef


class Outputs(NamedTuple):
    """The places of a graph's differentiable outputs."""

    final: tuple[int, ...]
    inner: tuple[int, ...]  # that a final one is computed from, as a cache's keys are


def outputs_of(graph: fx.Graph) -> Outputs | None:
    """Return None if they alias, or depend on each other more deeply."""
    returned = graph.find_nodes(op="output")[0].args[0]
    values = [node.meta.get("example_value") for node in returned]  # type: ignore[union-attr]
    trained = {n: t for n, t in enumerate(values) if getattr(t, "requires_grad", False)}
    given = (
        node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")
    )
    taken = {
        StorageWeakRef(t.untyped_storage()) for t in given if isinstance(t, Tensor)
    }
    own = {StorageWeakRef(each.untyped_storage()) for each in trained.values()}
    if len(own - taken) < len(trained):
        return None
    edges = {(each.grad_fn, each.output_nr): place for place, each in trained.items()}
    before = {place: _reached(each.grad_fn, edges) for place, each in trained.items()}
    inner = set().union(*before.values())
    if any(before[place] for place in inner):
        return None
    return Outputs(tuple(n for n in trained if n not in inner), tuple(sorted(inner)))


def _reached(start: Any, edges: dict[Any, int]) -> set[int]:
    found, pending, seen = set(), [start], {start}
    for node in pending:
        for edge in getattr(node, "next_functions", ()):
            if edge in edges:
                found.add(edges[edge])
            if edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
    return found


class Gates:
    """Those of one call."""

    def __init__(
        self,
        places: Outputs,
        run_eagerly: Callable[[Sequence[Tensor]], Sequence[Any]],
        must_run_eagerly: Callable[[], bool],
        asks_for_activations: Callable[[], bool],
    ) -> None:
        """``run_eagerly`` takes the differentiable inputs, and returns all outputs."""
        self._places, self._run_eagerly = places, run_eagerly
        self._must_run_eagerly = must_run_eagerly
        self._asks_for_activations = asks_for_activations
        self._usual_task = -1  # the backward that the compiled node serves
        self._watched: list[tuple[TensorWeakRef, Any]] = []

    def around(
        self, node: Any, outputs: Sequence[Any], inputs: list[Tensor]
    ) -> list[Any]:
        """Return the outputs of the compiled node, as the script gets them."""
        self._node, gated, (final, inner) = node, list(outputs), self._places
        upstream = ()
        if inner:
            upstream = _Gate.apply(
                self, inner, 0, *(outputs[n] for n in inner), *inputs
            )
            for each in upstream:
                # The dictionary is shared with the node, and outlives the tensor.
                each.register_hook(_no_hook).remove()
                self._watched.append((TensorWeakRef(each), each._backward_hooks))
        given = *(outputs[n] for n in final), *upstream, *inputs
        last = _Gate.apply(self, final, len(upstream), *given)
        for place, each in zip((*inner, *final), (*upstream, *last)):
            gated[place] = each
        return gated

    def backward(self, gate: Any, gradients: Sequence[Any]) -> Sequence[Any]:
        task, others = _current_graph_task_id(), len(gate.needs_input_grad) - 3
        others -= len(gradients)
        if gate.places is self._places.final and self._is_usual(gradients):
            self._usual_task = task
        if self._usual_task == task:
            vars(self._node).pop("_forward_cls", None)
            return *gradients, *[None] * others
        self._node._forward_cls = _Silent
        return *[None] * len(gradients), *self._eagerly(gate, gradients)

    def _is_usual(self, gradients: Sequence[Any]) -> bool:
        is_batched = torch._C._functorch.is_legacy_batchedtensor
        if torch.is_grad_enabled() or any(
            g is None or is_batched(g) for g in gradients
        ):
            return False
        if self._must_run_eagerly():
            return False
        if not self._watched:
            return True
        return not self._asks_for_activations() and not any(
            hooks or getattr(known(), "retains_grad", False)
            for known, hooks in self._watched
        )

    def _eagerly(self, gate: Any, gradients: Sequence[Any]) -> Sequence[Any]:
        used = [(n, g) for n, g in zip(gate.places, gradients) if g is not None]
        if not used:
            return [None] * (gate.upstream + len(gate.saved_tensors))
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Hooks on the inputs themselves must run once, in the script's backward.
            inputs = [each.view_as(each) for each in gate.saved_tensors]
            outputs = self._run_eagerly(inputs)
        # Their own gate takes these gradients on to the inputs.
        stops = [outputs[place] for place in self._places.inner[: gate.upstream]]
        handles = [
            each.grad_fn.register_prehook(_stop_at(each.output_nr)) for each in stops
        ]
        try:
            return torch.autograd.grad(
                [outputs[place] for place, _ in used],
                [*stops, *inputs],
                [gradient for _, gradient in used],
                create_graph=creates_graph,
                allow_unused=True,
            )
        finally:
            for each in handles:
                each.remove()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gates: Gates, places: tuple[int, ...], upstream: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """The tensors are its outputs, those of the gate before it, and the inputs."""
        ctx.set_materialize_grads(False)
        ctx.gates, ctx.places, ctx.upstream = gates, places, upstream
        ctx.save_for_backward(*tensors[len(places) + upstream :])
        # Unlike views, these may be written to.
        return tuple([each.detach() for each in tensors[: len(places)]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        return None, None, None, *ctx.gates.backward(ctx, gradients)


class _Silent(torch.autograd.Function):
    """Stands for a compiled node's class, in a backward that must not run it."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def _no_hook(gradient: Tensor) -> None:
    return None


def _stop_at(place: int) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return lambda given: tuple(None if n == place else g for n, g in enumerate(given))
