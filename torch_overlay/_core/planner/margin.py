"""Room kept for a compiler that departs from the simulated order."""

from typing import NamedTuple


class Margin(NamedTuple):
    """A percentage of the peak plus fixed bytes, in all at most another percentage."""

    percent: int = 0
    fixed_bytes: int = 0
    most_percent: int = 0

    def added_to(self, peak: int) -> int:
        return min(
            peak * (100 + self.percent) // 100 + self.fixed_bytes,
            peak * (100 + self.most_percent) // 100,
        )

    def taken_from(self, limit: int) -> int:
        """Return a peak that stays within ``limit`` when the margin is added to it."""
        return max(
            ((limit - self.fixed_bytes + 1) * 100 - 1) // (100 + self.percent),
            ((limit + 1) * 100 - 1) // (100 + self.most_percent),
        )
