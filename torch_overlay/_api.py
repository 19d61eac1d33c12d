"""The public functions."""

import atexit
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import _autoload
from ._options import checked_options, dtype_name, one_of, parse_bytes, parse_count
from ._report.status import Status
from ._sizing.answer import WhatFits
from ._sizing.explain.frontier import Frontier
from ._state import state


# The patching is imported on use: it imports the partitioner, which takes seconds.


def apply(
    *,
    replace_dp: bool = True,
    peak_limit: float | str | None = None,
    planner: str | None = None,
    memory_limit: float | str | None = None,
    compile: bool | str | None = None,
    offload: bool | str | os.PathLike[str] | None = None,
) -> None:
    """Patch PyTorch, in every thread, until ``revert()``.

    Call it before the model is built or moved to its device::

        torch_overlay.apply(memory_limit="auto")
        trainer.train()

    ``memory_limit`` bounds every tensor byte on the device during a training step,
    weights and optimizer state included. It is a size such as ``"20GiB"``, a share of
    the device such as ``"90%"``, or ``"auto"``. A model's blocks recompute what does
    not fit, and a wide head runs with its loss in tiles. Nothing need be compiled.

    ``compile=True`` also compiles the blocks, where no result changes. A backend's
    name may stand for True. It makes ``memory_limit`` default to "auto".

    ``offload`` says where saved tensors may wait off the device. By default a GPU uses
    the host's memory, as a last resort. False forbids that, and a folder adds files
    there. A folder, or True, makes ``memory_limit`` default to "auto".

    ``replace_dp`` makes the overlay's solver serve ``"dp"``, the default, and
    ``"dynamic_memory_budget_dp"`` as well as ``"dp_knapsack_sliding_hirschberg"``.

    ``peak_limit``, in bytes or as text such as ``"12GiB"``, gives each compiled graph
    the plan with the least recomputation whose peak is within it. The peak counts
    activations, temporaries and gradients, but not weights.

    ``planner="peak"`` makes ``activation_memory_budget`` run from the lowest peak, at
    0, to PyTorch's default plan, at 1.

    An option that is None is read from its variable, such as
    ``TORCH_OVERLAY_MEMORY_LIMIT``.

    Applying again replaces the options. If this raises, nothing has changed.
    """
    options = checked_options(
        replace_dp, peak_limit, planner, memory_limit, compile, offload
    )
    _autoload.apply_now()
    from ._patching import switch

    if options != state.options and switch.something_is_compiled():
        warnings.warn(
            "torch_overlay was applied after something was compiled. Those functions "
            "keep their plans until torch.compiler.reset().",
            RuntimeWarning,
            stacklevel=2,
        )
    switch.install(options)
    atexit.unregister(finish)
    atexit.register(finish)


def finish() -> None:
    """Give the warnings that no further step is coming to give."""
    if (options := state.options) is None or options.memory_limit is None:
        return
    from ._patching.plans import current_training

    if training := current_training():
        training.stop_measuring()
        training.send_warnings()
        training.warn_if_unused()


def revert() -> None:
    """Restore stock PyTorch and clear ``status()``. Compiled code keeps its plans."""
    _autoload.cancel()
    if state.options is not None:
        from ._patching import switch

        try:
            finish()
        finally:
            switch.uninstall()


@contextmanager
def applied(**options: Any) -> Iterator[None]:
    """Apply the overlay within a block, then return to the state before it.

    It takes the options of ``apply``::

        with torch_overlay.applied(memory_limit="20GiB"):
            model(batch).loss.backward()
    """
    _autoload.apply_now()
    from ._patching import switch

    before = state.options
    apply(**options)
    try:
        yield
    finally:
        if before is None:
            revert()
        else:
            switch.install(before)


def status() -> Status:
    """Return a snapshot of the overlay's state, its graphs and the measured step.

    Print it after a few steps, or read its fields::

        step = torch_overlay.status().step
        print(step.peak / step.limit)
    """
    _autoload.apply_now()
    for training in state.trainings.values():
        training.stop_measuring(unless_under_way=True)
        training.send_warnings()
    return state.snapshot()


