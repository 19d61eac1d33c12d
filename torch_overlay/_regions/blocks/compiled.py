"""Compiling one kind of block, once for all its members."""

import types
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import exc
from torch._higher_order_ops.wrap import tag_activation_checkpoint, wrap
from torch.nn.parallel import DistributedDataParallel

from ..._state import state
from .layer_cache import is_cache, own_place


class CannotCompile(Exception):
    """Says why. Nothing of the block has run."""


_DYNAMOS_MARK = "_dynamo_static_input_type"
# Before 2.7, the limit on compiles raises an Unsupported.
_FAILURES = (
    exc.TorchDynamoException,
    getattr(exc, "FailOnRecompileLimitHit", exc.Unsupported),
)


class CompiledKind:
    def __init__(self, name: str, backend: str) -> None:
        # Dynamo counts compiles, and tracks dynamic sizes, by code object. So each kind
        # gets one of its own.
        code = _forward.__code__.replace(co_name=name)
        function = types.FunctionType(code, _forward.__globals__, name)
        # With one graph, a failure comes before any side effect.
        self._function = torch.compile(function, backend=self._compile, fullgraph=True)
        self._backend, self._has_traced = backend, False

    def __call__(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        # Dynamo would split the block at DDP's buckets. Separate blocks already overlap
        # with communication.
        in_ddp = DistributedDataParallel._active_ddp_module is not None
        try:
            if not (in_ddp or any(map(is_cache, (*args, *kwargs.values())))):
                return self._function(block, args, kwargs)
            whole = torch._dynamo.config.patch(optimize_ddp=False) if in_ddp else None
            with whole or nullcontext(), own_place(block, args, kwargs) as given:
                return self._function(block, *given)
        except _FAILURES as error:
            self._has_traced = True
            raise CannotCompile(cause_of(error)) from None
        finally:
            if self._has_traced:
                self._has_traced = False
                _unmark(block)

    def _compile(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        self._has_traced, name = True, self._backend
        _drop_checkpoints(module)
        compiled = torch._dynamo.lookup_backend(name)(module, inputs)
        if (plan := state.compiling.get()) is not None and plan.footprint is None:
            raise CannotCompile(f"the backend {name!r} does not plan what to save")
        return compiled


def why_dynamo_is_off() -> str:
    config, stance = torch._dynamo.config, torch._dynamo.eval_frame._stance.stance
    if config.disable or stance == "force_eager":
        return "torch.compile is switched off"
    return ""


def _forward(block: nn.Module, args: Any, kwargs: Any) -> Any:
    return block.forward(*args, **kwargs)


def _unmark(block: nn.Module) -> None:
    """Remove Dynamo's marks from the weights, since a pickle would keep them."""
    for tensor in (*block.parameters(), *block.buffers()):
        if vars(tensor).get(_DYNAMOS_MARK) == "unguarded":
            del vars(tensor)[_DYNAMOS_MARK]


def _drop_checkpoints(module: fx.GraphModule) -> None:
    """Inline the block's own checkpoints, so that the planner decides instead."""
    for each in (m for m in module.modules() if isinstance(m, fx.GraphModule)):
        marked = each.graph.find_nodes(
            op="call_function", target=tag_activation_checkpoint
        )
        for node in marked:
            node.target, node.kwargs = wrap, {}
        if marked:
            each.recompile()


def cause_of(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", None) or error
    lines = [line.strip() for line in str(inner).splitlines() if line.strip()]
    text = f"{lines[0]:.200}".rstrip(".") if lines else ""
    if type(inner).__module__.startswith("torch_overlay."):
        return text
    places = getattr(error, "real_stack", None) or ()
    where = f" at {places[-1].filename}:{places[-1].lineno}" if places else ""
    return f"compiling it raised {type(inner).__name__}{where}: {text}"
