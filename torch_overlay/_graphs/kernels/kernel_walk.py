"""Walking a Triton kernel's source, with an abstract value for each name.

Both sides of every branch count, and ``|`` joins their values. So what is found holds
for all constants and configurations.
"""

import abc
import ast
import copy
import inspect
from collections.abc import Iterable
from typing import Any, cast, Generic, Protocol, TypeVar


class _Joins(Protocol):
    def __or__(self, other: Any, /) -> Any: ...


V = TypeVar("V", bound=_Joins)

_NOT_FOLLOWED = (ast.Lambda, ast.NamedExpr, ast.comprehension, ast.Starred)
_ABOUT_TYPES = ("dtype", "type", "shape", "numel")
WRITERS = ("store", "scatter", "atomic_")


def kernel_within(wrapper: Any) -> Any:
    """Look through autotuners and heuristics."""
    while not hasattr(wrapper, "src") and hasattr(wrapper, "fn"):
        wrapper = wrapper.fn
    return wrapper


class Walk(abc.ABC, Generic[V]):
    """A shallow copy of it walks each kernel that this one calls."""

    plain: V  # of what is computed from no parameter
    _callers: tuple[Any, ...] = ()

    @abc.abstractmethod
    def computed(self, node: ast.AST, parts: list[V]) -> V:
        """It gets any expression but a name or a call, and its children's values."""

    @abc.abstractmethod
    def called(
        self, node: ast.Call, callee: Any, args: list[V], named: dict[Any, V]
    ) -> V:
        """A method's owner comes first among ``args``, and its callee is None."""

    @abc.abstractmethod
    def lose_track(self) -> None: ...

    def decides(self, value: V) -> V:
        """It picks a branch, or bounds a loop."""
        return value

    def run(self, function: Any, source: str, args: list[V], named: dict[Any, V]) -> V:
        tree = cast(ast.FunctionDef, ast.parse(source).body[0])
        own, closure = tree.args, inspect.getclosurevars(function).nonlocals
        # With a pointer's type, an integer may be an address.
        if own.vararg or own.kwarg or "pointer_type" in source:
            self.lose_track()
        if function in self._callers:
            self.lose_track()
            return self.plain
        self._callers += (function,)
        self._globals = function.__globals__ | closure
        self._returned: dict[str, V] = {}
        parameters = [e.arg for e in (*own.posonlyargs, *own.args, *own.kwonlyargs)]
        names = dict.fromkeys(parameters, self.plain) | dict(zip(parameters, args))
        self._block(tree.body, names | named)
        return self._returned.get("", self.plain)

    def _block(self, body: Iterable[ast.stmt], names: dict[str, V]) -> dict[str, V]:
        for each in body:
            self._statement(each, names)
        return names

    def _statement(self, node: ast.stmt, names: dict[str, V]) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value, names)
        elif isinstance(node, ast.AnnAssign) and node.value:
            self._assign(node.target, node.value, names)
        elif isinstance(node, ast.AugAssign):
            self._assign(
                node.target, ast.BinOp(node.target, node.op, node.value), names
            )
        elif isinstance(node, ast.If):
            self.decides(self._value(node.test, names))
            taken = self._block(node.body, dict(names))
            _merge(taken, self._block(node.orelse, names))
        elif isinstance(node, ast.For | ast.While):
            self._loop(node, names)
        elif isinstance(node, ast.Return):
            _merge({"": self._value(node.value or node, names)}, self._returned)
        elif isinstance(node, ast.Expr | ast.Assert | ast.Pass):
            self._value(node, names)
        else:
            self.lose_track()

    def _assign(self, target: ast.expr, value: ast.expr, names: dict[str, V]) -> None:
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = list(zip(target.elts, value.elts))
        for each, found in [(t, self._value(v, names)) for t, v in pairs]:
            _bind(each, found, names)

    def _loop(self, node: ast.For | ast.While, names: dict[str, V]) -> None:
        before = None
        while names != before:
            before, inner = dict(names), dict(names)
            if isinstance(node, ast.For):
                _bind(node.target, self.decides(self._value(node.iter, inner)), inner)
            else:
                self.decides(self._value(node.test, inner))
            _merge(self._block([*node.body, *node.orelse], inner), names)

    def _value(self, node: ast.AST, names: dict[str, V]) -> V:
        if isinstance(node, ast.Name):
            return names.get(node.id, self.plain)
        if isinstance(node, ast.Call):
            return self._call(node, names)
        if isinstance(node, _NOT_FOLLOWED):
            self.lose_track()
        inner = (e for e in ast.iter_child_nodes(node) if e._fields)  # no operator has
        parts = [self._value(each, names) for each in inner]
        if isinstance(node, ast.IfExp):
            self.decides(parts[0])
        is_a_type = isinstance(node, ast.Attribute) and node.attr in _ABOUT_TYPES
        return self.plain if is_a_type else self.computed(node, parts)

    def _call(self, node: ast.Call, names: dict[str, V]) -> V:
        callee = self._global(node.func, names)
        args = [self._value(each, names) for each in node.args]
        named = {each.arg: self._value(each.value, names) for each in node.keywords}
        if callee is None and isinstance(node.func, ast.Attribute):
            args.insert(0, self._value(node.func.value, names))
        if None in named:
            self.lose_track()
        is_a_kernel = hasattr(callee, "src") and hasattr(callee, "run")
        if is_a_kernel and not callee.__module__.startswith("triton.language.standard"):
            return copy.copy(self).run(callee.fn, callee.src, args, named)
        return self.called(node, callee, args, named)

    def _global(self, node: ast.expr, names: dict[str, V]) -> Any:
        """Return what a dotted name stands for, or None if it is the kernel's own."""
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value, names), node.attr, None)
        is_global = isinstance(node, ast.Name) and node.id not in names
        return self._globals.get(node.id) if is_global else None  # type: ignore[attr-defined]


def is_builtin(callee: Any) -> bool:
    return bool(getattr(callee, "__triton_builtin__", False))


def name_of(call: ast.Call, callee: Any) -> str:
    written = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    return str(callee.__name__ if is_builtin(callee) else written)


def _bind(target: ast.expr, value: V, names: dict[str, V]) -> None:
    """Assigning to a part of something leaves it its other values."""
    if isinstance(target, ast.Name):
        names[target.id] = value
    else:
        inner = (each for each in ast.walk(target) if isinstance(each, ast.Name))
        _merge({each.id: value for each in inner}, names)


def _merge(names: dict[str, V], into: dict[str, V]) -> None:
    for name, value in names.items():
        into[name] = into.get(name, value) | value