def explain(
    model_or_function: Callable[..., Any],
    /,
    *example_inputs: Any,
    **example_kwargs: Any,
) -> Frontier:
    """Return the trade-off between peak memory and recomputation for one training step.

    The step is traced with fake tensors and never run, so the model and its inputs may
    be on the meta device. The overlay need not be applied. Progress goes to stderr.
    It models ``aot_eager`` on the tensors' own device; ``Target`` models others::

        frontier = torch_overlay.explain(lambda x: model(x).sum(), batch)
        print(frontier, frontier.fit("22GiB"))

    Raises ``ValueError`` if the step has no backward, does not compile as one graph,
    or has a size that depends on data and has no upper bound.
    """
    return _explain(None, model_or_function, example_inputs, example_kwargs)


@dataclass(frozen=True)
class Target:
    """A device and a backend to explain a step for. This machine need not have them.

    ``autocast`` is a dtype, such as ``torch.bfloat16``, to run the whole step under.
    """

    device: Any = "cuda"
    backend: str = "inductor"
    autocast: Any = None

    def __post_init__(self) -> None:
        self._checked()

    def explain(
        self,
        model_or_function: Callable[..., Any],
        /,
        *example_inputs: Any,
        **example_kwargs: Any,
    ) -> Frontier:
        """As ``torch_overlay.explain``, with all tensors taken to be on this device."""
        return _explain(self, model_or_function, example_inputs, example_kwargs)

    def what_fits(
        self,
        model: Any,
        size: float | str,
        optimizer: Any = "AdamW",
        *,
        batch: int = 1,
        length: int | None = 2048,
        loss: Callable[[int, Any], Any] | None = None,
        accumulate: int = 1,
        ranks: int = 1,
        host: float | str | None = None,
    ) -> WhatFits:
        """Return the largest batch at ``length``, and the longest length at ``batch``.

        It answers for a device of ``size``, with no recomputation, with every block
        checkpointed, and under our lines. With ``host``, the size of the host's free
        memory, it also answers for offloading. The model may be on the meta device::

            fits = torch_overlay.Target("cuda").what_fits(model, "24GiB", length=1024)
            print(fits.ways["memory_limit"].batch)

        ``loss(batch, length)`` makes inputs of those sizes on the CPU, calls the model
        and returns the loss. The default passes ``input_ids`` and ``labels``. For
        inputs that have no length, ``length`` is None. ``accumulate`` counts a step's
        batches, and ``ranks`` those that shard the weights and the optimizer's state.
        """
        counts = {"batch": batch, "accumulate": accumulate, "ranks": ranks}
        counts |= {} if length is None and loss else {"length": length}  # type: ignore[dict-item]
        counts = {name: parse_count(each, name) for name, each in counts.items()}
        size, traced = parse_bytes(size, "size"), _traced(self)
        from torch import nn

        from ._sizing.question import Question, Sizes

        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        given = Sizes(counts["batch"], counts.get("length"))
        steps = loss, counts["accumulate"], counts["ranks"]
        spare = None if host is None else parse_bytes(host, "host")
        return Question(model, size, optimizer, given, *steps, traced, spare).answer()

    def _checked(self) -> tuple[str, str, str | None]:
        device = one_of("device", str(self.device).partition(":")[0], ("cuda", "cpu"))
        backend = one_of("backend", self.backend, ("inductor", "aot_eager"))
        if self.autocast is None:
            return device, backend, None
        return device, backend, dtype_name(self.autocast, "autocast")


def _explain(
    target: Target | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Frontier:
    traced = _traced(target)
    from ._sizing.explain import points, tracing

    def progress(text: str) -> None:
        print(f"explain: {text}", file=sys.stderr, flush=True)

    if target is None:
        traced = tracing.Traced(tracing.default_device(function, (args, kwargs)))
    progress("tracing")
    analyse = functools.partial(points.frontier_of, progress, traced)
    return tracing.study(function, args, kwargs, analyse, traced)


def _traced(target: Target | None) -> Any:
    """Check that this PyTorch can be observed, and return what to trace for."""
    _autoload.apply_now()
    import torch

    from ._patching import switch
    from ._patching.seam import Need

    switch.check(Need.OBSERVED)
    from ._sizing.explain.tracing import Traced

    if target is None:
        return Traced()
    device, backend, dtype = target._checked()
    autocast = getattr(torch, dtype) if dtype else None
    return Traced(device, backend, autocast, moves_real_tensors=True)
