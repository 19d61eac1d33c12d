"""A Triton kernel's launch, as an op that writes to some of the tensors that it gets.

A launch that its source does not explain is left alone. Its pointers then count as
writes, like those of any kernel outside the dispatcher.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._graphs.kernels.kernel_access import Access, access_of
from .._graphs.kernels.kernel_walk import kernel_within
from .._runtime.callbacks import aside
from .._state import state
from .changes import before_a_write, has_storage
from .op_facts import OpFacts
from .tape import tape_on_top


Given = dict[Any, Any]  # a launch's arguments, by their positions or keywords


class _Form(NamedTuple):
    """What holds for all of a kernel's launches with arguments of the same types."""

    facts: OpFacts
    tensors: tuple[int | str, ...]
    others: tuple[int | str, ...]  # that may hold tensors


class Launch:
    """It holds all arguments but the tensors, among them the autotuner's choices."""

    def __init__(
        self, run: Callable[..., Any], grid: Any, given: Given, form: _Form
    ) -> None:
        self._run, self.grid, self._places = run, grid, form.tensors
        self.given = given | dict.fromkeys(form.tensors)

    def __call__(self, *tensors: Tensor) -> Any:
        given: Given = self.given | dict(zip(self._places, tensors))
        args = [given.pop(key) for key in self.given if type(key) is int]
        grid = self._noted_grid if callable(self.grid) else self.grid
        token = state.is_launching.set(True)
        try:
            return self._run(*args, grid=grid, warmup=False, **given)
        finally:
            state.is_launching.reset(token)

    def again(self, *tensors: Tensor) -> Any:
        """Triton launches on the current device."""
        with torch.cuda.device_of(tensors[0]):
            return self(*tensors)

    def _noted_grid(self, named: dict[str, Any]) -> Any:
        """The script's function may hold tensors, or read names that change."""
        self.grid = tuple(self.grid(named))
        return self.grid


def launch(stock: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for ``JITFunction.run``."""
    if kwargs.get("warmup", True) or "grid" not in kwargs or state.regions is None:
        return stock(kernel, *args, **kwargs)
    given = _by_key(args, kwargs)
    grid, _ = given.pop("grid"), given.pop("warmup")
    if (form := _form_of(kernel, given)) is None:
        return stock(kernel, *args, **kwargs)
    tensors = [given[each] for each in form.tensors]
    own = Launch(functools.partial(stock, kernel), grid, given, form)
    if state.block.get() is None:  # a compiled block writes to nothing that others read
        with torch._C.DisableTorchFunction():
            before_a_write(_written(form, tensors), moves_versions=False)
    if (tape := tape_on_top()) is None:
        return own(*tensors)
    with _as_within_an_op():
        return tape.launch(form.facts, [own, *tensors])


def benchmark(
    stock: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Stands for ``Autotuner._bench``, whose many launches are no steps."""
    run = functools.partial(stock, tuner, *args, **kwargs)
    kernel, given = kernel_within(tuner), _by_key(args, kwargs)
    for name in ("grid", "warmup", "config"):
        given.pop(name, None)
    if (tape := tape_on_top()) is None or not hasattr(kernel, "src"):
        return run()
    if (form := _form_of(kernel, given)) is None:
        return run()
    tensors = [given[each] for each in form.tensors]
    with _as_within_an_op():
        return tape.rehearse(run, tensors, _written(form, tensors))


def _by_key(args: Any, kwargs: Any) -> Given:
    return dict(enumerate(args)) | kwargs


def _as_within_an_op() -> Any:
    stack = contextlib.ExitStack()
    for each in (
        aside,
        torch._C._AutoDispatchBelowAutograd,
        torch._C.DisableTorchFunction,
    ):
        stack.enter_context(each())
    return stack


def _written(form: _Form, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensors[place - 1] for place, _ in form.facts.writes]


def _form_of(kernel: Any, given: Given) -> _Form | None:
    if kernel.pre_run_hooks:
        return None
    types = tuple(map(type, given.values()))
    names = kernel.fn.__name__, tuple(kernel.arg_names)
    form = _form_for(access_of(kernel), *names, tuple(given), types)
    if form is None or any(_holds_memory(given[each]) for each in form.others):
        return None
    with torch._C.DisableTorchFunction():
        return form if all(has_storage(given[e]) for e in form.tensors) else None


@functools.lru_cache(4096)
def _form_for(
    access: Access,
    name: str,
    parameters: tuple[str, ...],
    keys: tuple[Any, ...],
    types: tuple[type, ...],
) -> _Form | None:
    names = {key: dict(enumerate(parameters)).get(key, key) for key in keys}
    tensors = tuple(k for k, t in zip(keys, types) if issubclass(t, Tensor))
    # An address that is made from neither a tensor nor None comes from an integer.
    numbers = {names[k] for k, t in zip(keys, types) if t is not type(None)}
    numbers -= (pointers := {names[each] for each in tensors})
    if not (access.is_known and tensors) or access.escaped & pointers:
        return None
    if any(each <= numbers for each in access.addresses):
        return None
    places = enumerate((names[each] for each in tensors), 1)
    facts = OpFacts(
        name,
        Launch.again,
        is_pure=True,
        writes=tuple(each for each in places if each[1] in access.written),
        is_in_place=True,
        is_launch=True,
        is_unordered=access.has_atomics,
        multiplies=access.multiplies,
    )
    plain = (Tensor, int, float, str, type(None))
    others = tuple(k for k, t in zip(keys, types) if not issubclass(t, plain))
    return _Form(facts, tensors, others)


def _holds_memory(given: Any) -> bool:
    """So do a tensor's descriptor, and the wrapper that gives it another dtype."""
    if isinstance(given, tuple | list):
        return any(map(_holds_memory, given))
    is_constant = type(given).__name__ == "constexpr"
    given = given.value if is_constant else given
    return hasattr(given, "data_ptr") or hasattr(given, "base")
