"""Seeing each weight as it reaches a GPU, so that no model needs all of the card."""

import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, Tensor
from torch._dynamo.eval_frame import skip_code

from .._measure.capacity import host_spare
from .._report.host_use import too_large_to_load
from .._state import state
from .._weights.models import Models
from .._weights.updates import Spilling
from .module_calls import is_under_dynamo
from .seam import Need, Seam


_LOADS_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def prepare(is_wanted: bool) -> None:
    """Call it before any seam is patched, since those use ``state.models``."""
    if state.models is None:
        state.models = Models(state.handed_out, state.aliases, state.warn_once)
    for seam in () if is_wanted else LOADERS:
        seam.restore()


def new_parameter(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    weight = stock(*args, **kwargs)
    if not torch.compiler.is_compiling():
        note_weight(weight)
    return weight


def note_weight(weight: Tensor) -> None:
    if state.models.limit is None or is_under_dynamo():
        return
    # A loader first builds its model with no values, so it is imported by now.
    for seam in LOADERS:
        is_new = not seam.is_patched and seam.target.partition(":")[0] in sys.modules
        if is_new and seam.applies and not seam.difference():
            seam.patch()
    state.models.note_weight(weight)


def restore_location(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """``torch.load`` puts each storage back on the device that it was saved from."""
    storage = stock(*args, **kwargs)
    if isinstance(storage, torch.UntypedStorage):
        state.models.note_loose(storage)
    return storage


def load_state(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An optimizer puts all of its state on the device before it keeps any."""
    if not state.models.streamers:
        return stock(*args, **kwargs)
    with Spilling(state.models.note_loose):
        return stock(*args, **kwargs)


def before_a_capture(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state.models.leave_to_others()
    return stock(*args, **kwargs)


def _warm_up(
    stock: Callable[..., Any], model: nn.Module, devices: Any, *others: Any
) -> None:
    """It takes the model's whole size at once, only to make loading quicker."""
    state.loads_in_turn.set(False)
    places = {torch.device(each) for each in devices.values() if each != "disk"}
    gpus = [each for each in places if each.type == "cuda"]
    if len(gpus) == 1:
        index = torch.cuda.current_device() if gpus[0].index is None else gpus[0].index
        streamer = state.models.streamer(torch.device("cuda", index))
        size = _bytes_of(model, devices, *others)
        if streamer and streamer.residency.can_turn_on:
            residency = streamer.residency
            room, spare = residency.bounds.card - residency.live(), host_spare()
            if size > room + spare:
                raise torch.OutOfMemoryError(too_large_to_load(size, room, spare))
            if size > min(room, residency.bounds.limit):
                state.loads_in_turn.set(True)
                return None
    return stock(model, devices, *others)


def _bytes_of(model: nn.Module, devices: Any, *others: Any) -> int:
    """Before it is loaded, a quantized weight has its whole shape and a wider type."""
    dtype = next((each for each in others if isinstance(each, torch.dtype)), None)
    total = 0.0
    for name, each in model.named_parameters():
        if str(devices.get(name, "cpu")) not in ("cpu", "disk"):
            itemsize = min(each.itemsize, dtype.itemsize if dtype else math.inf)
            is_packed = others[-1] is not None and type(each) is not nn.Parameter
            total += each.numel() * (1 / 2 if is_packed else itemsize)
    return int(total)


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
    streamer = state.models.streamer(torch.device("cuda", 0)) if is_ours else None
    if streamer is not None and streamer.residency.can_turn_on:
        quantizer = others[-1:] if others else (None,)
        names = dict.fromkeys(dict(model.named_parameters()), 0)
        size, residency = (
            _bytes_of(model, names, *others[:-1], *quantizer),
            streamer.residency,
        )
        # A model that the host cannot hold either may still run from a disk.
        if size <= host_spare() + residency.bounds.limit // 2:
            return {"": 0}
    return stock(model, wanted, most, *others)


def _prequantized(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
        ("bitsandbytes.nn.modules:Params4bit.from_prequantized", None, _prequantized),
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
