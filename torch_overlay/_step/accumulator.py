"""Adding a gradient to its parameter's during a backward, where nobody can tell."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn, Tensor

from .callbacks import untraced


class Offers(NamedTuple):
    """The bytes of gradients that one backward offered, by what became of them."""

    added: int = 0  # to an old gradient
    fresh: int = 0  # became the parameter's first
    refused: int = 0  # were returned to autograd


class Accumulator:
    """Takes the gradients that one run's backward offers."""

    def __init__(self, node: Any) -> None:
        self.offers, self._may_take = Offers(), False
        node.take_gradient = self._take
        node.register_prehook(untraced(self._begin))
        node.register_hook(untraced(self._end))

    def _begin(self, tangents: Any) -> None:
        self.offers = Offers()
        # create_graph must leave the old gradient as it is, and anomaly mode must see
        # the new one.
        self._may_take = not (torch.is_grad_enabled() or torch.is_anomaly_enabled())

    def _take(self, node: Any, gradient: Tensor, edge: int, edges: int) -> bool:
        # Subclasses and effects make the graph's inputs differ from the node's.
        receivers = node.next_functions
        receiver = receivers[edge][0] if len(receivers) == edges else None
        added, fresh, refused = self.offers
        if not (self._may_take and _would_only_add(receiver, gradient)):
            self.offers = Offers(added, fresh, refused + gradient.nbytes)
            return False
        if receiver.variable.grad is None:  # type: ignore[union-attr]
            self.offers = Offers(added, fresh + gradient.nbytes, refused)
        else:
            self.offers = Offers(added + gradient.nbytes, fresh, refused)
        receiver(gradient)  # type: ignore[misc]
        return True

    def _end(self, gradients: Sequence[Any], tangents: Any) -> tuple[Any, ...]:
        """Autograd still calls each receiver, and so DDP, but has no zeros to add."""
        self._may_take = False
        return tuple(None if g is None or g._is_zerotensor() else g for g in gradients)


def _would_only_add(receiver: Any, gradient: Tensor) -> bool:
    """Say whether autograd would do no more with it than add it to ``grad``."""
    leaf: Any = getattr(receiver, "variable", None)
    return (
        type(leaf) in (Tensor, nn.Parameter)
        and leaf.shape == gradient.shape
        and getattr(leaf, "grad_dtype", leaf.dtype) == gradient.dtype
        and _is_on_the_default_stream(gradient)
        and _will_run(receiver)
        and not _has_hooks(receiver)
    )


def _is_on_the_default_stream(tensor: Tensor) -> bool:
    """Only autograd can order additions that come from several streams."""
    if not tensor.is_cuda:
        return tensor.is_cpu
    device = tensor.device
    return torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def _will_run(receiver: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(receiver)
    except RuntimeError:  # as it says of a leaf that autograd.grad() asks for
        return False


def _has_hooks(receiver: Any) -> bool:
    leaf = receiver.variable
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return True
    # A node shows its hooks only through the handle of another.
    for register in (receiver.register_prehook, receiver.register_hook):
        with register(lambda *gradients: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False
