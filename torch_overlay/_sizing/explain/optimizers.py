"""The memory that an optimizer takes, from running it on tensors with no values."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._graphs.costs.model import CostModel
from ..hollow import Hollow, Tape


# The Trainer's names, with how many states each weight has, and their bits.
_LOW_PRECISION = {
    **{
        f"{paged}{name}_{bits}bit": (states, bits)
        for name, states in {"adamw": 2, "lion": 1, "ademamix": 3}.items()
        for paged in ("", "paged_")
        for bits in (8, 32)
    },
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_torch_8bit"), (2, 8)),
    **dict.fromkeys(("rmsprop_bnb", "rmsprop_bnb_32bit"), (1, 32)),
    "adamw_torch_4bit": (2, 4),
    "ademamix": (3, 32),
    "rmsprop_bnb_8bit": (1, 8),
}
_FEWEST_QUANTIZED, _QUANTIZED_BLOCK = 4096, 256
_FEWEST_WORDS = 30_000


class OptimizerBytes(NamedTuple):
    state: int
    update_peak: int  # the gradients, and the temporaries of its step


def optimizer_bytes(
    optimizer: Any, weights: Sequence[Any], on_gpu: bool
) -> OptimizerBytes:
    make = _factory(optimizer)
    metas = (
        torch.empty(w.shape, dtype=getattr(torch, w.dtype), device="meta")
        for w in weights
    )
    parameters: list[Tensor] = [Hollow(each).requires_grad_() for each in metas]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    stepper, is_fused = make(parameters), False
    for group in stepper.param_groups:
        # The meta device has no fused kernels, which need no temporaries anyway.
        if group.get("fused"):
            is_fused, group["fused"] = True, False
        elif on_gpu and group.get("foreach", False) is None:
            group["foreach"] = True
    for _ in range(2):  # the first makes the state
        with _Updates(CostModel(cpu_stands_for_gpu=on_gpu)) as tape:
            stepper.step()
    held = (
        t for t in tree_leaves(list(stepper.state.values())) if isinstance(t, Tensor)
    )
    gradients = sum(parameter.nbytes for parameter in parameters)
    temporaries = max((each.total() for each in tape.moments), default=0)
    temporaries = 0 if is_fused else temporaries
    return OptimizerBytes(sum(t.nbytes for t in held), gradients + temporaries)


def _factory(optimizer: Any) -> Callable[[list[Tensor]], torch.optim.Optimizer]:
    if isinstance(optimizer, torch.optim.Optimizer):
        accepted = inspect.signature(type(optimizer)).parameters
        settings = {k: v for k, v in optimizer.defaults.items() if k in accepted}
        return lambda parameters: type(optimizer)(parameters, **settings)
    if callable(optimizer):
        return optimizer
    names = (
        name
        for name in torch.optim.__all__
        if name[0].isupper() and name != "Optimizer"
    )
    known = {name.lower(): getattr(torch.optim, name) for name in names}
    known |= _trainers_optimizers()
    if not isinstance(optimizer, str) or optimizer.strip().lower() not in known:
        raise ValueError(
            "optimizer must be an optimizer, a function from parameters to one, or one "
            f"of {', '.join(sorted(known))}; got {optimizer!r}"
        )
    return known[optimizer.strip().lower()]


def _trainers_optimizers() -> dict[str, Any]:
    """Paged state is counted as if it stayed on the device, as it does while it can."""
    found: dict[str, Any] = {
        "adamw_torch": torch.optim.AdamW,
        "adamw_torch_fused": functools.partial(torch.optim.AdamW, fused=True),
    }
    for name, (states, bits) in _LOW_PRECISION.items():
        found[name] = functools.partial(_FusedOptimizer, states=states, bits=bits)
    return found


class _FusedOptimizer(torch.optim.Optimizer):
    """It has the state of one from bitsandbytes or torchao, and no temporaries."""

    def __init__(self, parameters: list[Tensor], states: int, bits: int) -> None:
        super().__init__(parameters, {})
        for each in parameters:
            size = 4 * each.numel()
            # The Trainer keeps the state of embeddings in fp32.
            is_table = each.dim() == 2 and len(each) >= _FEWEST_WORDS
            if bits < 32 and each.numel() >= _FEWEST_QUANTIZED and not is_table:
                size = each.numel() * bits // 8 + size // _QUANTIZED_BLOCK
            self.state[each]["all"] = each.new_empty(states * size, dtype=torch.uint8)

    def step(self) -> None:  # type: ignore[override]
        pass


class _Updates(Tape):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and type(args[0]) is Hollow:
            return 1.0  # Adafactor reads each weight's norm
        return super().__torch_dispatch__(op, types, args, kwargs)
