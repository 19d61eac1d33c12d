"""Replacing attributes so that they can be put back."""

import functools
from collections.abc import Callable
from typing import Any


_ABSENT = object()


class Rebindings:
    def __init__(self) -> None:
        self._originals: dict[tuple[Any, str], Any] = {}

    def original(self, owner: Any, name: str) -> Any:
        """Return what the attribute was before it was first replaced here."""
        value = self._originals.get((owner, name), vars(owner).get(name))
        return value.__func__ if isinstance(value, staticmethod) else value

    def wrapped(
        self, wrappers: dict[tuple[Any, str], Callable[..., Any]]
    ) -> dict[tuple[Any, str], Any]:
        """Return stand-ins that call each wrapper with the stock function first."""
        return {seam: self._stand_in(*seam, each) for seam, each in wrappers.items()}

    def _stand_in(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
        stock = self.original(owner, name)

        @functools.wraps(stock)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        is_static = isinstance(vars(owner)[name], staticmethod)
        return staticmethod(stand_in) if is_static else stand_in

    def switch_to(self, replacements: dict[tuple[Any, str], Any]) -> None:
        """Put exactly these replacements in place, and undo any others."""
        for (owner, name), replacement in replacements.items():
            self._originals.setdefault((owner, name), vars(owner).get(name, _ABSENT))
            setattr(owner, name, replacement)
        for owner, name in [key for key in self._originals if key not in replacements]:
            original = self._originals.pop((owner, name))
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


rebindings = Rebindings()
# Inductor is hooked later, when a peak plan first needs it.
inductor_rebindings = Rebindings()
