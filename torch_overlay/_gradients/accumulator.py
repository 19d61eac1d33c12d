"""Adding a gradient to its parameter's during a backward, where no hook sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn, Tensor

from .._runtime.callbacks import untraced
from . import streams


class Accumulated(NamedTuple):
    """The bytes of one backward's gradients, by what became of them."""

    added: int = 0  # to an old gradient
    fresh: int = 0  # became the parameter's first
    refused: int = 0  # were returned to autograd


class Accumulator:
    """Adds the gradients of one run's backward to ``grad``, as each is made."""

    def __init__(self, node: Any) -> None:
        self.accumulated, self._may_take = Accumulated(), False
        node.take_gradient = self._take
        node.register_prehook(untraced(self._begin))
        node.register_hook(untraced(self._end))

    def _begin(self, tangents: Any) -> None:
        self.accumulated = Accumulated()
        # The compiled backward turns grad mode off, so it is read here.
        self._may_take = _is_plain_backward()

    def _take(self, node: Any, gradient: Tensor, edge: int, edges: int) -> bool:
        # Subclasses and effects make the graph's inputs differ from the node's.
        receivers = node.next_functions
        receiver = receivers[edge][0] if len(receivers) == edges else None
        added, fresh, refused = self.accumulated
        if not (self._may_take and may_add(receiver, gradient)):
            self.accumulated = Accumulated(added, fresh, refused + gradient.nbytes)
            return False
        if receiver.variable.grad is None:  # type: ignore[union-attr]
            self.accumulated = Accumulated(added, fresh + gradient.nbytes, refused)
        else:
            self.accumulated = Accumulated(added + gradient.nbytes, fresh, refused)
        receiver(gradient)  # type: ignore[misc]
        return True

    def _end(self, gradients: Sequence[Any], tangents: Any) -> tuple[Any, ...]:
        """Give autograd None for the added gradients. Their hooks still run."""
        self._may_take = False
        return tuple(None if g is None or g._is_zerotensor() else g for g in gradients)


def may_add(receiver: Any, gradient: Tensor) -> bool:
    """Say whether autograd would do no more with it than add it to ``grad``.

    Ask during a backward. If so, the caller may add it now and give autograd None: what
    the receiver then runs is ordered after that addition. Only the gradient's shape,
    dtype and device are read.
    """
    leaf: Any = getattr(receiver, "variable", None)
    is_allowed = (
        type(leaf) in (Tensor, nn.Parameter)
        and leaf.requires_grad
        and _is_plain_backward()
        and leaf.shape == gradient.shape
        and getattr(leaf, "grad_dtype", leaf.dtype) == gradient.dtype  # from 2.10
        and streams.is_on_the_default_stream(gradient)
        and _will_run(receiver)
        and not _has_hooks(receiver)
    )
    if is_allowed:
        streams.wait_for_the_default_stream(receiver)
    return is_allowed


def _is_plain_backward() -> bool:
    """False under ``create_graph`` or anomaly mode, which need the gradient itself."""
    return not (torch.is_grad_enabled() or torch.is_anomaly_enabled())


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
    for register, own in (
        (receiver.register_prehook, streams.own_prehooks(receiver)),
        (receiver.register_hook, 0),
    ):
        with register(lambda *gradients: None) as handle:
            if len(handle.hooks_dict_ref()) > 1 + own:
                return True
    return False
