"""Running one call of a block: compiled where that is safe, or else eagerly."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn, Tensor
from torch._C import _len_torch_function_stack

from ..._runtime.engine import is_in_backward
from ..._state import state
from ..._step.training import Training
from ..._ways.changes import watch_if_needed
from ..._ways.hook_stack import is_run_again, top_hooks
from ..._ways.kind import Kind
from ..._ways.linear_layers import has_global_hooks, hooked_within
from ..._ways.write_watch import stop_watching
from ..head.functional import without_products
from .compiled import CompiledKind, CompileFailed
from .conventions import only_collects
from .eager import EagerRun, tensors_among
from .first_pass import eager_cannot_fit
from .refusals import NotCompiled


_NOT_RUN = object()
HAS_HOOKS = "modules inside it have hooks, which must run as they are"


@dataclass(eq=False)
class Block:
    kind: Kind
    training: Training
    compiled: CompiledKind
    is_whole_model: bool = False
    why_eager: str = ""  # of its latest call, beyond what holds for its kind

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or is_run_again():
            state.weights.has_inference |= not torch.is_grad_enabled()
            return module.forward(*args, **kwargs)
        if _len_torch_function_stack():
            with without_products():
                return self._train(module, args, kwargs)
        return self._train(module, args, kwargs)

    def is_due_to_compile(
        self, module: nn.Module, device: torch.device, given: Any
    ) -> bool:
        if self.kind.why_not_compiled:
            return False
        scheduler, resort = self.training.scheduler(device), self.compiled.last_resort
        if resort and (
            self.is_whole_model or not resort.is_due(scheduler, module, given)
        ):
            return False
        if is_in_backward():
            self.why_eager = "the script calls it within a backward"
            return False
        is_plain = not has_hooks_inside(module) or only_collects(module)
        self.why_eager = "" if is_plain else HAS_HOOKS
        if self.why_eager or resort or self.compiled.has_been_tried:
            return not self.why_eager
        # A whole model is divided as it runs eagerly, so no call of it is too large.
        return not self.is_whole_model and eager_cannot_fit(
            scheduler, self.kind, module, given
        )

    def _train(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (outer := state.run.get()) is not None:
            return self._within(outer, module, args, kwargs)
        given = tensors_among(args, kwargs.values())
        if (device := trained_device(given, module)) is None:
            return module.forward(*args, **kwargs)
        if top_hooks() is not None:
            self.why_eager = "the script's own checkpoint or offloading is around it"
            self.kind.why_unlimited = self.why_eager
            return module.forward(*args, **kwargs)
        scheduler = self.training.scheduler(device)
        run = EagerRun(scheduler, self.kind, given, module)
        run.was_checkpointed = bool(skipped := state.skips_a_checkpoint.get())
        run.is_whole_model, failure = self.is_whole_model, None
        run.is_trial = self.compiled.needs_a_trial
        if run.was_checkpointed or self.is_due_to_compile(module, device, given):
            stop_watching()  # Dynamo's guards read the thread's dispatch keys
            # A trace that failed leaves guards, which set keys as they are freed.
            with torch._C._PreserveDispatchKeyGuard():
                try:
                    result = self.compiled(scheduler, run, module, args, kwargs)
                except NotCompiled as cause:
                    result = _NOT_RUN
                    failure = str(cause) if isinstance(cause, CompileFailed) else None
                if failure is not None:
                    gc.collect()  # Dynamo's garbage holds the call's tensors too
            watch_if_needed()
            if result is not _NOT_RUN:
                return result
        if callable(skipped):
            state.skips_a_checkpoint.set(False)
            with skipped():
                result = self._train(module, args, kwargs)
        else:
            with run:
                result = module.forward(*args, **kwargs)
        if failure:
            self.kind.bar_compiling(failure)
        # A last resort may be tried for a step that fits. Any other gets a warning.
        if failure and not self.compiled.last_resort:
            state.warn_once(f"{self.kind.label} stays eager, since {failure}.")
        self.training.send_warnings()
        return result

    def _within(
        self, outer: EagerRun, module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        """It is part of a larger call, such as a checkpoint of several blocks."""
        first = outer.steps
        result = module.forward(*args, **kwargs)
        outer.blocks.append((self.kind, first, outer.steps))
        if outer.kind is not self.kind:
            self.why_eager = "the script checkpoints it together with other work"
        return result


def trained_device(
    given: Sequence[Tensor], module: nn.Module | None
) -> torch.device | None:
    """Return None if the call has no backward, or its device is of an untried type."""
    found = next((each for each in given if each.requires_grad), None)
    if found is None and module is not None:
        found = next((each for each in module.parameters() if each.requires_grad), None)
    return (
        found.device if found is not None and (found.is_cpu or found.is_cuda) else None
    )


def has_hooks_inside(module: nn.Module) -> bool:
    return any(hooked_within(module)) or (bool(module._modules) and has_global_hooks())
