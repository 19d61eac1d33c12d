"""The script's own checkpoints, which run again only if nothing of ours is as low.

PyTorch's checkpoint is entered as usual, and our hooks go on top of its own. So each
call can still be handed over to it, at any time before the backward.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ..._state import state
from ..._step.training import Training
from ..._ways.hook_stack import pop_those_of_calls, top_hooks
from ..._ways.kind import Kind
from ..._ways.linear_layers import has_global_hooks, has_hooks
from ..._ways.tape import Tape
from ..._ways.taped_call import TapedCall
from .block import Block, has_hooks_inside, trained_device
from .eager import EagerRun, tensors_among
from .gaps import open_a_gap


_CALLS = ("__call__", "_wrapped_call_impl", "_call_impl")


@dataclass(eq=False)
class _Site:
    """All the checkpoints of one function, on modules of one kind."""

    kind: Kind  # the block's, until the function is seen to do more than call it
    is_one_block: bool | None = None
    can_run_with_gradients: bool | None = None  # of a reentrant checkpoint


class Checkpoints:
    def __init__(self, training: Training, forwards: Mapping[int, Any]) -> None:
        self._training, self._forwards = training, forwards
        self._sites: dict[Hashable, _Site] = {}

    def around(
        self, function: Any, args: Any, kwargs: Any, stock: Callable[[], Iterator[None]]
    ) -> Iterator[None]:
        """Stands for PyTorch's generator, which yields once for the function's call."""
        given, outer = tensors_among(args, kwargs.values()), state.run.get()
        if not (outer.is_on_top if outer else top_hooks() is None):
            if outer is not None:
                outer.kind.bar_compiling("the script offloads what it saves")
            self._training.note_stock_checkpoint()
            return (yield from stock())
        if outer is not None and outer.checkpoint is None and outer.outer is None:
            with outer.checkpointed(contextmanager(stock)(), given):
                return (yield)
        site, module, block = self._site_of(function)
        if (device := trained_device(given, module)) is None:
            return (yield from stock())
        eagerly = functools.partial(self._eagerly, site, module, block, given, stock)
        is_untried = site.is_one_block is None and _only_calls(function, module, args)
        may_skip = outer is None and (site.is_one_block or is_untried)
        if not (may_skip and block and block.is_due_to_compile(module, device, given)):
            return (yield from eagerly(device))
        # Until a trial, a call that is not compiled after all may need its checkpoint.
        late = functools.partial(contextmanager(eagerly), device)
        token = state.skips_a_checkpoint.set(late if is_untried else True)
        try:
            return (yield)
        finally:
            state.skips_a_checkpoint.reset(token)

    def _eagerly(
        self,
        site: _Site,
        module: Any,
        block: Block | None,
        given: list[torch.Tensor],
        stock: Callable[[], Iterator[None]],
        device: torch.device,
    ) -> Iterator[None]:
        if state.run.get() and dist.is_available() and dist.is_initialized():
            site.kind.leave_alone("it is nested, so its collectives would not be seen")
        modes = torch._C._len_torch_dispatch_stack()
        with contextmanager(stock)():
            # A selective checkpoint has a mode of its own.
            if torch._C._len_torch_dispatch_stack() != modes:
                site.kind.why_unlimited = "its checkpoint is selective"
                self._training.note_stock_checkpoint()
                return (yield)
            scheduler = self._training.scheduler(device)
            run = EagerRun(scheduler, site.kind, given, module, top_hooks())
            run.is_trial = bool(block and block.compiled.needs_a_trial)
            try:
                with run:
                    yield
                    if block and isinstance(run.call, TapedCall):
                        _note_extent(site, block, run)
            except (KeyboardInterrupt, SystemExit):
                pop_those_of_calls()  # or the checkpoint would pop ours for its own
                raise
        self._training.send_warnings()
        open_a_gap()

    def reentrant(
        self, stock: Callable[..., Any], function: Any, preserves_draws: bool, args: Any
    ) -> Any:
        """Its function runs without gradients, so whatever it keeps aside has none."""
        site, module, block = self._site_of(function)
        if (run := state.run.get()) is not None:
            module = run.module if run.checkpoint is None and run.is_on_top else None
        elif top_hooks() or not block or (module and module._forward_hooks):
            module = None
        is_trained = any(getattr(each, "requires_grad", False) for each in args)
        if not is_trained or module is None or has_hooks_inside(module):
            if is_trained:
                self._training.note_stock_checkpoint()
            return stock(function, preserves_draws, *args)
        if site.can_run_with_gradients is None:
            function = functools.partial(_tried, site, function)
        elif site.can_run_with_gradients:
            how: Any = {"use_reentrant": False, "preserve_rng_state": preserves_draws}
            return checkpoint(function, *args, **how)
        elif run is not None:
            run.kind.bar_compiling("its reentrant checkpoint keeps tensors aside")
        self._training.note_stock_checkpoint()
        return stock(function, preserves_draws, *args)

    def _site_of(self, function: Any) -> tuple[_Site, Any, Block | None]:
        """Return also the module that the function seems to call, and its block."""
        function = _unwrapped(function)
        owner = (
            function
            if isinstance(function, nn.Module)
            else getattr(function, "__self__", None)
        )
        is_a_call = owner is function or getattr(function, "__name__", "") in _CALLS
        modules = (
            [owner] if isinstance(owner, nn.Module) else _modules_named_by(function)
        )
        blocks = [
            (m, b) for m in modules if isinstance(b := self._forwards.get(id(m)), Block)
        ]
        module, block = next(iter(modules), None), None
        if len(blocks) == 1 and (is_a_call or owner is None):
            module, block = blocks[0]
        code = None if is_a_call else getattr(function, "__code__", type(function))
        key: Any = code, type(module), *(each.kind for _, each in blocks)
        if (site := self._sites.get(key)) is None:
            name = (
                type(module).__name__
                if is_a_call
                else getattr(function, "__name__", "a function")
            )
            site = self._sites[key] = _Site(
                block.kind if block else Kind(f"checkpoint of {name}")
            )
        return site, module, block


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _only_calls(function: Any, module: Any, args: Any) -> bool:
    """Say whether a checkpoint is known to be a plain one of the module's forward."""
    function = _unwrapped(function)
    call = module.__call__ if function is module else function
    if module is None or getattr(call, "__func__", None) is not nn.Module.__call__:
        return False
    is_plain = any(each is noop_context_fn for each in args)
    return is_plain and not (has_hooks(vars(module)) or has_global_hooks())


def _modules_named_by(function: Any) -> list[nn.Module]:
    named = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the name was never set
            named.append(cell.cell_contents)
    # isinstance() would wake proxies.
    return [each for each in named if issubclass(type(each), nn.Module)]


def _note_extent(site: _Site, block: Block, run: EagerRun) -> None:
    is_one_block = run.blocks == [(block.kind, 0, run.steps)]
    if not is_one_block and site.kind is block.kind:
        site.kind = Kind(f"checkpoint of {block.kind.label}")
    site.is_one_block = is_one_block and site.kind is block.kind


def _tried(site: _Site, function: Any, *args: Any) -> Any:
    """Note whether the first run makes anything that outlives it, but its results."""
    if site.can_run_with_gradients is not None:
        return function(*args)
    site.can_run_with_gradients, tape = False, Tape()
    tape.is_checkpointed = True
    tape.start()
    try:
        result = function(*args)
        is_whole = tape.is_on
    finally:
        tape.stop()
    if is_whole and not (tape.is_blind or tape.has_collectives):
        returned = {id(each.untyped_storage()) for each in tensors_among([result])}
        alive = {
            key for key, value in tape.values.items() if value.storage() is not None
        }
        site.can_run_with_gradients = alive <= returned
    return result
