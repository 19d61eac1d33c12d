"""What ``what_fits()`` returns."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._report.text import format_bytes, format_table, typed_size


@dataclass(frozen=True)
class WayToTrain:
    """A size of 0 has no time. Times are over no recomputation at the same size."""

    peak: int  # the least bytes that the given batch and length need
    batch: int  # the largest at the given length
    batch_time: float | None
    length: int | None  # the longest at the given batch; None if inputs have none
    length_time: float | None
    length_seconds: float | None = None  # of a step on an H100, if it is for a GPU


@dataclass(frozen=True, repr=False)
class WhatFits:
    limit: int
    batch: int
    length: int | None
    ways: Mapping[str, WayToTrain]
    _typed: str  # the limit, for the line to paste
    _heading: str
    _notes: tuple[str, ...]
    # For each way, batches at the given length with their times.
    _curves: Callable[[], dict[str, list[tuple[int, float]]]] = field(compare=False)

    def __bool__(self) -> bool:
        return any(way.batch or way.length for way in self.ways.values())

    def __repr__(self) -> str:
        parts = [self._heading, "\n".join(self._notes)]
        if self:
            parts.insert(1, self._table())
            compiles = "compile=True, " * ("compile=True" in self.ways)
            parts.append(f'torch_overlay.apply({compiles}memory_limit="{self._typed}")')
        return "\n\n".join(parts)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of each way's time against the batch."""
        from .explain.plot import draw_ways

        figure = draw_ways(self._curves(), self.length, typed_size(self.limit))
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def _table(self) -> str:
        def pair(size: int | None, time: float | None) -> list[str]:
            return [f"{size:,}", f"{time:.2f}"] if size else ["none", ""]

        header = ["", f"peak at batch {self.batch}", "largest batch", "time"]
        if self.length is not None:
            header[1:3] = (
                f"peak at {self.batch} x {self.length}",
                f"batch x {self.length}",
            )
            header += [f"{self.batch} x length", "time"]
        if any(way.length_seconds for way in self.ways.values()):
            header.append("step on an H100")
        rows = [
            [
                name,
                format_bytes(way.peak),
                *pair(way.batch, way.batch_time),
                *pair(way.length, way.length_time),
                f"{way.length_seconds:,.2f} s" if way.length_seconds else "",
            ][: len(header)]
            for name, way in self.ways.items()
        ]
        return format_table(header, rows)
