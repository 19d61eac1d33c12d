"""Repeating a random op, without moving the generator that the script draws from."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .op_facts import argument, OpFacts


# Progress bars, loggers, and the threads that talk to compile workers or copy for us.
_NEVER_DRAW = (
    "torch_overlay",
    "tqdm",
    "huggingface_hub",
    "tensorboard",
    "torch._inductor",
    "concurrent.futures.process",
    "multiprocessing",
)


class Draw(NamedTuple):
    source: torch.Generator
    before: torch.Generator  # a private copy

    def repeat(self, facts: OpFacts, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if facts.generator is None:
            with self.rewound():
                return facts.call(*args, **kwargs)
        place, name = facts.generator
        if place < len(args):
            args[place] = self.before.clone_state()
        else:
            kwargs = {**kwargs, name: self.before.clone_state()}
        return facts.call_with_generator(*args, **kwargs)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        now = self.source.get_state()
        self.source.set_state(self.before.get_state())
        try:
            yield
        finally:
            self.source.set_state(now)

    @property
    def has_moved(self) -> bool:
        return not self.source.get_state().equal(self.before.get_state())

    @property
    def may_be_raced(self) -> bool:
        """Another thread may draw between the copy and the op, as loaders do."""
        return self.source.device.type == "cpu" and other_threads_may_draw()


def other_threads_may_draw() -> bool:
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    owners = (getattr(each, "_target", None) or type(each) for each in others)
    modules = (getattr(each, "__module__", None) or "" for each in owners)
    return any(not each.startswith(_NEVER_DRAW) for each in modules)


def default_draw(device: torch.device) -> Draw | None:
    if device.type == "cpu":
        source = torch.default_generator
    elif device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        source = torch.cuda.default_generators[index]
    else:
        return None
    return Draw(source, source.clone_state())


def draw_of(facts: OpFacts, args: Any, kwargs: Any) -> Draw | None:
    """Return None if the op cannot be repeated. Call it before the op."""
    if facts.generator and (own := argument(facts.generator, args, kwargs)):
        return Draw(own, own.clone_state())
    tensors = (each.device for each in args if isinstance(each, Tensor))
    device = kwargs.get("device") or next(tensors, torch.device("cpu"))
    # Rewinding the CPU's generator would repeat the draws of other threads.
    if device.type == "cpu" and facts.generator is None:
        return None
    return default_draw(device)
