"""One op that runs a program over all rows, a tile at a time.

Unrolled tiles would lengthen the compile, and Inductor would fuse them back together.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from .program import parse, Program, Result


NAME = "row_tiles::run"

# The CPU holds a half-precision product in fp32 too, to multiply and to add it. Both
# copies of one such block fit in the room that is counted for the rounded total.
_CPU_BLOCKS = 4


@torch.library.custom_op(
    NAME, mutates_args=(), schema="(Tensor[] inputs, str text) -> Tensor[]"
)
def _run(inputs: list[Tensor], text: str) -> list[Tensor]:
    program = parse(text)
    first = inputs[program.is_tiled.index(True)]
    totals = [_total_for(result, first) for result in program.results]
    with torch._C._DisableAutocast():
        for start in range(0, first.shape[0], program.tile_rows):
            _add_tile(text, inputs, totals, slice(start, start + program.tile_rows))
    # One at a time, so that each wide total is freed as it is rounded.
    return [totals.pop(0).to(result.dtype) for result in program.results]


@_run.register_fake
def _shapes(inputs: list[Tensor], text: str) -> list[Tensor]:
    program = parse(text)
    first = inputs[program.is_tiled.index(True)]
    return [
        first.new_empty(_shape_of(r, first), dtype=r.dtype) for r in program.results
    ]


OP = torch.ops.row_tiles.run.default


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    )


def _shape_of(result: Result, first: Tensor) -> list[Any]:
    return [first.shape[0]] * (result.kind == "rows") + list(result.shape)


def _total_for(result: Result, first: Tensor) -> Tensor:
    if result.kind == "rows":
        return first.new_empty(_shape_of(result, first), dtype=result.dtype)
    return first.new_zeros(result.shape, dtype=summing_dtype(result.dtype))


def _add_tile(
    text: str, inputs: Sequence[Tensor], totals: Sequence[Tensor], rows: slice
) -> None:
    program = parse(text)
    tile = [
        each[rows].contiguous() if is_tiled else each
        for each, is_tiled in zip(inputs, program.is_tiled)
    ]
    values = iter(_runner(text, program, tile)(*tile))
    for result, total in zip(program.results, totals):
        part = next(values)
        if result.kind == "rows":
            total[rows] = part
        elif result.kind == "sum":
            total += part.view_as(total)
        else:
            _add_product(total, part.t(), next(values))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        torch.addmm(total, left, right, out=total)
        return
    blocks = _CPU_BLOCKS if total.is_cpu else 1
    for block, rows in zip(total.chunk(blocks), left.chunk(blocks)):
        block += rows @ right


def _runner(text: str, program: Program, tile: list[Tensor]) -> Callable[..., Any]:
    """A shorter last tile runs op by op, so no other size is ever compiled."""
    is_full = tile[program.is_tiled.index(True)].shape[0] == program.tile_rows
    if not (program.compiles and is_full):
        return program.run_tile
    known = _compiled(text)
    layouts = tuple((each.shape, each.stride(), each.device) for each in tile)
    if layouts not in known:
        known[layouts] = _compile(program, tile)
    return known[layouts]


@functools.lru_cache(256)
def _compiled(text: str) -> dict[Any, Callable[..., Any]]:
    return {}


def _compile(program: Program, tile: list[Tensor]) -> Callable[..., Any]:
    # Imported here, since it takes seconds and other backends do without it.
    from torch._inductor import compile

    try:
        with torch.no_grad():
            examples: list[Any] = [each.detach() for each in tile]
            module = make_fx(lambda *a: program.run_tile(*a), tracing_mode="fake")(
                *examples
            )
            return compile(module, examples, {"triton.cudagraphs": False})
    except Exception as error:
        message = f"tiles run op by op, since Inductor failed on them: {error!r:.300}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return program.run_tile
