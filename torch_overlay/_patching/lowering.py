"""Running Inductor as far as its plan of allocations, and no further."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from .._state import Lowering, state


class _Lowered(BaseException):
    """Leaves Inductor before it compiles anything."""


def lower(
    module: fx.GraphModule,
    inputs: list[Any],
    donated: list[int] | None,
    on_lowered: Callable[[Any], None],
) -> None:
    # Imported here, since they take seconds and other backends do without them.
    from torch._inductor import compile_fx
    from torch._inductor.debug import DebugContext
    from torch._inductor.utils import BoxedBool

    token = state.lowering.set(Lowering(module, donated, on_lowered))
    try:
        with _disable_current_modes(), DebugContext():
            compile_fx.fx_codegen_and_compile(
                module,
                inputs,
                [],
                is_backward=donated is not None,
                cudagraphs=BoxedBool(False),
                static_input_idxs=(),
            )
    except _Lowered:
        pass
    finally:
        state.lowering.reset(token)


def donated_inputs(stock: Callable[[], list[int] | None]) -> list[int] | None:
    """PyTorch works these out only after the partitioner has returned."""
    lowering = state.lowering.get()
    return stock() if lowering is None else lowering.donated


def run(stock: Callable[..., Any], graph: Any, *args: Any) -> Any:
    result, lowering = stock(graph, *args), state.lowering.get()
    # Inductor lowers small graphs of its own along the way.
    if lowering is None or graph.module is not lowering.module:
        return result
    lowering.on_lowered(graph)
    raise _Lowered
