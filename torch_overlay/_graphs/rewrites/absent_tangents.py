"""Letting a backward do without the gradient of logits that are only returned.

A model that returns its loss and its logits is seldom differentiated through the
logits, and autograd then fills a tensor of their size with zeros. A backward that is
edited here also accepts PyTorch's zero tensor, which has no memory. Only two ops ever
see that tangent, the one below and the tiles', and both add a real one as before.
"""

import dataclasses
from functools import cached_property
from typing import Any

import torch
from torch import fx, Tensor

from ..graph.joint import JointGraph
from ..graph.nodes import tangent_dependents
from ..graph.ops import op_name
from . import tile_op


NAME = "absent_tangents::add"

_MARK = "may_be_absent"
_MATMULS = ("aten::mm", "aten::addmm")
_RESHAPES = ("aten::view", "aten::_unsafe_view", "aten::reshape")

# Like reshape, it returns its first operand if it can. With a flexible layout, Inductor
# never copies an operand, which would read the zero tensor's memory.
torch.library.define(
    NAME,
    "(Tensor(a) gradient, Tensor tangent) -> Tensor(a)",
    tags=[torch.Tag.flexible_layout],
)
OP = torch.ops.absent_tangents.add.default


@torch.library.impl(NAME, ("CompositeExplicitAutograd", "ZeroTensor"))
def _add(gradient: Tensor, tangent: Tensor) -> Tensor:
    if tangent._is_zerotensor():
        return gradient.detach()
    total = gradient.new_empty_strided(gradient.shape, gradient.stride())
    return torch.add(gradient, tangent, out=total)


@torch.library.register_fake(NAME)
def _alias(gradient: Tensor, tangent: Tensor) -> Tensor:
    return torch.ops.aten.alias(gradient)


@torch.library.impl(NAME, ("Functionalize", "Batched"))
def _add_plainly(gradient: Tensor, tangent: Tensor) -> Tensor:
    """Add with ordinary ops, for compiled autograd and ``is_grads_batched``."""
    return gradient + tangent


@torch.library.impl(tile_op.NAME, "ZeroTensor")
def _run_tiles(inputs: list[Tensor], text: str) -> list[Tensor]:
    """Hand the zero tensor to the loop, which fills only one tile of it at a time."""

    def expanded(zero: Tensor) -> Tensor:
        return torch.zeros((), dtype=zero.dtype, device=zero.device).expand(zero.shape)

    return tile_op.OP([expanded(t) if t._is_zerotensor() else t for t in inputs], text)


@dataclasses.dataclass(frozen=True)
class _WithoutTangents(JointGraph):
    """A joint graph that lists these tangents as inputs, so they count no bytes."""

    @cached_property
    def after_tangent(self) -> set[fx.Node]:
        return tangent_dependents(self.graph) - set(_marked(self.graph))


def without_logits_tangent(joint: JointGraph) -> JointGraph:
    """Mark the tangents of logits that a loss of this graph is made from."""
    values = {node: node.meta.get("val") for node in joint.tangents}
    tensors = {node: t for node, t in values.items() if isinstance(t, Tensor)}
    if all(tensor.dim() for tensor in tensors.values()):
        return joint
    widths = {node: _width(tensor) for node, tensor in tensors.items()}
    widest = max((w for w in widths.values() if _is_a_heads(w, joint)), default=None)
    # When the graph runs, its logits are known only by their width.
    logits = [node for node, width in widths.items() if width == widest]
    if not logits or not all(_is_only_added(node) for node in logits):
        return joint
    for node in logits:
        node.meta[_MARK] = True
    fields = (getattr(joint, field.name) for field in dataclasses.fields(joint))
    return _WithoutTangents(*fields)


def accept_zero_tensors(backward: fx.GraphModule) -> int:
    """Edit a backward in place. Return the width of the tangents that may be absent.

    That is 0 if there are none, or if one has come to be read in some other way.
    """
    tangents = _marked(backward.graph)
    added = [tangent for tangent in tangents if not _is_only_tiled(tangent)]
    if not tangents or not all(map(_is_only_added, added)):
        return 0
    for tangent in added:
        (total,) = _readers(tangent)
        (gradient,) = (each for each in total.args if each is not tangent)
        total.target, total.args = OP, (gradient, tangent)
    backward.recompile()
    return _width(tangents[0].meta["val"])


def _marked(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if _MARK in node.meta]


def _width(tensor: Tensor) -> int:
    is_fixed = tensor.dim() > 1 and isinstance(tensor.shape[-1], int)
    return tensor.shape[-1] if is_fixed else 0


def _is_a_heads(width: int, joint: JointGraph) -> bool:
    """Say whether a matmul widens to this, or to a little more, as a padded head does.

    Every compile of a graph must agree, so this does not depend on the batch.
    """
    matmuls = (n for n in joint.graph.nodes if op_name(n) in _MATMULS)
    weights = (n.args[-1].meta["val"] for n in matmuls if joint.in_forward(n))
    return any(
        joint.sizes.of(weight.shape[0]) < width <= _width(weight) < 2 * width
        for weight in weights
    )


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not op_name(user).startswith("aten::sym_")]


def _is_only_tiled(node: fx.Node) -> bool:
    return all(
        user.target is tile_op.OP
        or (op_name(user) in _RESHAPES and _is_only_tiled(user))
        for user in _readers(node)
    )


def _is_only_added(tangent: fx.Node) -> bool:
    readers = _readers(tangent)
    if len(readers) != 1 or readers[0].target is not torch.ops.aten.add.Tensor:
        return False
    total = readers[0]
    others = [each for each in total.all_input_nodes if each is not tangent]
    layouts = {_layout(node.meta["val"]) for node in (tangent, total, *others)}
    is_plain = len(others) == 1 and not total.kwargs and len(layouts) == 1
    return is_plain and _MARK not in others[0].meta


def _layout(tensor: Any) -> str:
    """Return its layout as text, since comparing symbolic sizes would guard on them."""
    return str((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
