"""Inductor's kernels: interpreted if all tensors have values, or else compiled."""

import math
from collections.abc import Callable
from typing import Any

from triton import Config, next_power_of_2
from triton.language import TRITON_MAX_TENSOR_NUMEL

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from . import counts
from .runtime import has_all_values
from .triton_values import charge, launch_interpreted


_TILED_GRIDS = ("Grid1D", "Grid2D", "Grid2DWithYZOverflow")


def install() -> None:
    compile_kernel, run_compiled = AsyncCompile.triton, CachingAutotuner.run
    repeat = benchmarker.benchmark_gpu

    def load(compiler: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        if has_all_values():
            return getattr(PyCodeCache.load(source), name)
        return compile_kernel(compiler, name, source, *args, **kwargs)

    def run(tuner: Any, *args: Any, **kwargs: Any) -> None:
        if has_all_values():
            _interpret(tuner, args)
        else:
            run_compiled(tuner, *args, **kwargs)
        charge(args)

    def benchmark(work: Callable[[], object], *args: Any, **kwargs: Any) -> float:
        """A kernel's time is the same in each run, and its values are slow."""
        if not has_all_values():
            return repeat(work, *args, **kwargs)
        before = counts()
        work()
        return 1e3 * (counts() - before).busy

    AsyncCompile.triton, CachingAutotuner.run = load, run  # type: ignore[method-assign, assignment]
    benchmarker.benchmark_gpu = benchmark  # type: ignore[method-assign, assignment]


def _interpret(tuner: Any, args: Any) -> None:
    kernel, constants = tuner.fn, tuner.triton_meta["constants"]
    named = dict(zip((p.name for p in kernel.params if not p.is_constexpr), args))
    blocks = dict(tuner.configs[0].kwargs)
    if tuner.inductor_meta["grid_type"] in _TILED_GRIDS:
        _enlarge(blocks, named, kernel.src, tuner.size_hints)
    _, grid = tuner._interpret_args_grid(args, Config(blocks))
    known = constants | named | blocks
    launch_interpreted(kernel, grid, {name: known[name] for name in kernel.arg_names})


def _enlarge(blocks: dict[str, int], named: Any, source: str, hints: Any) -> None:
    """The interpreter takes about as long for a large block as for a small one."""
    reduced = [size for axis, size in hints.items() if axis.startswith("r")]
    for axis in "xy":
        if (name := f"{axis.upper()}BLOCK") in blocks:
            count = named[f"{axis}numel"]
            is_masked = f"{axis}mask = {axis}index < {axis}numel" in source
            wanted = next_power_of_2(count) if is_masked else count & -count
            others = [v for k, v in blocks.items() if k in ("XBLOCK", "YBLOCK")]
            size = math.prod([*others, *reduced]) // blocks[name]
            blocks[name] = max(min(wanted, TRITON_MAX_TENSOR_NUMEL // size), 1)
