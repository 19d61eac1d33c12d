"""Reading a joint graph into the planner's plain data."""

import operator
from collections.abc import Iterable

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from .costs.model import CostModel
from .graph.joint import JointGraph
from .graph.nodes import (
    is_checkpointed,
    is_view,
    op_name,
    subgraphs_of,
    tensors_of,
    was_traced_in_backward,
)
from .planner.op_graph import Op, OpGraph
from .rules.obligations import Obligations


class CannotModel(Exception):
    """The graph's memory cannot be told from its nodes."""


class ReaderBug(CannotModel):
    """The reader failed on a node that it should have understood or refused."""


class GraphReader:
    """Holds the planner's ``graph``, and translates between its tensors and nodes."""

    def __init__(
        self, joint: JointGraph, obligations: Obligations, costs: CostModel
    ) -> None:
        self._joint, self._obligations, self._costs = joint, obligations, costs
        self._overwritten = set(obligations.overwritten)
        self._after_tangent = joint.after_tangent
        self._sizes: list[int] = []
        self._ops: list[Op] = []
        self._effects: set[int] = set()
        # The tensors that must be live to read each node.
        self._held: dict[fx.Node, tuple[int, ...]] = {}
        # For a node that returns a tuple, the tensors in each of its entries.
        self._entries: dict[fx.Node, list[tuple[int, ...]]] = {}
        self._backward_start: int | None = None
        self.owners: dict[int, fx.Node] = {}
        self.sizes_to_save: list[fx.Node] = []

        *nodes, output = joint.graph.nodes
        for node in nodes:
            try:
                self._read(node)
            except (AttributeError, LookupError, RuntimeError, TypeError) as error:
                raise ReaderBug(f"{node.name} cannot be read ({error!r})") from error
        self.graph = self._finish(output)

    def tensors_in(self, nodes: Iterable[fx.Node]) -> frozenset[int]:
        return frozenset(
            t for node in nodes for t in self._held[node] if t in self.owners
        )

    def nodes_to_save(self, tensors: Iterable[int]) -> list[fx.Node]:
        return [self.owners[tensor] for tensor in sorted(tensors)] + self.sizes_to_save

    def _read(self, node: fx.Node) -> None:
        _check_can_model(node)
        sources = node.all_input_nodes
        if self._backward_start is None and sources and node in self._after_tangent:
            self._backward_start = len(self._ops)
        reads = tuple(
            dict.fromkeys(t for source in sources for t in self._held[source])
        )
        value = node.meta.get("val")

        if node.op != "call_function":
            self._held[node] = ()
        elif isinstance(value, torch.SymInt):
            self._held[node] = ()
            if any(map(tensors_of, sources)) and node not in self._after_tangent:
                self.sizes_to_save.append(node)
        elif node.target is operator.getitem and sources[0] in self._entries:
            self._held[node] = self._entries[sources[0]][node.args[1]]  # type: ignore[index]
            if isinstance(value, torch.Tensor):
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
            and node not in self._after_tangent
        ):
            # The backward rebuilds a tensor at its first view, which can be well
            # before its first use. An empty tensor ties the view to its readers.
            marker = self._new_tensor(0)
            self._ops.append(Op(base, (marker,), in_forward))
            self._held[node] = (*base, marker)

    def _read_op(self, node: fx.Node, reads: tuple[int, ...]) -> None:
        value = node.meta.get("val")
        is_tuple = isinstance(value, (tuple, list))
        sizes = self._joint.sizes
        entries = [
            tuple(
                self._new_tensor(sizes.storage_bytes(leaf))
                for leaf in (
                    [entry] if isinstance(entry, torch.Tensor) else tree_leaves(entry)
                )
                if isinstance(leaf, torch.Tensor)
            )
            or (self._new_tensor(0),)
            for entry in (value if is_tuple else [value])  # type: ignore[union-attr]
        ]
        self._held[node] = makes = sum(entries, ())
        if is_tuple:
            self._entries[node] = entries
        elif isinstance(value, torch.Tensor):
            self._claim(node)

        in_forward = self._joint.in_forward(node)
        replay_bytes = sizes.total_bytes(self._overwritten & {*node.all_input_nodes})
        if node not in self._obligations.records:
            replay_bytes += self._obligations.random_bytes.get(node, 0)
        cost = self._costs.rerun_cost(node, sizes) if in_forward else 0
        scratch = self._costs.scratch_bytes(node, sizes)
        self._ops.append(Op(reads, makes, in_forward, cost, scratch, replay_bytes))

    def _new_tensor(self, size: int) -> int:
        self._sizes.append(size)
        return len(self._sizes) - 1

    def _claim(self, node: fx.Node) -> None:
        if node not in self._after_tangent:
            self.owners.setdefault(self._held[node][0], node)

    def _finish(self, output: fx.Node) -> OpGraph:
        is_forward = self._joint.in_forward
        results = output.all_input_nodes
        gradients = [n for n in results if n in self._joint.node_info.required_bw_nodes]
        required = self.tensors_in(
            n for r in self._obligations.records.values() for n in r
        )
        saveable = {
            tensor
            for tensor, node in self.owners.items()
            if is_forward(node) or not was_traced_in_backward(node)
            if not is_checkpointed(node)
        }
        tangents = [n for n in self._after_tangent if n.op == "placeholder"]
        return OpGraph(
            sizes=self._sizes,
            ops=self._ops,
            backward_start=self._backward_start or 0,
            outputs=frozenset(
                t for n in results if is_forward(n) for t in self._held[n]
            ),
            gradients=frozenset(t for n in gradients for t in self._held[n]),
            backward_effects=frozenset(self._effects),
            tangent_bytes=self._joint.sizes.total_bytes(tangents),
            saveable=frozenset(saveable) | required,
            required=required,
        )


def _check_can_model(node: fx.Node) -> None:
    if "flex_attention" not in op_name(node) and op_name(node) and subgraphs_of(node):
        raise CannotModel(f"{op_name(node)} holds a graph of its own")
    for tensor in tensors_of(node):
        if tensor.layout != torch.strided:
            raise CannotModel(f"{node.name} has the layout {tensor.layout}")
        if tensor._has_symbolic_sizes_strides and free_unbacked_symbols(tensor.shape):
            raise CannotModel(f"the size of {node.name} depends on data")
