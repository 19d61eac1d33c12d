"""Showing that each of a launch's programs works on one row, and all in the same way.

The program's number may only move pointers, each by a fixed step. No row's values may
decide an address, a mask or a branch. So all programs touch the same offsets, and
since the first and the last stay within a tensor of one step for each, all stay within
their own step. Fewer programs on a slice of those rows then give the same bits.
"""

import ast
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

from .kernel_access import access_of
from .kernel_walk import name_of, Walk


# They return their first argument, as far as an address is concerned.
_CASTS = ("to", "cast", "multiple_of", "max_contiguous")


class _MayMixRows(Exception):
    pass


@dataclass(frozen=True)
class _Term:
    """``pointer + step * program_id(0)``, plus anything else."""

    pointer: str = ""
    step: int = 0
    number: int | None = None  # its whole value, if that is a known integer
    is_data: bool = False  # it depends on a row's values

    def __or__(self, other: "_Term") -> "_Term":
        if (self.pointer, self.step) != (other.pointer, other.step):
            raise _MayMixRows
        number = self.number if self.number == other.number else None
        return replace(self, number=number, is_data=self.is_data or other.is_data)


def row_steps(
    kernel: Any, pointers: Set[str], constants: Mapping[str, Any]
) -> dict[str, int] | None:
    """Return how many elements each pointer moves for a program, if that is shown."""
    access = access_of(kernel)
    if not access.is_known or access.has_atomics or access.multiplies:
        return None
    named = {name: _constant(value) for name, value in constants.items()}
    named |= {name: _Term(name) for name in pointers}
    try:
        (walk := _RowWalk()).run(kernel.fn, kernel.src, [], named)
    except _MayMixRows:
        return None
    steps = dict.fromkeys(pointers, 0) | walk.steps
    return steps if all(steps[each] for each in access.written & pointers) else None


class _RowWalk(Walk[_Term]):
    plain = _Term()

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}

    def lose_track(self) -> None:
        raise _MayMixRows

    def decides(self, value: _Term) -> _Term:
        if _mixed([value]).is_data:
            raise _MayMixRows
        return self.plain

    def computed(self, node: ast.AST, parts: list[_Term]) -> _Term:
        if isinstance(node, ast.Constant):
            return _constant(node.value)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return _sum(*parts)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return _product(*parts)
        if isinstance(node, ast.Subscript):
            return _sum(replace(parts[0], number=None), _mixed(parts[1:]))
        if isinstance(node, ast.Compare) and isinstance(
            node.ops[0], ast.Is | ast.IsNot
        ):
            return self.plain
        return _mixed(parts)

    def called(
        self, node: ast.Call, callee: Any, args: list[_Term], named: dict[Any, _Term]
    ) -> _Term:
        name, given = name_of(node, callee), [*args, *named.values()]
        if name in ("program_id", "num_programs"):
            if given[0].number:
                return self.plain
            if name == "num_programs" or given[0].number is None:
                raise _MayMixRows
            return _Term(step=1)
        if name in _CASTS and args:
            return args[0]
        if name not in ("load", "store") or not args:
            return _mixed(given)
        address, place = args[0], 1 if name == "load" else 2
        masks = [*args[place : place + 1], named.get("mask", self.plain)]
        self.decides(_mixed([_Term(is_data=address.is_data), *masks]))
        # One with no pointer is made from None, in a branch that is not taken.
        if address.pointer and (
            self.steps.setdefault(address.pointer, address.step) != address.step
        ):
            raise _MayMixRows
        return _mixed([_Term(is_data=bool(address.step)), *given[1:]])


def _constant(value: Any) -> _Term:
    return _Term(number=value if type(value) is int else None)


def _mixed(parts: Iterable[_Term]) -> _Term:
    """Return the result of any other function, which must not see a row's place."""
    found = _Term()
    for each in parts:
        found |= each
    return found


def _sum(a: _Term, b: _Term) -> _Term:
    if a.pointer and b.pointer:
        raise _MayMixRows
    number = None if a.number is None or b.number is None else a.number + b.number
    return _Term(
        a.pointer or b.pointer, a.step + b.step, number, a.is_data or b.is_data
    )


def _product(a: _Term, b: _Term) -> _Term:
    term, factor = (a, b.number) if b.number is not None else (b, a.number)
    if factor is None or term.pointer:
        return _mixed([a, b])
    number = None if term.number is None else term.number * factor
    return replace(term, step=term.step * factor, number=number)
