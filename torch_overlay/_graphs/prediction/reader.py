"""Reading a joint graph into the planner's plain data."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Set
from typing import Any

import torch
from torch import fx, Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ..costs.fusion import fused_nodes
from ..costs.handover import handover_bytes
from ..costs.model import CostModel
from ..costs.timing import Fused
from ..graph.joint import JointGraph
from ..graph.nodes import is_checkpointed, is_view, tensors_of, was_traced_in_backward
from ..graph.ops import op_name, subgraphs_of
from ..planner.op_graph import Op, OpGraph
from ..rules.constraints import Constraints


class CannotModel(Exception):
    """The graph's memory cannot be told from its nodes."""


class ReaderBug(CannotModel):
    """The reader failed on a node that it should have understood or refused."""


class GraphReader:
    """Holds the planner's ``graph``, and translates between its tensors and nodes."""

    def __init__(
        self, joint: JointGraph, constraints: Constraints, costs: CostModel
    ) -> None:
        self._joint, self._constraints, self._costs = joint, constraints, costs
        self._sizes: list[int] = []
        self._devices: list[torch.device | None] = []
        self._ops: list[Op] = []
        self._effects: set[int] = set()
        # The tensors that must be live to read each node.
        self._held: dict[fx.Node, tuple[int, ...]] = {}
        # For a node that returns a tuple or a dict, the tensors in each of its entries.
        self._entries: dict[fx.Node, dict[Any, tuple[int, ...]]] = {}
        self._backward_start: int | None = None
        self.owners: dict[int, fx.Node] = {}
        self.origins: dict[int, tuple[fx.Node, Tensor]] = {}
        self.sizes_to_save: list[fx.Node] = []

        for node in joint.graph.nodes:
            _check_can_model(node, joint.sizes.bounds.keys())
        try:
            self._fused = self._fused_among(lambda _: True)
            self._read_inputs()
            for node in joint.graph.nodes:
                if node not in self._held and node.op != "output":
                    self._read(node)
            self.graph = self._on_devices(self._finish())
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise ReaderBug(f"{node.name} cannot be read ({error!r})") from error

    def tensors_in(self, nodes: Iterable[fx.Node]) -> frozenset[int]:
        return frozenset(
            t for node in nodes for t in self._held[node] if t in self.owners
        )

    def nodes_to_save(self, tensors: Iterable[int]) -> list[fx.Node]:
        return [self.owners[tensor] for tensor in sorted(tensors)] + self.sizes_to_save

    def _read_inputs(self) -> None:
        sizes = self._joint.sizes
        for node in self._constraints.inputs.copied:
            value = node.meta["val"]
            self._held[node] = (self._new_tensor(sizes.dense_bytes(value), value),)
            self.origins[self._held[node][0]] = node, value
            self._ops.append(Op((), self._held[node], False))
            self._claim(node)
        # One op makes all the tangents, so they appear when the backward begins.
        for node in self._joint.tangents:
            self._held[node] = self._new_tensors(node, node.meta.get("val"))
        self._tangents = sum((self._held[node] for node in self._joint.tangents), ())
        self._ops.append(Op((), self._tangents, False))

    def _read(self, node: fx.Node) -> None:
        sources, value = node.all_input_nodes, node.meta.get("val")
        is_after_tangent = node in self._joint.after_tangent
        if self._backward_start is None and is_after_tangent:
            self._backward_start = len(self._ops)
        reads = tuple(
            dict.fromkeys(t for source in sources for t in self._held[source])
        )
        if node.op != "call_function":
            self._held[node] = ()
        elif isinstance(value, torch.SymInt):
            self._held[node] = ()
            if any(map(tensors_of, sources)) and not is_after_tangent:
                self.sizes_to_save.append(node)
        elif node.target is operator.getitem and sources[0] in self._entries:
            self._held[node] = self._entries[sources[0]][node.args[1]]
            if isinstance(value, Tensor):
                self._claim(node)
        elif node.target is operator.getitem or is_view(node):
            self._read_alias(node, reads)
        else:
            self._read_op(node, reads)

    def _read_alias(self, node: fx.Node, reads: tuple[int, ...]) -> None:
        self._held[node] = base = self._held[node.all_input_nodes[0]]
        in_forward = self._joint.in_forward(node)
        if op_name(node) == "aten::copy_" and not in_forward:
            self._effects.add(len(self._ops))
        if op_name(node) == "aten::copy_":
            self._ops.append(Op(reads, (), in_forward))
        elif (
            self._backward_start is not None
            and base
            and node not in self._joint.after_tangent
        ):
            # The backward rebuilds a tensor at its first view, which can be well
            # before its first use. An empty tensor ties the view to its readers.
            marker = self._new_tensor(0, None)
            self._ops.append(Op(base, (marker,), in_forward))
            self._held[node] = (*base, marker)

    def _read_op(self, node: fx.Node, reads: tuple[int, ...]) -> None:
        value, sizes = node.meta.get("val"), self._joint.sizes
        if isinstance(value, (tuple, list, dict)):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            self._entries[node] = {
                key: self._new_tensors(node, part) for key, part in parts
            }
            self._held[node] = sum(self._entries[node].values(), ())
        else:
            self._held[node] = self._new_tensors(node, value)
            if isinstance(value, Tensor):
                self._claim(node)

        in_forward, replay_bytes = self._joint.in_forward(node), 0
        if node not in self._constraints.records:
            replay_bytes = self._constraints.random_bytes.get(node, 0)
        cost = time = 0.0
        if in_forward:
            cost = self._costs.rerun_cost(node, sizes)
            time = self._costs.rerun_time(node, cost, sizes, self._fused)
        # A replay sets the generator's current state aside while it runs.
        scratch = self._costs.scratch_bytes(node, sizes) + replay_bytes
        makes = self._held[node]
        self._ops.append(
            Op(reads, makes, in_forward, cost, scratch, replay_bytes, time)
        )

    def _new_tensors(self, node: fx.Node, value: Any) -> tuple[int, ...]:
        made = []
        for leaf in [value] if isinstance(value, Tensor) else tree_leaves(value):
            if isinstance(leaf, Tensor):
                size = self._joint.sizes.storage_bytes(leaf)
                made.append(
                    self._new_tensor(size * self._costs.allocates(node.target), leaf)
                )
                self.origins[made[-1]] = node, leaf
        return tuple(made) or (self._new_tensor(0, None),)

    def _new_tensor(self, size: int, like: Tensor | None) -> int:
        device = None if like is None else like.device
        self._sizes.append(self._costs.allocated(size, device) if device else 0)
        self._devices.append(device)
        return len(self._sizes) - 1

    def _claim(self, node: fx.Node) -> None:
        if node not in self._joint.after_tangent:
            self.owners.setdefault(self._held[node][0], node)

    def _finish(self) -> OpGraph:
        joint = self._joint
        copies = self.tensors_in(self._constraints.inputs.copied)
        required = copies | self.tensors_in(
            n for r in self._constraints.records.values() for n in r
        )
        saveable = {
            tensor
            for tensor, node in self.owners.items()
            if joint.in_forward(node) or not was_traced_in_backward(node)
            if not is_checkpointed(node)
        }
        gradients = self._all_held(joint.gradients)
        if not self._costs.lets_go_of_tangents(joint):
            gradients |= frozenset(self._tangents)
        # A last op stands for autograd's taking over of the gradients.
        for device, size in handover_bytes(joint).items():
            self._effects.add(len(self._ops))
            self._sizes.append(size)
            self._devices.append(device)
            self._ops.append(Op(tuple(gradients), (len(self._sizes) - 1,), False))
        return OpGraph(
            sizes=self._sizes,
            ops=_timed_by_cost(self._ops) if self._costs.estimator else self._ops,
            backward_start=self._backward_start or 0,
            outputs=self._all_held(filter(joint.in_forward, joint.outputs)) - copies,
            gradients=gradients,
            backward_effects=frozenset(self._effects),
            saveable=frozenset(saveable) | required,
            required=required,
            copies=copies,
            fused_in_forward=self._all_held(self._fused_among(joint.in_forward)),
            fused_in_backward=self._all_held(self._fused),
        )

    def _fused_among(self, runs: Callable[[fx.Node], bool]) -> Fused:
        return fused_nodes(self._joint, runs) if self._costs.inductor else {}

    def _all_held(self, nodes: Iterable[fx.Node]) -> frozenset[int]:
        return frozenset(tensor for node in nodes for tensor in self._held[node])

    def _on_devices(self, graph: OpGraph) -> OpGraph:
        """Count each accelerator apart, and the host only if there is no other."""
        devices = self._joint.limited_devices

        def counting(chosen: list[torch.device]) -> OpGraph:
            counts = [device in chosen for device in self._devices]
            on_host = any(device.type == "cpu" for device in chosen)
            ops = [
                op._replace(
                    scratch=op.scratch * any(counts[t] for t in op.makes),
                    replay_bytes=op.replay_bytes * on_host,
                )
                if op.scratch or op.replay_bytes
                else op
                for op in graph.ops
            ]
            sizes = list(map(operator.mul, graph.sizes, counts))
            return dataclasses.replace(graph, sizes=sizes, ops=ops)

        apart = [counting([device]) for device in devices] if len(devices) > 1 else []
        return dataclasses.replace(counting(devices), on_each_device=tuple(apart))


def _timed_by_cost(ops: list[Op]) -> list[Op]:
    """The user's estimates divide the costly ops' time, whatever their unit."""
    costly = [op for op in ops if op.cost]
    unit = sum(op.time for op in costly) / (sum(op.cost for op in costly) or 1)
    return [op._replace(time=op.cost * unit) if op.cost else op for op in ops]


def _check_can_model(node: fx.Node, bounded: Set[Any]) -> None:
    if "flex_attention" not in op_name(node) and op_name(node) and subgraphs_of(node):
        raise CannotModel(f"{op_name(node)} holds a graph of its own")
    for tensor in tensors_of(node):
        if tensor.layout != torch.strided:
            raise CannotModel(f"{node.name} has the layout {tensor.layout}")
        is_symbolic = tensor._has_symbolic_sizes_strides
        if is_symbolic and set(free_unbacked_symbols(tensor.shape)) - bounded:
            raise CannotModel(f"the size of {node.name} depends on data, with no bound")
