"""One op that runs a program over all rows, a tile at a time.

Unrolled tiles would lengthen the compile, and Inductor would fuse them back together.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import arithmetic
from .program import parse, Program, Result
from .tile_kernels import (
    add_product,
    CompiledTile,
    even_tiles,
    summing_dtype,
    TileFunction,
)


NAME = "torch_overlay::run_in_tiles"
# In the metadata of a loop that a plan may run again.
FLOPS = "flops_in_tiles"


@torch.library.custom_op(
    NAME, mutates_args=(), schema="(Tensor[] inputs, str text) -> Tensor[]"
)
def _run(inputs: list[Tensor], text: str) -> list[Tensor]:
    program = parse(text)
    first = inputs[program.is_tiled.index(True)]
    tiles = even_tiles(first.shape[0], program.tile_rows)
    totals = [_total_for(result, first, len(tiles)) for result in program.results]
    run = _compiled(text) if program.compiles else program.run_tile
    with torch._C._DisableAutocast():
        for rows in tiles:
            _add_tile(program, run(*_tile_of(program, inputs, rows)), totals, rows)
    # One at a time, so that each wide total is freed as it is rounded.
    return [totals.pop(0).to(result.dtype) for result in program.results]


@_run.register_fake
def _shapes(inputs: list[Tensor], text: str) -> list[Tensor]:
    program = parse(text)
    first = inputs[program.is_tiled.index(True)]
    return [
        first.new_empty(_shape_of(r, first), dtype=r.dtype) for r in program.results
    ]


OP = torch.ops.torch_overlay.run_in_tiles.default


@torch.library.impl(NAME, "Batched")
def _run_batched(inputs: list[Tensor], text: str) -> list[Tensor]:
    """Under ``is_grads_batched``, where nothing may be written into a plain tensor."""
    program = parse(text)
    first = inputs[program.is_tiled.index(True)]
    pieces: list[list[Tensor]] = [[] for _ in program.results]
    with torch._C._DisableAutocast():
        for rows in even_tiles(first.shape[0], program.tile_rows):
            values = iter(program.run_tile(*_tile_of(program, inputs, rows)))
            for result, kept in zip(program.results, pieces):
                part = next(values)
                if result.kind == "product":
                    part = part.movedim(0, -1) @ next(values).movedim(0, -2)
                    part = part.to(summing_dtype(result.dtype))
                is_added = kept and result.kind != "rows"
                kept.append(kept.pop() + part if is_added else part)
    return [
        torch.cat(kept).view(_shape_of(result, first)).to(result.dtype)
        for result, kept in zip(program.results, pieces)
    ]


def _shape_of(result: Result, first: Tensor) -> list[Any]:
    return [first.shape[0], *result.shape] if result.kind == "rows" else [*result.shape]


def _total_for(result: Result, first: Tensor, tiles: int) -> Tensor:
    make = first.new_empty if result.kind == "rows" else first.new_zeros
    dtype = result.total_dtype(tiles, arithmetic.of(first.device).is_gpu)
    return make(_shape_of(result, first), dtype=dtype)


def _tile_of(program: Program, inputs: Sequence[Tensor], rows: slice) -> list[Tensor]:
    return [
        each[rows].contiguous() if is_tiled else each
        for each, is_tiled in zip(inputs, program.is_tiled)
    ]


def _add_tile(
    program: Program, parts: Sequence[Tensor], totals: Sequence[Tensor], rows: slice
) -> None:
    values = iter(parts)
    for result, total in zip(program.results, totals):
        part = next(values)
        if result.kind == "rows":
            total[rows] = part
        elif result.kind == "sum":
            total += part.view_as(total)
        else:
            add_product(total, part.movedim(0, -1), next(values).movedim(0, -2))


@functools.lru_cache(256)
def _compiled(text: str) -> TileFunction:
    program = parse(text)
    return CompiledTile(program.run_tile, program.is_tiled)
