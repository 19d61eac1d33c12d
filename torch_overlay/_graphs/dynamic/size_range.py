"""Choosing for a graph with dynamic sizes, together with the sizes that it serves.

Memory is taken to grow with every size, so a choice that fits at the top of a range
fits throughout it. A scale multiplies the product of the sizes that may vary.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..graph.sizes import Sizes
from ..policy.peak import PeakChoice


SMALLEST_SCALE, LARGEST_SCALE = 2**-6, 2**10
# This finds a scale in that span to about 2%.
_HALVINGS = 9
# PyTorch gives sizes of 0 and 1 graphs of their own.
_SMALLEST_SIZE = 2


class Varying(NamedTuple):
    traced: int
    most: float  # that PyTorch's own guards admit


class SizeRange(NamedTuple):
    most: dict[Any, int]  # for each symbol; empty if no size is too large
    product_above: int  # smaller sizes are better served by the default plan


class SizeSearch(NamedTuple):
    varying: Mapping[Any, Varying]
    fixed: Mapping[Any, int]  # symbols to plan at these values, whatever the scale
    choose: Callable[[Sizes], PeakChoice]
    simulated_peak: Callable[
        [PeakChoice | None, Sizes], int
    ]  # None is the default plan

    def choice_and_range(
        self, limit: int, default_limit: int, headroom: float
    ) -> tuple[PeakChoice, SizeRange]:
        """Serve all sizes at which the default plan fits, or else up to ``headroom``.

        Where the limit allows less, serve the sizes that it allows. If it is out of
        reach even at the traced sizes, the range has no top.
        """
        free_until = self._largest_scale(None, default_limit)
        is_last = headroom >= LARGEST_SCALE
        scale = free_until if free_until >= 1 and not is_last else headroom
        choice = self.choose(self._at(scale))
        if choice.peak > limit:
            simulated = self.simulated_peak(choice, self._at(scale))
            reach = self._largest_scale(choice, limit * simulated // choice.peak)
            for smaller in sorted(
                {max(min(reach, scale), 1), 1} - {scale}, reverse=True
            ):
                scale, choice = smaller, self.choose(self._at(smaller))
                if choice.peak <= limit:
                    break
        most = self._values(scale) if choice.peak <= limit else {}
        has_floor = 0 < free_until < 1 and not is_last
        floor = math.prod(self._values(free_until).values()) if has_floor else 0
        return choice, SizeRange(most, floor)

    def _largest_scale(self, choice: PeakChoice | None, limit: int) -> float:
        """Return 0 if there is none."""

        def fits(scale: float) -> bool:
            return self.simulated_peak(choice, self._at(scale)) <= limit

        if fits(1):
            low, high = 1.0, float(LARGEST_SCALE)
        elif fits(SMALLEST_SCALE):
            low, high = SMALLEST_SCALE, 1.0
        else:
            return 0
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low

    def _values(self, scale: float) -> dict[Any, int]:
        each = scale ** (1 / len(self.varying))
        return {
            symbol: int(min(max(size.traced * each, _SMALLEST_SIZE), size.most))
            for symbol, size in self.varying.items()
        }

    def _at(self, scale: float) -> Sizes:
        return Sizes({**self.fixed, **self._values(scale)})
