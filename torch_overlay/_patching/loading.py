"""Seeing each weight as it reaches a GPU, so that no model needs all of the card."""

import os
import sys
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn, Tensor
from torch._dynamo.eval_frame import skip_code

from .._measure.capacity import host_spare
from .._report.host_use import too_large_to_load
from .._state import state
from .._weights.residency import Residency
from .._weights.updates import Spilling
from .._weights.weights import Weights
from .module_calls import is_under_dynamo
from .seam import Need, Seam


_LOADS_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def prepare(is_wanted: bool) -> None:
    """Call it before any seam is patched, since those use ``state.weights``."""
    if state.weights is None:
        state.weights = Weights(state.handed_out, state.aliases, state.warn_once)
    for seam in () if is_wanted else LOADERS:
        seam.restore()


def new_parameter(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weight = stock(*args, **kwargs)
    if not torch.compiler.is_compiling():
        note_weight(weight)
    return weight


def note_weight(weight: Tensor) -> None:
    if state.weights.limit is None or is_under_dynamo():
        return
    # A loader first builds its model with no values, so it is imported by now.
    for seam in LOADERS:
        is_new = not seam.is_patched and seam.target.partition(":")[0] in sys.modules
        if is_new and seam.applies and not seam.difference():
            seam.patch()
    state.weights.note_weight(weight)


def restore_location(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """``torch.load`` puts each storage back on the device that it was saved from."""
    storage = stock(*args, **kwargs)
    if isinstance(storage, torch.UntypedStorage):
        state.weights.note_loose(storage)
    return storage


def load_state(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An optimizer puts all of its state on the device before it keeps any."""
    if not state.weights.is_in_use:
        return stock(*args, **kwargs)
    with Spilling(state.weights.note_loose):
        return stock(*args, **kwargs)


def before_a_capture(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state.weights.leave_to_others()
    return stock(*args, **kwargs)


def _warm_up(
    stock: Callable[..., Any], model: nn.Module, devices: Any, *others: Any
) -> None:
    """It takes the model's whole size at once, only to make loading quicker."""
    places = {torch.device(each) for each in devices.values() if each != "disk"}
    gpus, is_large = [each for each in places if each.type == "cuda"], False
    if len(gpus) == 1 and (residency := _residency_of(gpus[0].index)):
        names = {
            name for name, each in devices.items() if str(each) not in ("cpu", "disk")
        }
        size, live = _bytes_of(model, others, names), residency.live()
        limit, card = residency.bounds
        if size > card - live + (spare := host_spare()):
            raise torch.OutOfMemoryError(too_large_to_load(size, card - live, spare))
        is_large = live + size > limit
    state.loads_in_turn.set(is_large)
    if not is_large:
        stock(model, devices, *others)


def _residency_of(index: int | None) -> Residency | None:
    """Return None if nothing can rest for that GPU."""
    index = torch.cuda.current_device() if index is None else index
    streamer = state.weights.streamer(torch.device("cuda", index))
    return streamer.residency if streamer and streamer.residency.can_turn_on else None


def _bytes_of(
    model: nn.Module, settings: Any, names: Container[str] | None = None
) -> int:
    """A weight may have a wider type for now. A packed one takes 4 bits at least."""
    types = [each.itemsize for each in settings if isinstance(each, torch.dtype)]
    sizes = (
        each.numel()
        * (min([each.itemsize, *types]) if type(each) is nn.Parameter else 1 / 2)
        for name, each in model.named_parameters()
        if names is None or name in names
    )
    return int(sum(sizes))


def _load(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its threads would fill the device before any tensor became a weight."""
    if not state.loads_in_turn.get() or _LOADS_IN_TURN in os.environ:
        return stock(*args, **kwargs)
    os.environ[_LOADS_IN_TURN] = "1"
    try:
        return stock(*args, **kwargs)
    finally:
        del os.environ[_LOADS_IN_TURN]


def _device_map(
    stock: Callable[..., Any], model: nn.Module, wanted: Any, most: Any, *others: Any
) -> Any:
    """Layers that "auto" puts on the CPU cannot be trained, and resting ones can."""
    is_ours = isinstance(wanted, str) and not most and torch.cuda.device_count() == 1
    if is_ours and (residency := _residency_of(0)):
        # A model that the host cannot hold either may still run from a disk.
        half = residency.room() // 2
        if half < _bytes_of(model, others) <= half + host_spare():
            return {"": 0}
    return stock(model, wanted, most, *others)


def _quantized(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only then does a weight have its scales."""
    note_weight(weight := stock(*args, **kwargs))
    return weight


# Another library's seams are patched once it is imported. One that has moved is left.
LOADERS = [
    Seam(target, signature, wrapper, need=Need.BLOCKS, is_optional=True)
    for target, signature, wrapper in [
        (
            "transformers.modeling_utils:caching_allocator_warmup",
            "model, ...",
            _warm_up,
        ),
        (
            "transformers.modeling_utils:convert_and_load_state_dict_in_model",
            None,
            _load,
        ),
        (
            "transformers.modeling_utils:_get_device_map",
            "model, device_map, max_memory, ...",
            _device_map,
        ),
        (
            "diffusers.models.modeling_utils:_caching_allocator_warmup",
            "model, ...",
            _warm_up,
        ),
        (
            "diffusers.models.modeling_utils:_determine_device_map",
            "model, device_map, max_memory, ...",
            _device_map,
        ),
        ("bitsandbytes.nn.modules:Params4bit.from_prequantized", None, _quantized),
        ("bitsandbytes.nn.modules:Params4bit._quantize", None, _quantized),
        (
            "bitsandbytes.optim.optimizer:Optimizer8bit.load_state_dict",
            None,
            load_state,
        ),
    ]
]

# A script's torch.compile would compile these frames too.
skip_code(new_parameter.__code__)
skip_code(note_weight.__code__)
