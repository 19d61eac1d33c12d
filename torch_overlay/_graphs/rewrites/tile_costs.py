"""The bytes and the time that a program takes when it runs in tiles."""

import math
from collections.abc import Set

from torch import fx

from ..costs.fusion import fused_among
from ..costs.timing import overhead_time
from .program import function_named, last_reads, Program, ROWS
from .tile_kernels import even_tiles, summing_dtype


class TileCosts:
    """Of one program, for any size of tile."""

    def __init__(self, program: Program, on_gpu: bool, inductor: bool) -> None:
        self._program, self._on_gpu = program, on_gpu
        self._totals = [result for result in program.results if result.kind != "rows"]
        fused = _fused_steps(program) if inductor and on_gpu else set()
        self._launches = len(program.results) + sum(
            step.row_bytes > 0 and index not in fused
            for index, step in enumerate(program.steps)
        )
        self._row_bytes = _most_live(program, fused)
        if not (inductor and on_gpu):
            # Some of PyTorch's kernels copy an operand, and so does Inductor's C++.
            self._row_bytes += max(step.row_bytes for step in program.steps)
        if not on_gpu:
            self._row_bytes += program.widening_per_row

    def tile_bytes(self, tile_rows: int) -> int:
        return tile_rows * self._row_bytes

    def scratch(self, rows: int, tile_rows: int) -> int:
        """Return the most that the op holds beyond its operands and results."""
        tiles = len(even_tiles(rows, tile_rows))
        looping, wide = self.tile_bytes(min(rows, tile_rows)), 0
        for result in self._totals:
            size = math.prod(result.shape)
            # The CPU multiplies in fp32, whatever it adds up in.
            held = summing_dtype(result.dtype)
            if self._on_gpu:
                held = result.total_dtype(tiles, True)
            if held != result.dtype:
                wide += size * held.itemsize
                if self._on_gpu and result.kind == "product":
                    # Until it is rounded, its room holds at most a block of a product.
                    looping -= size * result.dtype.itemsize * 3 // 4
            elif result.kind == "sum":
                looping += size * result.dtype.itemsize
        return wide + max(looping, 0)

    def extra_time(self, rows: int, tile_rows: int) -> int:
        """Each further tile starts kernels, and passes over weights and totals."""
        tiles = len(even_tiles(rows, tile_rows))
        moved = self._program.weight_bytes + sum(
            2 * math.prod(each.shape) * each.total_dtype(tiles, self._on_gpu).itemsize
            for each in self._totals
        )
        return max(tiles - 1, 0) * overhead_time(self._launches, moved, self._on_gpu)


def _fused_steps(program: Program) -> set[int]:
    """Return the steps whose results Inductor computes inside their readers."""
    graph = fx.Graph()
    nodes = [graph.placeholder(f"input_{n}") for n in range(len(program.is_tiled))]
    for step in program.steps:
        read = tuple(nodes[value.number] for value in step.reads if value != ROWS)
        nodes.append(graph.call_function(function_named(step.op), read))
    graph.output([nodes[value.number] for value in program.wanted])
    steps = nodes[len(program.is_tiled) :]
    fused = fused_among(steps, lambda _: True)
    return {index for index, node in enumerate(steps) if node in fused}


def _most_live(program: Program, fused: Set[int]) -> int:
    """A step with no bytes of its own keeps its operands alive, as a view does."""
    held: dict[int, set[int]] = {}
    most, first, steps = 0, len(program.is_tiled), program.steps
    for index, dying in enumerate(last_reads(steps, program.wanted)):
        if steps[index].row_bytes and index not in fused:
            held[first + index] = {index}
        else:
            viewed = (held.get(value.number, set()) for value in steps[index].reads)
            held[first + index] = set().union(*viewed)
        live = set().union(*held.values())
        most = max(most, sum(steps[each].row_bytes for each in live))
        for each in dying:
            held.pop(each, None)
    return most
