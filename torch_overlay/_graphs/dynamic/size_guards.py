"""Making Dynamo and the compile caches keep a plan to the sizes it was made for."""

import math
from typing import Any

import torch
from torch import SymInt
from torch._guards import CompileContext
from torch.fx.experimental.symbolic_shapes import free_symbols, StrictMinMaxConstraint

from ..graph.joint import JointGraph
from ..graph.nodes import tensors_of
from ..policy.setting import ranks_exchange_plans
from .size_range import LARGEST_SCALE, SizeRange, Varying


# By how often a frame has been compiled. A narrow range recomputes less, but a frame
# that keeps outgrowing its ranges must not reach Dynamo's limit, and so run unplanned.
_HEADROOMS = (1.25, 1.25, 1.5, 2, 3)
# Compiles kept in reserve: for the widest range, for sizes that no plan fits, and for
# evaluation.
_COMPILES_KEPT = 3


class DynamicSizes:
    """The symbols in a graph's shapes, by whether we may guard on them."""

    def __init__(self, joint: JointGraph) -> None:
        tensors = (t for node in joint.graph.nodes for t in tensors_of(node))
        shapes = [t.shape for t in tensors if t._has_symbolic_sizes_strides]
        in_shapes = set(free_symbols(shapes))
        given = [node.meta.get("val") for node in joint.inputs]
        given += [size for n in joint.inputs for t in tensors_of(n) for size in t.shape]
        self._sizes = {
            size.node.expr: size
            for size in given
            if isinstance(size, SymInt)
            and size.node.expr in in_shapes
            and size.node.hint
        }
        self.varying: dict[Any, Varying] = {}
        self.fixed: dict[Any, int] = {}
        # Those that we can neither guard on nor plan for at their largest.
        self.unbounded: list[Any] = []
        for symbol, size in self._sizes.items():
            most = float(size.node.shape_env.bound_sympy(symbol).upper)
            if _may_guard(size):
                self.varying[symbol] = Varying(int(size.node.hint), most)
            elif most < 2**31:
                self.fixed[symbol] = int(most)
            else:
                self.unbounded.append(symbol)

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __contains__(self, symbol: Any) -> bool:
        return symbol in self._sizes

    def keep_to(self, sizes: SizeRange) -> None:
        """Guard the compile with this range, by comparing the sizes with it."""
        for symbol, most in sizes.most.items():
            bool(self._sizes[symbol] <= most)
        if sizes.product_above:
            bool(math.prod(self._sizes[s] for s in self.varying) > sizes.product_above)

    def name_of(self, symbol: Any) -> str:
        return text_of(self._sizes[symbol].node.shape_env.var_to_sources[symbol][0])


def text_of(source: Any) -> str:
    """Return the code for one of Dynamo's sources. Before 2.10 it is a method."""
    return source.name() if callable(source.name) else source.name


def headroom() -> float:
    compile_id = CompileContext.current_compile_id()
    earlier = (compile_id and compile_id.frame_compile_id) or 0
    if earlier >= torch._dynamo.config.cache_size_limit - _COMPILES_KEPT:
        return LARGEST_SCALE
    return _HEADROOMS[min(earlier, len(_HEADROOMS) - 1)]


def _may_guard(size: SymInt) -> bool:
    # Ranks that exchange their choices hang if only some of them compile again.
    if ranks_exchange_plans():
        return False
    # Dynamo refuses a guard that narrows a range which the user declared.
    for tracked in size.node.shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for constraint, other in zip(constraints, getattr(tracked.fake, "shape", ())):
            is_declared = isinstance(constraint, StrictMinMaxConstraint)
            if (
                is_declared
                and isinstance(other, SymInt)
                and other.node.expr == size.node.expr
            ):
                return False
    return True
