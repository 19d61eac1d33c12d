"""Editing a copy of a joint graph, and keeping it fit for the partitioner."""

import copy
import dataclasses
import functools
import heapq
import operator
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx, SymInt
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_leaves

from ..costs.call import Layout
from ..graph.joint import JointGraph
from ..graph.nodes import is_view, tangent_dependents, tensors_of
from ..graph.ops import op_name
from ..rules.draws import is_random
from .formulas import formula, shape_of


_ATEN = torch.ops.aten
_INHERITED = (
    *("partitioner_tag", "nn_module_stack", "fwd_nn_module_stack"),
    *("custom", "stack_trace"),
)
_TORCH = os.path.dirname(torch.__file__) + os.sep
# By the name of sympy's class.
_ARITHMETIC: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class CannotTile(Exception):
    """Says why, as the end of a sentence."""


def refusal(node: fx.Node, fault: str) -> CannotTile:
    """Name the op, and the innermost line outside PyTorch that it was traced from."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [":".join(each) for each in frames if not each[0].startswith(_TORCH)]
    where = f" at {own[-1]}" if own else ""
    return CannotTile(f"{op_name(node) or node.name}{where} {fault}")


def _is_seen_view(node: fx.Node) -> bool:
    return is_view(node) and op_name(node) not in ("aten::_unsafe_view", "aten::detach")


class Editor:
    def __init__(self, joint: JointGraph) -> None:
        self._source, root = joint, joint.graph.owning_module
        assert root is not None
        self.sizes, self.emitted = joint.sizes, 0
        self.graph: fx.Graph = copy.deepcopy(joint.graph)
        self._module = fx.GraphModule(root, self.graph)
        self._module.meta = root.meta
        self._copy_of = dict(zip(joint.graph.nodes, self.graph.nodes))
        self.fake_mode: Any = detect_fake_mode(
            [t for n in joint.inputs for t in tensors_of(n)]
        )
        self.output = self.graph.find_nodes(op="output")[0]
        # New nodes go before this one, and belong to its half and its module.
        self.anchor = self.output
        self._is_forward = {n: joint.in_forward(o) for o, n in self._copy_of.items()}
        self._ordered = self._order_sensitive()

    def copy_of(self, node: fx.Node) -> fx.Node:
        return self._copy_of[node]

    def in_forward(self, node: fx.Node) -> bool:
        return self._is_forward[node]

    def emit(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call. Symbolic sizes in lists become nodes."""
        args = tuple(
            list(map(self.size, a)) if isinstance(a, list) else a for a in args
        )
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(target, args, kwargs)
        values, named = fx.map_arg((args, kwargs), lambda each: each.meta["val"])
        with self.fake_mode, torch._C._DisableAutocast():
            node.meta["val"] = target(*values, **named)
        node.meta |= {
            k: self.anchor.meta[k] for k in _INHERITED if k in self.anchor.meta
        }
        self._is_forward[node] = self._is_forward[self.anchor]
        self.emitted += 1
        return node

    def size(self, size: Any) -> Any:
        size = size if isinstance(size, fx.Node) else formula(size)
        return self._size_from(size) if hasattr(size, "free_symbols") else size

    def view(self, node: fx.Node, shape: list[Any]) -> fx.Node:
        if shape_of(node) == list(map(formula, shape)):
            return node
        return self.emit(_ATEN.view.default, self.contiguous(node), shape)

    def permuted(self, node: fx.Node, order: list[int]) -> fx.Node:
        if op_name(node) == "aten::permute":
            earlier: Any = node.args[1]
            node, order = (
                node.all_input_nodes[0],
                [earlier[d] % len(order) for d in order],
            )
        is_kept = order == sorted(order)
        return node if is_kept else self.emit(_ATEN.permute.default, node, order)

    def is_contiguous(self, node: fx.Node) -> bool:
        value, sizes = node.meta["val"], self.sizes
        layout = Layout(sizes.shape(value), sizes.strides(value), value.dtype)
        return layout.is_contiguous

    def contiguous(self, node: fx.Node) -> fx.Node:
        if self.is_contiguous(node):
            return node
        layout = torch.contiguous_format
        return self.emit(_ATEN.clone.default, node, memory_format=layout)

    def convert(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if node.meta["val"].dtype == dtype:
            return node
        return self.emit(torch.ops.prims.convert_element_type.default, node, dtype)

    def replace(self, old: fx.Node, new: Any) -> None:
        for user in list(old.users):
            given = user.args, user.kwargs
            user.args, user.kwargs = fx.map_arg(given, lambda n: new if n is old else n)
        self.erase_unused([old])

    def erase_unused(self, nodes: Iterable[fx.Node]) -> None:
        pending = list(nodes)
        for node in pending:
            is_erasable = node.op == "call_function" and not node._erased
            if is_erasable and not node.users and not node.is_impure():
                pending += node.all_input_nodes
                self.graph.erase_node(node)

    def finish(self) -> JointGraph:
        self._hide_new_views()
        self.sort()
        kept = [node for node in self._ordered if not node._erased]
        if [node for node in self._order_sensitive() if node in self._ordered] != kept:
            raise CannotTile("that would reorder random or effectful ops")
        self._module.recompile()
        joint = dataclasses.replace(self._source, graph=self.graph)
        return dataclasses.replace(joint, node_info=self._node_info(joint))

    def _hide_new_views(self) -> None:
        """Autograd lets nobody change a view in place that a Function returns."""
        before = self._source.graph.find_nodes(op="output")[0]
        for old, new in zip(tree_leaves(before.args), tree_leaves(self.output.args)):
            is_output = old in self._source.outputs
            if is_output and _is_seen_view(new) and not _is_seen_view(old):
                self.anchor = new
                hidden = self.emit(_ATEN.detach.default, new)
                self.output.replace_input_with(new, hidden)

    def _size_from(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        for node in self.graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, SymInt) and value.node.expr == expression:
                return node
        for node in self.graph.nodes if expression.is_Symbol else ():
            # It depends on data, and the first tensor that has it tells its value.
            is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
            if is_tensor and expression in (shape := shape_of(node)):
                return self.emit(_ATEN.sym_size.int, node, shape.index(expression))
        if (combine := _ARITHMETIC.get(type(expression).__name__)) is None:
            raise CannotTile(f"the size {expression} is no formula of the inputs")
        terms = map(self._size_from, expression.args)
        return functools.reduce(lambda a, b: self.emit(combine, a, b), terms)

    def _order_sensitive(self) -> list[fx.Node]:
        calls = (node for node in self.graph.nodes if node.op == "call_function")
        return [node for node in calls if is_random(node) or node.is_impure()]

    def sort(self) -> None:
        """Delay each node that now comes before one of its inputs."""
        nodes = list(self.graph.nodes)
        places = {node: place for place, node in enumerate(nodes)}
        waiting = {node: len(node.all_input_nodes) for node in nodes}
        ready = [places[node] for node in nodes if not waiting[node]]
        while ready:
            node = nodes[heapq.heappop(ready)]
            del waiting[node]
            if node is not self.output:
                self.output.prepend(node)
            for user in node.users:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, places[user])
        if waiting:
            raise CannotTile("its results are needed to make its own operands")

    def _node_info(self, joint: JointGraph) -> Any:
        """Classify the nodes as the partitioner did.

        ``static_lifetime_input_nodes`` came in 2.8, and ``tangents_closure`` in 2.11.
        """
        old, nodes = self._source.node_info, list(self.graph.nodes)

        def copies(originals: Any) -> list[fx.Node]:
            return [n for o in originals if not (n := self._copy_of[o])._erased]

        forward = {*copies(old._required_fw_nodes), *joint.outputs}
        for node in reversed(nodes):
            if node in forward:
                forward.update(node.all_input_nodes)
        closure = tangent_dependents(self.graph) | {
            *copies(getattr(old, "tangents_closure", ()))
        }
        backward = closure | {
            *copies(old.required_bw_nodes),
            *joint.gradients,
        }
        members = {
            "_required_fw_nodes": forward,
            "required_bw_nodes": backward,
            "tangents_closure": closure,
            "unclaimed_nodes": set(nodes) - forward - backward,
            "static_lifetime_input_nodes": {
                *copies(getattr(old, "static_lifetime_input_nodes", ()))
            },
        }
        fields = {
            name: type(getattr(old, name))(node for node in nodes if node in chosen)
            for name, chosen in members.items()
            if hasattr(old, name)
        }
        for node in reversed(nodes):
            distances = (user.dist_from_bw + 1 for user in node.users)  # type: ignore[attr-defined]
            is_far = node in forward or node is self.output
            node.dist_from_bw = min([10**9, *distances]) if is_far else 0
        order = {n: i for i, n in enumerate(filter(forward.__contains__, nodes))}
        return dataclasses.replace(
            old, inputs=copies(old.inputs), fw_order=order, **fields
        )
