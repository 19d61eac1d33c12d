"""One place in PyTorch: how to check it, patch it and put it back."""

import enum
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._state import state


_ABSENT = object()


def torch_release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


class Need(enum.Flag):
    """When a seam is in use."""

    APPLIED = enum.auto()
    REPLACE_DP = enum.auto()
    PEAK = enum.auto()
    STEP = enum.auto()
    BLOCKS = enum.auto()
    TRACED_BLOCKS = enum.auto()
    COMPILE = enum.auto()
    OBSERVED = enum.auto()


# Under memory_limit these wait until something compiles.
FOR_THE_COMPILER = (
    Need.APPLIED | Need.REPLACE_DP | Need.PEAK | Need.STEP | Need.TRACED_BLOCKS
)


class Seam(NamedTuple):
    """With neither a wrapper nor a replacement, the overlay only calls the target."""

    target: str  # "module:name" or "module:Class.name"
    # Its parameters, where "..." stands for further ones. None if it has none to
    # check: it is built in, or may be absent until it is replaced.
    signature: str | None
    wrapper: Callable[..., Any] | None = None  # is given the stock function first
    replacement: Any = None  # a function, or a descriptor
    need: Need = Need.APPLIED
    # The first release that has it, and the first that no longer does.
    releases: tuple[tuple[int, int], tuple[int, int]] = (0, 0), (99, 0)
    # Only some builds have it, a PyTorch with our patches, or Triton.
    is_optional: bool = False

    @property
    def applies(self) -> bool:
        if self.is_optional:
            try:
                return hasattr(*self._place())
            except ImportError:
                return False
        return self.releases[0] <= torch_release() < self.releases[1]

    def difference(self) -> str | None:
        """Say how the installed PyTorch departs from what is expected, if it does."""
        try:
            owner, name = self._place()
            if self.signature is None:
                if self.wrapper:
                    getattr(owner, name)
                return None
            found = list(inspect.signature(getattr(owner, name)).parameters)
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            return f"is missing ({error})"
        wanted = self.signature.split(", ") if self.signature else []
        compared = found
        if wanted[-1:] == ["..."]:
            wanted.pop()
            compared = found[: len(wanted)]
        if compared != wanted:
            return f"takes ({', '.join(found)}) and not ({self.signature})"
        return None

    @property
    def is_patched(self) -> bool:
        return self.target in state.originals

    def patch(self) -> None:
        if self.is_patched or not (self.wrapper or self.replacement):
            return
        owner, name = self._place()
        original = vars(owner).get(name, _ABSENT)
        stand_in: Any = self.replacement
        is_decorated = isinstance(original, staticmethod | classmethod)
        if self.wrapper:
            stock = original.__func__ if is_decorated else getattr(owner, name)
            stand_in = _wrapped(stock, self.wrapper)
        if is_decorated:
            stand_in = type(original)(stand_in)
        state.originals[self.target] = original
        setattr(owner, name, stand_in)

    def restore(self) -> None:
        if not self.is_patched:
            return
        owner, name = self._place()
        original = state.originals.pop(self.target)
        if original is not _ABSENT:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)

    def _place(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        *classes, name = path.split(".")
        return functools.reduce(getattr, classes, importlib.import_module(module)), name


def _wrapped(stock: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return stand_in
