"""Compiling one kind of block, once for all its members, after eager calls have shown
that no result would change.
"""

import functools
import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import exc
from torch._higher_order_ops.wrap import tag_activation_checkpoint, wrap
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ..._state import state
from ..._step.scheduler import Scheduler
from ..._ways.kind import Kind
from .conventions import Collector, known_positions, without_warnings_once
from .eager import EagerRun
from .last_resort import LastResort
from .layer_cache import is_cache, own_place
from .liger_dispatch import LigerDispatch
from .plan_choice import CompiledRun
from .refusals import CannotCompile, NotCompiled


_DYNAMOS_MARK = "_dynamo_static_input_type"
_FAILURES = exc.TorchDynamoException, exc.FailOnRecompileLimitHit, CannotCompile


class CompileFailed(NotCompiled):
    """Says why, unless the trace only showed that it is not needed.

    The fault may be the script's, which an eager call then raises.
    """


class CompileTime:
    """A model with many kinds, such as a UNet, must not stall to compile them all."""

    # They may take this many seconds, and this share of the time since the first.
    _FREE_SECONDS, _SHARE = 120, 0.1

    def __init__(self) -> None:
        self.spent, self._since = 0.0, time.monotonic()

    @property
    def is_left(self) -> bool:
        elapsed = time.monotonic() - self._since
        return self.spent <= self._FREE_SECONDS + self._SHARE * elapsed


