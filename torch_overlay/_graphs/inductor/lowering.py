"""Running Inductor as far as its plan of allocations, and no further."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx
from torch.utils._python_dispatch import _disable_current_modes


# The overlay and a patched PyTorch may each have this module, so each has its own key.
_REQUEST = __name__


class _Request(NamedTuple):
    module: weakref.ref[fx.GraphModule]  # a copy of it has the metadata too
    donated: list[int] | None
    on_lowered: Callable[[Any], None]


class _Lowered(BaseException):
    """Leaves Inductor before it compiles anything."""


def lower(
    module: fx.GraphModule,
    inputs: list[Any],
    donated: list[int] | None,
    on_lowered: Callable[[Any], None],
) -> None:
    """Lower a half as Inductor would, and show the ``GraphLowering``.

    ``donated`` lists the inputs that a backward may overwrite; a forward has None.
    """
    # Imported here, since they take seconds and other backends do without them.
    from torch._inductor import compile_fx
    from torch._inductor.debug import DebugContext
    from torch._inductor.utils import BoxedBool

    module.meta[_REQUEST] = _Request(weakref.ref(module), donated, on_lowered)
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
        del module.meta[_REQUEST]


def run(interpret: Callable[..., Any], graph: Any, *args: Any) -> Any:
    """Stands around ``GraphLowering.run``, and ends a dry run there."""
    request = graph.module.meta.get(_REQUEST)
    if request is None or request.module() is not graph.module:
        return interpret(*args)
    # PyTorch works these out only after the partitioner has returned.
    graph.bw_donated_idxs = request.donated
    interpret(*args)
    request.on_lowered(graph)
    raise _Lowered
