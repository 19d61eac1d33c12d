"""Making values again from a tape's steps."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._state import state
from .call_inputs import Input
from .global_settings import Settings, under
from .values import seen_as, Step, Value


class Replay:
    """The steps that lead to the ``wanted`` values, from inputs and ``kept`` values."""

    def __init__(
        self,
        wanted: Collection[Value],
        kept: Mapping[Value, Tensor],
        settings: Settings,
    ) -> None:
        self._wanted, self._kept, self._settings = wanted, kept, settings
        self.inputs: set[Input] = set()
        self.is_possible = True
        self._makes: dict[Step, list[Value]] = {}
        self._last_reader: dict[Value, int] = {}
        pending, last = list(wanted), self._last_reader
        for value in pending:
            if (step := value.step) is None:
                self.is_possible = False
            elif step in self._makes:
                self._makes[step].append(value)
            else:
                self._makes[step] = [value]
                for read in step.reads:
                    if type(read) is Input:
                        self.inputs.add(read)
                    elif read in last:
                        last[read] = max(last[read], step.index)
                    elif read not in kept:
                        last[read] = step.index
                        if read not in wanted:
                            pending.append(read)

    @property
    def steps(self) -> set[Step]:
        return set(self._makes)

    def steps_behind(self, value: Value, sure: Collection[Value]) -> set[Step]:
        """Return those that lead to the value, from values that are kept or sure."""
        starts = {*self._kept, *sure} - {value}
        return Replay({value}, dict.fromkeys(starts), self._settings).steps  # type: ignore[arg-type]

    def run(
        self,
        on_made: Callable[[Value, Tensor], Tensor],
        fills: Mapping[Value, Tensor] | None = None,
    ) -> None:
        """``on_made`` gets each wanted value, and returns the tensor to go on with.

        ``fills`` has the bytes that some allocations start with.
        """
        made, last, wanted = dict(self._kept), self._last_reader, self._wanted
        with (
            self._with_weights(),
            under(self._settings),
            torch._C._InferenceMode(False),
            torch._C._AutoDispatchBelowAutograd(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
        ):
            had_dtype = dtype = torch.get_default_dtype()
            had_grad = has_grad = torch.is_grad_enabled()
            try:
                for step in sorted(self._makes, key=_index_of):
                    if step.has_grad is not has_grad:
                        torch._C._set_grad_enabled(has_grad := step.has_grad)
                    if step.default_dtype is not dtype:
                        torch.set_default_dtype(dtype := step.default_dtype)
                    results = _call(step, made)
                    for value in self._makes[step]:
                        place = value.place
                        tensor = results[place] if type(place) is int else made[place]
                        if fills and value in fills:
                            tensor.untyped_storage().copy_(
                                fills[value].untyped_storage()
                            )
                        if value in wanted:
                            tensor = on_made(value, tensor)
                        if value in last:
                            made[value] = tensor
                    results = tensor = None  # type: ignore[assignment]
                    for read in step.reads:
                        if last.get(read) == step.index:
                            made.pop(read, None)
            finally:
                torch._C._set_grad_enabled(had_grad)
                if dtype is not had_dtype:
                    torch.set_default_dtype(had_dtype)

    def _with_weights(self) -> Any:
        """A trial or a span runs outside its block's turn."""
        if not (state.weights and state.weights.active):
            return contextlib.nullcontext()
        return state.weights.fetching([each.storage() for each in self.inputs])


def rebuildable(
    saved: Iterable[Value], steps: list[Step], lost: set[Input]
) -> set[Value]:
    """Return the saved values that can be made from inputs and other saved values."""
    held, broken = set(saved), set()
    for step in steps:
        for read in step.reads:
            if type(read) is Input:
                is_missing = read in lost
            else:
                is_missing = read not in held and (not read.step or read.step in broken)
            if is_missing:
                broken.add(step)
    return {each for each in held if each.step and each.step not in broken}


def _index_of(step: Step) -> int:
    return step.index


def _call(step: Step, made: dict[Value, Tensor]) -> Any:
    facts, args, kwargs = step.facts, _real(step.args, made), step.kwargs
    kwargs = dict(zip(kwargs, _real(kwargs.values(), made))) if kwargs else {}
    for place, _ in facts.writes:
        # A batch norm's statistics were copied once, and may be replayed twice.
        noted = step.args[place] if place < len(args) else None
        if type(noted) is tuple and type(noted[0]) is Input:
            args[place] = args[place].clone()
    if step.draw is None:
        result = facts.call(*args, **kwargs)
    else:
        result = step.draw.repeat(facts, args, kwargs)
    return result if isinstance(result, (tuple, list)) else (result,)


def _real(items: Iterable[Any], made: dict[Value, Tensor]) -> list[Any]:
    real = []
    for each in items:
        if type(each) is tuple:
            source = each[0]
            if type(source) is Input:
                each = seen_as(source.tensor, each, source.shift)
            else:
                each = seen_as(made[source], each)
        elif type(each) is list and each and type(each[0]) is not int:
            each = _real(each, made)
        real.append(each)
    return real
