"""An optimizer's step, when its tensors are not all on the device at once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from .._schedule.placement import Load, Role
from .movable import Movable
from .streamer import Streamer


# Each treats every weight by itself, and passes over those with no gradient. Others may
# count their steps or sum over all gradients, as LBFGS and Prodigy do.
_SEPARABLE = {
    "torch.optim": "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam "
    "RMSprop Rprop SGD",
    "transformers.optimization": "Adafactor",
}
_SEPARABLE_LIBRARY = "bitsandbytes.optim."
# A group of weights takes this share of the limit. Three are on the device at once,
# each with its gradients and state.
GROUP_SHARE = 1 / 64
# An update is taken to make state of twice its weights' size, and one temporary.
STATE_COPIES, _TEMPORARIES = 2, 1


def is_separable(optimizer: Optimizer) -> bool:
    """A subclass from elsewhere may do anything."""
    home, name = type(optimizer).__module__, type(optimizer).__name__
    listed = (names for each, names in _SEPARABLE.items() if home.startswith(each))
    return name in next(listed, "").split() or home.startswith(_SEPARABLE_LIBRARY)


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    weights = (each for group in optimizer.param_groups for each in group["params"])
    return [each for each in weights if each.grad is not None]


def need_of(optimizer: Optimizer, weights: list[Tensor]) -> int:
    """Return the bytes that updating these at once may add."""
    new = sum(each.nbytes for each in weights if not optimizer.state.get(each))
    is_fused = optimizer.defaults.get("fused")
    passing = 0 if is_fused else sum(each.nbytes for each in weights)
    return STATE_COPIES * new + _TEMPORARIES * passing


def least_update(loads: list[Load]) -> int:
    """Return the bytes of the largest weight, with its gradient and its state."""
    largest = max(
        (each.bytes for each in loads if each.role is Role.TRAINED), default=0
    )
    return (2 + STATE_COPIES) * largest


class Update:
    def __init__(self, streamer: Streamer, optimizer: Optimizer) -> None:
        self._streamer, self._optimizer = streamer, optimizer
        self._residency = streamer.residency

    def in_groups(self, step: Callable[[], Any]) -> None:
        """Run ``step`` for a few weights at a time, with the other gradients hidden.

        The groups of parameters stay whole, since bitsandbytes goes by positions there.
        """
        residency, window = self._residency, self._streamer.window
        with residency.working():
            self._streamer.close()
            weights = trained_by(self._optimizer)
            groups = list(self._divided(weights))
            tensors = [self._tensors_of(each) for each in groups]
            hidden = {each: each.grad for each in weights}
        try:
            _set_gradients(dict.fromkeys(hidden))
            for group, now, then in zip(groups, tensors, [*tensors[1:], {}]):
                with residency.working():
                    self._enter(group, now, then)
                _set_gradients({each: hidden[each] for each in group})
                step()
                _set_gradients(dict.fromkeys(group))
                with residency.working():
                    self.note_state(group)
        finally:
            _set_gradients(hidden)
            with residency.working():
                window.close()

    def note_state(self, weights: list[Tensor]) -> None:
        total = self._residency.total
        for each in weights:
            self._state_of(each)
        if self._residency.total > total and self._residency.is_on:
            self._streamer.keep_little()

    def _enter(self, group: list[Tensor], now: Any, then: Any) -> None:
        residency, roster = self._residency, self._streamer.roster
        need = need_of(self._optimizer, group)
        if not residency.is_on:
            peak = residency.live() + need
            if not (residency.is_too_large(peak) and residency.turn_on(peak)):
                return
        bound = residency.usable - need
        if (excess := residency.live() - bound) > 0:
            excess -= self._streamer.window.finish_leaving()
        if excess > 0:
            roster.free(excess + need)
        self._streamer.window.move_to(now, then, bound)
        for each in now:
            each.note_write()

    def _divided(self, weights: list[Tensor]) -> Iterator[list[Tensor]]:
        most = GROUP_SHARE * self._residency.bounds.limit
        group, size = list[Tensor](), 0
        for each in weights:
            if group and size + each.nbytes > most:
                yield group
                group, size = [], 0
            group.append(each)
            size += each.nbytes
        yield group

    def _tensors_of(self, weights: list[Tensor]) -> dict[Movable, Any]:
        roster, found = self._streamer.roster, []
        for each in weights:
            found += [
                *roster.add(each),
                *roster.gradient_of(each),
                *self._state_of(each),
            ]
        return dict.fromkeys(found, ())

    def _state_of(self, weight: Tensor) -> list[Movable]:
        return self._streamer.roster.state_in(self._optimizer.state.get(weight))


def _set_gradients(gradients: dict[Tensor, Any]) -> None:
    for weight, gradient in gradients.items():
        weight.grad = gradient


class Spilling(TorchFunctionMode):
    """Lets what any code makes go to the host, as the device fills."""

    def __init__(self, note: Callable[[Any], None]) -> None:
        super().__init__()
        self._note, self.is_paused = note, False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (torch.compiler.is_compiling() or self.is_paused):
            for each in result if type(result) in (list, tuple) else [result]:
                if type(each) is Tensor and each.is_cuda:
                    self._note(each)
        return result
