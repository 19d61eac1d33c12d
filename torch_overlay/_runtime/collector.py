"""Keeping a tape's objects from setting off full garbage collections.

Python starts one once enough objects have outlived its middle generation, even if they
have since been freed. A tape's many objects last for one pass. So that generation is
not collected until the pass is over, and the youngest is collected as usual.
"""

import gc


_NEVER = 2**30 + 1


class Collector:
    def __init__(self) -> None:
        self._threshold: int | None = None  # the script's

    def hold_off(self) -> None:
        young, middle, old = gc.get_threshold()
        if middle != _NEVER:
            self._threshold = middle
            gc.set_threshold(young, _NEVER, old)

    def resume(self) -> None:
        young, middle, old = gc.get_threshold()
        if self._threshold is not None and middle == _NEVER:
            gc.set_threshold(young, self._threshold, old)
        self._threshold = None
