"""What every loop over tiles of rows shares: their size, their totals, their code."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import tracing, TracingContext
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
)

from . import arithmetic


# A total in half precision is rounded once for each tile. Up to this many, that adds
# about as much error as the rounding of the tiles' own operands.
MOST_ROUNDINGS = 8
# The CPU holds a half-precision product in fp32 too, to multiply and to add it. Both
# copies of one such block fit in the room that is counted for the rounded total.
_CPU_BLOCKS = 4
# A GPU's matmul works on blocks of this many rows.
_ROW_BLOCK = 128

TileFunction = Callable[..., Sequence[Tensor]]


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    )


def product_dtype(dtype: torch.dtype, tiles: int, on_gpu: bool) -> torch.dtype:
    """Return the type in which the tiles' shares of a product are added up."""
    is_few = tiles == 1 or (on_gpu and tiles <= MOST_ROUNDINGS)
    return dtype if is_few else summing_dtype(dtype)


def even_tiles(rows: int, most_rows: int) -> list[slice]:
    """Return the fewest tiles of at most ``most_rows``, of about the same size."""
    size = math.ceil(rows / max(math.ceil(rows / most_rows), 1))
    size = max(min(size + -size % _ROW_BLOCK, most_rows), 1)
    return [slice(start, start + size) for start in range(0, rows, size)]


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add ``left @ right``, with no temporary of the total's size."""
    if total.dim() == 3 and left.dtype == total.dtype:
        torch.baddbmm(total, left, right, out=total)
    elif total.dim() == 3:
        for each in zip(total, left, right):
            add_product(*each)
    elif left.dtype == total.dtype:
        torch.addmm(total, left, right, out=total)
    elif arithmetic.of(total.device).widens_products:
        torch.ops.aten.addmm.dtype_out(total, left, right, total.dtype, out=total)
    else:
        for block, rows in zip(total.chunk(_CPU_BLOCKS), left.chunk(_CPU_BLOCKS)):
            block += rows @ right


class CompiledTile:
    """A function of one tile, which Inductor compiles for any number of rows."""

    def __init__(self, function: TileFunction, is_tiled: Sequence[bool]) -> None:
        self._function, self._is_tiled = function, is_tiled
        # By the inputs' layouts: the code, with a test of the rows that it serves.
        self._known: dict[Any, list[tuple[Callable[[int], bool], TileFunction]]] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        rows = inputs[list(self._is_tiled).index(True)].shape[0]
        if rows < 2:  # PyTorch has no symbol for these sizes
            return self._function(*inputs)
        layouts = tuple(
            (each.shape[is_tiled:], each.stride(), each.dtype, each.device)
            for each, is_tiled in zip(inputs, self._is_tiled)
        )
        known = self._known.setdefault(layouts, [])
        code = next((code for serves, code in known if serves(rows)), None)
        if code is None:
            known.append(self._compile(inputs))
            code = known[-1][1]
        return code(*inputs)

    def _compile(
        self, inputs: Sequence[Tensor]
    ) -> tuple[Callable[[int], bool], TileFunction]:
        # Imported here, since it takes seconds and other backends do without it.
        from torch._inductor import compile

        shapes = ShapeEnv()
        mode = FakeTensorMode(shape_env=shapes)
        # Padding a matmul would copy its weight for every tile.
        options = {"triton.cudagraphs": False, "shape_padding": False}
        try:
            with torch.no_grad(), tracing(TracingContext(mode)):
                rows, fakes = self._fakes(mode, inputs)
                with mode:
                    module = make_fx(lambda *a: self._function(*a))(*fakes)
                code: Any = compile(module, fakes, options)
            guard = shapes.produce_guards_expression([rows])
        except Exception as error:
            words = f"tiles run op by op, since Inductor failed on them: {error!r:.300}"
            warnings.warn(words, RuntimeWarning, stacklevel=1)
            return lambda _: True, self._function

        @functools.cache
        def serves(count: int) -> bool:
            return not guard or shapes.evaluate_guards_expression(guard, [count])

        return serves, code

    def _fakes(
        self, mode: FakeTensorMode, inputs: Sequence[Tensor]
    ) -> tuple[Any, list[Any]]:
        count = inputs[list(self._is_tiled).index(True)].shape[0]
        context: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC])
        ruler = torch.empty(count, device="meta")
        rows = mode.from_tensor(ruler, symbolic_context=context).shape[0]
        with mode:
            return rows, [
                torch.empty_strided(
                    (rows, *each.shape[1:]) if is_tiled else each.shape,
                    each.stride(),
                    dtype=each.dtype,
                    device=each.device,
                )
                for each, is_tiled in zip(inputs, self._is_tiled)
            ]
