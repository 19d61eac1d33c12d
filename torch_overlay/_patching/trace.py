"""Keeping a graph that Dynamo has traced, to compile it again without Dynamo."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import fx, SymInt, Tensor
from torch._dynamo import convert_frame, utils
from torch._guards import compile_context, CompileContext, tracing, TracingContext
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._python_dispatch import _disable_current_modes

from .._graphs.prediction.footprint import Values


class Trace:
    """A copy of a Dynamo graph. It holds no real tensor but the graph's constants."""

    def __init__(
        self, backend: Callable[..., Any], module: fx.GraphModule, inputs: list[Any]
    ) -> None:
        """Copy the graph before the backend's first call, which may edit it."""
        context = TracingContext.get()
        self._backend, self._module = backend, _copy_of(module)
        self._mode: Any = context.fake_mode
        self._inputs = [self._fake(each, context) for each in inputs]
        self._id = CompileContext.current_compile_id()
        self._dynamos_guards: int | None = None

    @property
    def is_dynamic(self) -> bool:
        return bool(self._places())

    @property
    def module(self) -> fx.GraphModule:
        return self._module

    def traced_sizes(self) -> Values:
        """Return the dynamic sizes of the call that was traced."""
        sizes = self.size_reader()(self._inputs)
        return tuple((symbol, size.node.hint) for symbol, size in sizes)  # type: ignore[attr-defined]

    def compile(self) -> Any:
        """Compile the copy. Call it where the graph runs, for that autocast state."""
        shapes = self._mode.shape_env
        if self._dynamos_guards is None:
            self._dynamos_guards = len(shapes.guards)
        metrics = utils.get_metrics_context()
        modes = [_pop_mode() for _ in _get_current_function_mode_stack()]
        was_frozen, shapes.frozen, shapes.runtime_asserts_frozen = (
            shapes.frozen,
            False,
            False,
        )
        try:
            with (
                convert_frame.compile_lock,
                _disable_current_modes(),
                compile_context(CompileContext(self._id)),
                tracing(TracingContext(self._mode)),
                utils.chromium_event_timed("torch_overlay"),
                nullcontext() if metrics.in_progress() else metrics,
                utils.dynamo_timed("torch_overlay.compile_plan"),
            ):
                backend = convert_frame.preserve_global_state(self._backend)
                return backend(_copy_of(self._module), list(self._inputs))
        finally:
            shapes.frozen = was_frozen
            for mode in reversed(modes):
                _push_mode(mode)

    def size_reader(self) -> Callable[[Sequence[Any]], Values]:
        """Return a function from a call's arguments to the graph's dynamic sizes."""
        tensors = (each for each in self._inputs if isinstance(each, Tensor))
        in_shapes = set(free_symbols([each.shape for each in tensors]))
        places = [(s, *place) for s, place in self._places().items() if s in in_shapes]
        return functools.partial(_read, places) if places else lambda args: ()

    def further_guards(self) -> Callable[[Sequence[Any]], bool] | None:
        """Return a test of what later compiles assumed of the sizes, if anything.

        A compile may rely on what an earlier one assumed, so it has all their guards.
        """
        guards = [each.expr for each in self._mode.shape_env.guards]
        known = set(guards[: self._dynamos_guards])
        further = [each for each in guards if each not in known]
        symbols = {symbol for each in further for symbol in each.free_symbols}
        places = [
            (s, *place) for s, place in self._first_places.items() if s in symbols
        ]

        @functools.lru_cache(4096)
        def hold(values: Values) -> bool:
            results = [each.xreplace(dict(values)) for each in further]
            return all(not getattr(r, "free_symbols", ()) and r for r in results)

        return (lambda args: hold(_read(places, args))) if further else None

    def _places(self) -> dict[Any, tuple[int, int | None]]:
        """Return the argument, and its dimension, that gives each symbol its value."""
        places: dict[Any, tuple[int, int | None]] = {}
        for position, each in enumerate(self._inputs):
            sizes = (
                enumerate(each.shape) if isinstance(each, Tensor) else [(None, each)]
            )
            for dimension, size in sizes:
                if isinstance(size, SymInt) and size.node.expr.is_Symbol:
                    places.setdefault(size.node.expr, (position, dimension))
        # A later compile may fix a symbol, which its guard still names.
        self._first_places = places
        return places

    def _fake(self, value: Any, context: TracingContext) -> Any:
        if (
            not isinstance(value, Tensor)
            or getattr(value, "fake_mode", 0) is self._mode
        ):
            return value
        origin = context.tensor_to_context.get(value)
        source = getattr(origin, "tensor_source", None)
        with self._mode:
            return self._mode.from_tensor(value, symbolic_context=origin, source=source)


def _read(places: list[tuple[Any, int, int | None]], args: Sequence[Any]) -> Values:
    return tuple(
        [(s, args[i] if dim is None else args[i].shape[dim]) for s, i, dim in places]
    )


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """A deep copy would duplicate any weights that the module holds."""
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    for old, new in zip(module.graph.nodes, twin.graph.nodes):
        new.meta.pop("grapharg", None)  # it leads to the real argument
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source  # type: ignore[attr-defined]
    for name, value in vars(module).items():
        vars(twin).setdefault(name, value)
    twin.meta = dict(module.meta)
    twin._modules.update(
        (name, _copy_of(each) if isinstance(each, fx.GraphModule) else each)
        for name, each in module._modules.items()
    )
    return twin
