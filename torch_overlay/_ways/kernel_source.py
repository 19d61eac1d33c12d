"""Reading from a Triton kernel's source which of its parameters it writes through.

Each name stands for the parameters that its value is computed from, and a load gives
none. Both sides of every branch count, so the answer holds for all constants and
configurations, and takes no compile. A pointer that reaches any other call has escaped.
"""

import ast
import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast


Sources = frozenset[str]
Names = dict[str, Sources]

_NONE = Sources()
_WRITERS = ("store", "scatter", "atomic_")
# They return a pointer that they are given, or a part of a tuple, and touch no memory.
_CARRIERS = (
    *("advance", "broadcast_to", "cast", "expand_dims", "make_block_ptr", "permute"),
    *("make_tensor_descriptor", "max_constancy", "max_contiguous", "multiple_of"),
    *("reshape", "to", "trans", "where"),
)
_ABOUT_TYPES = ("dtype", "type", "shape", "numel")
# Other modules' builtins may read a clock, or signal to another device.
_LANGUAGE = (".language.core", ".language.math", ".libdevice")
_NOT_FOLLOWED = (ast.Lambda, ast.NamedExpr, ast.comprehension, ast.Starred)
_HAVE_EFFECTS = ("device_print", "print", "extern_elementwise")


@dataclass(eq=False)
class Access:
    addresses: set[Sources] = field(default_factory=set)  # of each load and store
    written: Sources = _NONE
    escaped: Sources = _NONE
    has_atomics: bool = False
    multiplies: bool = False  # matrices
    is_known: bool = True


def access_of(kernel: Any) -> Access:
    """It takes a ``JITFunction``."""
    return _access_of(kernel.fn, kernel.src)


@functools.lru_cache(1024)
def _access_of(function: Any, source: str) -> Access:
    reader = _Reader(Access(), function, source, ())
    reader.run({each: Sources([each]) for each in reader.parameters})
    return reader.access


