"""The two graphs that a joint graph is split into."""

from typing import Any, NamedTuple

import torch
from torch import fx


class Halves(NamedTuple):
    """The forward returns its outputs, the saved tensors, then the saved sizes.

    The backward takes the sizes first, then the tensors. Both call a saved tensor by
    the same name, which PyTorch's traced ``saved_tensors_hooks`` rely on.
    """

    forward: fx.GraphModule
    backward: fx.GraphModule
    outputs: int

    @property
    def returned(self) -> list[Any]:
        return list(self.forward.graph.find_nodes(op="output")[0].args[0])

    def saved(self) -> list[fx.Node]:
        """Return the forward's nodes for the saved tensors."""
        return [node for node in self.returned[self.outputs :] if _is_tensor(node)]

    def save(self, node: fx.Node) -> fx.Node:
        """Save one more tensor, and return its placeholder in the backward."""
        self.splice(self.outputs, 0, node)
        inputs = self.backward.graph.find_nodes(op="placeholder")
        first = next(each for each in inputs if not _is_size(each))
        return self._placeholder_for(node, first)

    def save_instead(self, old: fx.Node, new: fx.Node) -> None:
        self.splice(self.returned.index(old, self.outputs), 1, new)
        placeholder = self.placeholder_of(old)
        placeholder.replace_all_uses_with(self._placeholder_for(new, placeholder))
        self.backward.graph.erase_node(placeholder)

    def recompile(self) -> None:
        self.forward.recompile()
        self.backward.recompile()

    def splice(self, position: int, removed: int, *added: fx.Node) -> None:
        output = self.forward.graph.find_nodes(op="output")[0]
        returned = self.returned
        returned[position : position + removed] = added
        output.args = (tuple(returned),)
        if (descriptions := output.meta.get("desc")) and removed != len(added):
            output.meta["desc"] = descriptions = list(descriptions)
            descriptions[position : position + removed] = [None] * len(added)

    def placeholder_of(self, node: fx.Node) -> fx.Node:
        inputs = self.backward.graph.find_nodes(op="placeholder")
        return next(each for each in inputs if each.name == node.name)

    def _placeholder_for(self, node: fx.Node, before: fx.Node) -> fx.Node:
        with self.backward.graph.inserting_before(before):
            placeholder = self.backward.graph.placeholder(node.name)
        placeholder.name = node.name  # fx would not use a name twice, even if erased
        placeholder.meta["val"] = node.meta["val"]
        return placeholder


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_size(node: fx.Node) -> bool:
    return isinstance(
        node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool)
    )
