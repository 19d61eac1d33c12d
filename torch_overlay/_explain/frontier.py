"""What ``explain()`` returns."""

import json
import os
import re
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from .._report.text import format_bytes, format_table


_MODULES_SHOWN = 5


@dataclass(frozen=True)
class SavedTensor:
    module: str
    op: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class FrontierPoint:
    """One plan. Sizes are in bytes."""

    peak: int
    recomputed: float  # as a fraction of the forward's FLOPs
    saved: tuple[SavedTensor, ...]  # largest first
    memory: tuple[int, ...]  # held while each op of the step runs
    backward_begins: int  # an index into memory


@dataclass(frozen=True, repr=False)
class Frontier:
    """Plans from the lowest peak to PyTorch's default plan."""

    points: tuple[FrontierPoint, ...]

    def __repr__(self) -> str:
        rows = [
            [
                format_bytes(point.peak),
                f"{point.recomputed:.1%}",
                format_bytes(sum(tensor.bytes for tensor in point.saved)),
            ]
            for point in self.points
        ]
        rows[-1][-1] += "  (PyTorch's default)"
        return "\n\n".join(
            [
                format_table(["peak", "recomputed", "saved"], rows),
                _largest_saved("lowest plan saves", self.points[0]),
                _largest_saved("default plan saves", self.points[-1]),
            ]
        )

    def to_dict(self) -> dict[str, Any]:
        """Return everything as dicts, lists, strings and numbers."""
        return json.loads(json.dumps(asdict(self)))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of the frontier and of memory over a step."""
        from .plot import draw

        figure = draw(self)
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure


def _largest_saved(title: str, point: FrontierPoint) -> str:
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    for tensor in point.saved:
        # Like layers share a row.
        key = re.sub(r"\b\d+\b", "*", tensor.module), tensor.op
        sizes[key] += tensor.bytes
        counts[key] += 1
    rows = [
        [*key, str(counts[key]), format_bytes(size)]
        for key, size in sizes.most_common(_MODULES_SHOWN)
    ]
    return format_table([title, "op", "tensors", "size"], rows)
