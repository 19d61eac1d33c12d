"""What ``explain()`` returns."""

import json
import os
import re
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from ..._options import parse_bytes
from ..._report.text import format_bytes, format_table
from .fit import Fit


_MODULES_SHOWN = 5


@dataclass(frozen=True)
class HeldTensor:
    module: str
    op: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class TracedWeight:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class FrontierPoint:
    """One plan. Sizes are in bytes."""

    peak: int
    recomputed: float  # as a fraction of the forward's FLOPs
    saved: tuple[HeldTensor, ...]  # largest first
    memory: tuple[int, ...]  # held while each op of the step runs
    backward_begins: int  # an index into memory
    at_peak: tuple[HeldTensor, ...]  # their sizes add up to the peak
    is_tiled: bool = False


@dataclass(frozen=True, repr=False)
class Frontier:
    """Plans from the lowest peak to PyTorch's default plan."""

    points: tuple[FrontierPoint, ...]
    device: str
    backend: str
    autocast: str | None
    weight_bytes: int  # of all that the step reads, its inputs too
    trained: tuple[TracedWeight, ...]
    tiling: str = ""  # what the lowest plan tiles, or why not

    def __repr__(self) -> str:
        rows = [
            [
                format_bytes(point.peak),
                f"{point.recomputed:.1%}",
                format_bytes(sum(tensor.bytes for tensor in point.saved))
                + ("  (tiled)" if point.is_tiled else ""),
            ]
            for point in self.points
        ]
        rows[-1][-1] += "  (PyTorch's default)"
        lowest, default = self.points[0], self.points[-1]
        autocast = f", with autocast to {self.autocast}" if self.autocast else ""
        return "\n\n".join(
            [
                f"Modelled for {self.device} under {self.backend}{autocast}. Weights "
                f"and inputs take {format_bytes(self.weight_bytes)} beside the peak.",
                format_table(["peak", "recomputed", "saved"], rows),
                *([f"In the lowest plan, {self.tiling}."] if self.tiling else []),
                _largest("lowest plan saves", lowest.saved),
                _largest("live at its peak", lowest.at_peak),
                _largest("default plan saves", default.saved),
                _largest("live at its peak", default.at_peak),
            ]
        )

    def fit(self, size: float | str, optimizer: Any = "AdamW") -> Fit:
        """Return the best plan for a device of this size, or how much is missing.

        ``optimizer`` is a name in ``torch.optim``, an optimizer, or a function from
        parameters to one.
        """
        from .optimizers import optimizer_bytes

        size = parse_bytes(size, "size")
        state, update_peak = optimizer_bytes(
            optimizer, self.trained, self.device != "cpu"
        )
        fits = [
            Fit(size, p, self.weight_bytes, state, update_peak) for p in self.points
        ]
        return min(
            fits, key=lambda fit: (fit.missing, fit.point.recomputed, -fit.point.peak)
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


def _largest(title: str, tensors: tuple[HeldTensor, ...]) -> str:
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    for tensor in tensors:
        # Like layers share a row.
        key = re.sub(r"\b\d+\b", "*", tensor.module), tensor.op
        sizes[key] += tensor.bytes
        counts[key] += 1
    rows = [
        [*key, str(counts[key]), format_bytes(size)]
        for key, size in sizes.most_common(_MODULES_SHOWN)
    ]
    return format_table([title, "op", "tensors", "size"], rows)
