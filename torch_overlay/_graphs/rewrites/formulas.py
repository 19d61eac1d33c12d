"""Comparing a graph's sizes as formulas, which adds no guard on them."""

import math
from collections.abc import Iterable
from typing import Any

from torch import fx, SymInt


def formula(size: Any) -> Any:
    """Return an int or a sympy expression, for a size or for the node that holds it."""
    size = size.meta["val"] if isinstance(size, fx.Node) else size
    size = size.node.expr if isinstance(size, SymInt) else size
    return int(size) if getattr(size, "is_Integer", False) else size


def shape_of(node: fx.Node) -> list[Any]:
    return list(map(formula, node.meta["val"].shape))


def product(sizes: Iterable[Any]) -> Any:
    return formula(math.prod(sizes))


class Equality:
    """Says whether two sizes, or tuples of them, are equal at every call."""

    def __init__(self, shape_env: Any) -> None:
        # Labels have symbols of their own, which only a guard ties to the rows.
        self._zeros: set[Any] = {0}
        for guard in shape_env.guards if shape_env else ():
            if getattr(equation := shape_env.replace(guard.expr), "is_Equality", False):
                difference = (equation.lhs - equation.rhs).expand()
                self._zeros |= {difference, -difference}

    def __call__(self, first: Any, second: Any) -> bool:
        if isinstance(first, (list, tuple)):
            return len(first) == len(second) and all(map(self, first, second))
        difference = first - second
        if isinstance(difference, int):
            return difference == 0
        return difference.expand() in self._zeros