class CompiledKind:
    def __init__(
        self, kind: Kind, name: str, backend: str | None, clock: CompileTime
    ) -> None:
        """With no backend, it is traced only as a last resort, and runs op by op."""
        self._kind, self._name, self._clock = kind, name, clock
        self._backend = backend or "aot_eager"
        self.last_resort = None if backend else LastResort(kind)
        self._collector, self._liger = Collector(), LigerDispatch()
        self.why_waiting = "its first step runs eagerly"

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        # Dynamo counts compiles, and tracks dynamic sizes, by code object. So each kind
        # gets one of its own.
        code = _forward.__code__.replace(co_name=self._name)
        function = types.FunctionType(code, _forward.__globals__, self._name)
        # With one graph, a failure comes before any side effect.
        return torch.compile(function, backend=self._compile, fullgraph=True)

    @property
    def needs_a_trial(self) -> bool:
        kind = self._kind
        return not (self.last_resort or kind.eager_backwards or kind.why_not_compiled)

    @property
    def has_been_tried(self) -> bool:
        return bool(self._kind.eager_backwards or self._kind.compiled_calls)

    def __call__(
        self,
        scheduler: Scheduler,
        eager: EagerRun,
        block: nn.Module,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Raises ``NotCompiled`` before anything of the block has run."""
        kind = self._kind
        run = CompiledRun(
            scheduler,
            kind,
            eager.sizes,
            block,
            eager.was_checkpointed or _has_its_flag_on(block),
        )
        run.last_resort = self.last_resort
        run.may_compile, run.fuses = self._clock.is_left, self._backend != "aot_eager"
        kind.is_too_large |= self.last_resort is not None
        token = state.block.set(run)
        try:
            if why_dynamo_is_off():
                raise NotCompiled(why_dynamo_is_off())
            if not (run.may_compile or kind.compiled_calls):
                raise NotCompiled("other kinds have used up the time for compiling")
            run.begin()
            result = self._call_without_checkpoint(block, args, kwargs)
        except NotCompiled as cause:
            self.why_waiting = str(cause)
            raise
        except _FAILURES as error:
            is_spared = isinstance(getattr(error, "inner_exception", 0), NotCompiled)
            run.note_compile(is_only_a_trace=is_spared)
            raise CompileFailed("" if is_spared else cause_of(error)) from None
        finally:
            state.block.reset(token)
            if run.compile_seconds:
                self._clock.spent += run.compile_seconds
                _unmark(block)
        self.why_waiting = ""
        return result

    def _call_without_checkpoint(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        """Clear the flag of ``transformers``, unless it also holds back a cache."""
        if not _has_its_flag_on(block) or any(map(is_cache, (*args, *kwargs.values()))):
            return self._call(block, args, kwargs)
        vars(block)["gradient_checkpointing"] = False
        try:
            return self._call(block, args, kwargs)
        finally:
            vars(block)["gradient_checkpointing"] = True

    def _call(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        # Dynamo would split the block at DDP's buckets. Separate blocks already overlap
        # with communication.
        in_ddp = DistributedDataParallel._active_ddp_module is not None
        whole = torch._dynamo.config.patch(optimize_ddp=False) if in_ddp else None
        with (
            whole or nullcontext(),
            _with_methods(block) if "forward" in vars(block) else nullcontext(),
            self._collector.standing_in(block),
            self._liger.standing_in(),
            without_warnings_once(),
            known_positions(block, kwargs) as named,
            own_place(block, args, named) as given,
        ):
            return self._function(block, *given)

    def _compile(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        plan, resort = state.compiling.get(), self.last_resort
        had_checkpoints = _drop_checkpoints(module)
        if resort is not None and had_checkpoints:
            raise CannotCompile("the script checkpoints parts of it")
        compiled = torch._dynamo.lookup_backend(self._backend)(module, inputs)
        if plan is not None and plan.footprint is None:
            raise CannotCompile(
                f"the backend {self._backend!r} does not plan what to save"
            )
        return compiled


def why_dynamo_is_off() -> str:
    config, stance = torch._dynamo.config, torch._dynamo.eval_frame._stance.stance
    if config.disable or stance == "force_eager":
        return "torch.compile is switched off"
    return ""


def _has_its_flag_on(block: nn.Module) -> bool:
    """False if the flag selects more than a checkpoint, such as offloading."""
    own = vars(block)
    is_plain = getattr(own.get("_gradient_checkpointing_func"), "func", 0) is checkpoint
    return is_plain and own.get("gradient_checkpointing") is True and block.training


@contextmanager
def _with_methods(block: nn.Module) -> Iterator[None]:
    """Dynamo guards a partial by its identity, and a method by its code.

    Under a device map, each module's forward is a partial that binds the module.
    """
    partials = {
        each: forward
        for each in block.modules()
        if type(forward := vars(each).get("forward")) is functools.partial
        and not forward.keywords
        and [*map(id, forward.args)] == [id(each)]
    }
    try:
        for each, forward in partials.items():
            vars(each)["forward"] = types.MethodType(forward.func, each)
        yield
    finally:
        for each, forward in partials.items():
            vars(each)["forward"] = forward


def _forward(block: nn.Module, args: Any, kwargs: Any) -> Any:
    return block.forward(*args, **kwargs)


def _unmark(block: nn.Module) -> None:
    """Remove Dynamo's marks from the weights, since a pickle would keep them."""
    for tensor in (*block.parameters(), *block.buffers()):
        if vars(tensor).get(_DYNAMOS_MARK) == "unguarded":
            del vars(tensor)[_DYNAMOS_MARK]


def _drop_checkpoints(module: fx.GraphModule) -> bool:
    """Inline the block's own, so that the planner decides. Say if it had any."""
    had_any = False
    for each in (m for m in module.modules() if isinstance(m, fx.GraphModule)):
        marked = each.graph.find_nodes(
            op="call_function", target=tag_activation_checkpoint
        )
        for node in marked:
            node.target, node.kwargs = wrap, {}
        if marked:
            had_any = True
            each.recompile()
    return had_any


def cause_of(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", None) or error
    lines = [line.strip() for line in str(inner).splitlines() if line.strip()]
    text = f"{lines[0]:.200}".rstrip(".") if lines else ""
    if type(inner).__module__.startswith("torch_overlay."):
        return text
    places = getattr(error, "real_stack", None) or ()
    where = f" at {places[-1].filename}:{places[-1].lineno}" if places else ""
    return f"compiling it raised {type(inner).__name__}{where}: {text}"