class _Reader:
    def __init__(
        self, access: Access, function: Any, source: str, callers: tuple[Any, ...]
    ) -> None:
        self.access, self._callers = access, (*callers, function)
        self._tree = cast(ast.FunctionDef, ast.parse(source).body[0])
        own = self._tree.args
        self.parameters = [
            e.arg for e in (*own.posonlyargs, *own.args, *own.kwonlyargs)
        ]
        self._globals = (
            function.__globals__ | inspect.getclosurevars(function).nonlocals
        )
        self._returned = _NONE
        # An integer may then be an address.
        access.is_known &= "pointer_type" not in source
        access.is_known &= not (own.vararg or own.kwarg)

    def run(self, names: Names) -> Sources:
        self._block(self._tree.body, names)
        return self._returned

    def _block(self, statements: Iterable[ast.stmt], names: Names) -> Names:
        for each in statements:
            self._statement(each, names)
        return names

    def _statement(self, node: ast.stmt, names: Names) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value, names)
        elif isinstance(node, ast.AnnAssign) and node.value:
            self._assign(node.target, node.value, names)
        elif isinstance(node, ast.AugAssign):
            _bind(node.target, self._all([node.target, node.value], names), names)
        elif isinstance(node, ast.If):
            self._value(node.test, names)
            taken = self._block(node.body, dict(names))
            _merge(taken, self._block(node.orelse, names))
        elif isinstance(node, ast.For | ast.While):
            self._loop(node, names)
        elif isinstance(node, ast.Return):
            self._returned |= self._value(node, names)
        elif isinstance(node, ast.Expr | ast.Assert | ast.Pass):
            self._value(node, names)
        else:
            self.access.is_known = False

    def _assign(self, target: ast.expr, value: ast.expr, names: Names) -> None:
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = list(zip(target.elts, value.elts))
        for each, sources in [(t, self._value(v, names)) for t, v in pairs]:
            _bind(each, sources, names)

    def _loop(self, node: ast.For | ast.While, names: Names) -> None:
        before = None
        while names != before:
            before, inner = dict(names), dict(names)
            if isinstance(node, ast.For):
                _bind(node.target, self._value(node.iter, inner), inner)
            else:
                self._value(node.test, inner)
            _merge(self._block([*node.body, *node.orelse], inner), names)

    def _value(self, node: ast.AST, names: Names) -> Sources:
        if isinstance(node, ast.Name):
            return names.get(node.id, _NONE)
        if isinstance(node, ast.Constant) and node.value is None:
            # An address that is made from it lies in a branch that is not taken.
            return Sources(["None"])
        if isinstance(node, ast.Call):
            return self._call(node, names)
        self.access.is_known &= not isinstance(node, _NOT_FOLLOWED)
        sources = self._all(ast.iter_child_nodes(node), names)
        is_a_type = isinstance(node, ast.Attribute) and node.attr in _ABOUT_TYPES
        return _NONE if is_a_type or isinstance(node, ast.Compare) else sources

    def _all(self, nodes: Iterable[ast.AST], names: Names) -> Sources:
        return _NONE.union(*(self._value(each, names) for each in nodes))

    def _call(self, node: ast.Call, names: Names) -> Sources:
        access, callee = self.access, self._global(node.func, names)
        args = [self._value(each, names) for each in node.args]
        named = {each.arg: self._value(each.value, names) for each in node.keywords}
        if callee is None and isinstance(node.func, ast.Attribute):
            args.insert(0, self._value(node.func.value, names))
        given = _NONE.union(*args, *named.values())
        access.is_known &= None not in named
        module = getattr(callee, "__module__", None) or ""
        is_a_kernel = hasattr(callee, "src") and hasattr(callee, "run")
        if is_a_kernel and not module.startswith("triton.language.standard"):
            return self._within(callee, args, named)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if getattr(callee, "__triton_builtin__", False):
            name = callee.__name__
            access.is_known &= module.endswith(_LANGUAGE)
        access.is_known &= not _has_effects(name, node)
        access.multiplies |= name.startswith("dot")
        if name == "load" or name.startswith(_WRITERS):
            access.addresses.add(address := args[0] if args else given)
            access.written |= _NONE if name == "load" else address
            access.has_atomics |= name.startswith("atomic_")
            return _NONE
        if name not in _CARRIERS:
            access.escaped |= given
        return given

    def _within(
        self, callee: Any, args: list[Sources], named: dict[Any, Sources]
    ) -> Sources:
        if callee.fn in self._callers:
            self.access.is_known = False
            return _NONE
        inner = _Reader(self.access, callee.fn, callee.src, self._callers)
        given = dict(zip(inner.parameters, args)) | named
        return inner.run(dict.fromkeys(inner.parameters, _NONE) | given)

    def _global(self, node: ast.expr, names: Names) -> Any:
        """Return what a dotted name stands for, or None if it is the kernel's own."""
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value, names), node.attr, None)
        is_global = isinstance(node, ast.Name) and node.id not in names
        return self._globals.get(node.id) if is_global else None  # type: ignore[attr-defined]


def _has_effects(name: str, call: ast.Call) -> bool:
    constants = {k.arg: getattr(k.value, "value", None) for k in call.keywords}
    if name == "inline_asm_elementwise":
        return constants.get("is_pure") is not True
    return name in _HAVE_EFFECTS or constants.get("volatile", False) is not False


def _bind(target: ast.expr, sources: Sources, names: Names) -> None:
    """Assigning to a part of something leaves it its other sources."""
    if isinstance(target, ast.Name):
        names[target.id] = sources
    else:
        inner = (each for each in ast.walk(target) if isinstance(each, ast.Name))
        _merge({each.id: sources for each in inner}, names)


def _merge(names: Names, into: Names) -> None:
    for name, sources in names.items():
        into[name] = into.get(name, _NONE) | sources
