"""Whether a training step fits a device."""

from dataclasses import dataclass
from typing import Any

from ..._report.text import format_bytes, format_table, typed_size


@dataclass(frozen=True, repr=False)
class Fit:
    """Sizes are in bytes."""

    size: int
    point: (
        Any  # the FrontierPoint that fits with the least recomputation, or the lowest
    )
    weight_bytes: int
    optimizer_bytes: int
    update_peak: int  # the gradients and the optimizer's temporaries

    @property
    def total(self) -> int:
        return self._resting + max(self.point.peak, self.update_peak)

    @property
    def missing(self) -> int:
        return max(self.total - self.size, 0)

    @property
    def _resting(self) -> int:
        return self.weight_bytes + self.optimizer_bytes

    def __bool__(self) -> bool:
        return not self.missing

    def __repr__(self) -> str:
        size, peak = format_bytes(self.size), self.point.peak
        if self.missing:
            verdict = (
                f"It does not fit in {size}: {format_bytes(self.missing)} is missing."
            )
        else:
            verdict = (
                f"It fits in {size}, recomputing {self.point.recomputed:.1%} of the "
                f'forward, with memory_limit="{typed_size(self.size)}".'
            )
        parts = {
            "weights and inputs": self.weight_bytes,
            "optimizer state": self.optimizer_bytes,
            "forward and backward": peak,
            "or, in turn, the update": self.update_peak,
            "total": self.total,
        }
        rows = [[name, format_bytes(count)] for name, count in parts.items()]
        return f"{verdict}\n{format_table(rows[0], rows[1:])}"
