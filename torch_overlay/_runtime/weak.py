"""A weak set that another thread may change while it is walked."""

import weakref
from collections.abc import Iterator
from typing import TypeVar


Item = TypeVar("Item")


class SharedWeakSet(weakref.WeakSet[Item]):
    def __iter__(self) -> Iterator[Item]:
        """Copying the references runs no Python, so no other thread comes between."""
        references = list(self.data)  # type: ignore[attr-defined]
        return (each for ref in references if (each := ref()) is not None)
