"""Reading from a Triton kernel's source which of its parameters it writes through.

Each name stands for the parameters that its value is computed from, and a load gives
none. A pointer that reaches any other call has escaped.
"""

import ast
import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

from .kernel_walk import is_builtin, name_of, Walk, WRITERS


Sources = frozenset[str]

_NONE = Sources()
# They return a pointer that they are given, or a part of a tuple, and touch no memory.
_CARRIERS = (
    *("advance", "broadcast_to", "cast", "expand_dims", "make_block_ptr", "permute"),
    *("make_tensor_descriptor", "max_constancy", "max_contiguous", "multiple_of"),
    *("reshape", "to", "trans", "where"),
)
# Other modules' builtins may read a clock, or signal to another device.
_LANGUAGE = (".language.core", ".language.math", ".libdevice")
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
    parameters = inspect.signature(function).parameters
    (walk := _AccessWalk()).run(
        function, source, [Sources([e]) for e in parameters], {}
    )
    return walk.access


class _AccessWalk(Walk[Sources]):
    plain = _NONE

    def __init__(self) -> None:
        self.access = Access()

    def lose_track(self) -> None:
        self.access.is_known = False

    def computed(self, node: ast.AST, parts: list[Sources]) -> Sources:
        if isinstance(node, ast.Constant) and node.value is None:
            # An address that is made from it lies in a branch that is not taken.
            return Sources(["None"])
        return _NONE if isinstance(node, ast.Compare) else _NONE.union(*parts)

    def called(
        self,
        node: ast.Call,
        callee: Any,
        args: list[Sources],
        named: dict[Any, Sources],
    ) -> Sources:
        access, name = self.access, name_of(node, callee)
        given = _NONE.union(*args, *named.values())
        is_foreign = is_builtin(callee) and not callee.__module__.endswith(_LANGUAGE)
        if is_foreign or _has_effects(name, node):
            self.lose_track()
        access.multiplies |= name.startswith("dot")
        if name == "load" or name.startswith(WRITERS):
            access.addresses.add(address := args[0] if args else given)
            access.written |= _NONE if name == "load" else address
            access.has_atomics |= name.startswith("atomic_")
            return _NONE
        if name not in _CARRIERS:
            access.escaped |= given
        return given


def _has_effects(name: str, call: ast.Call) -> bool:
    constants = {k.arg: getattr(k.value, "value", None) for k in call.keywords}
    if name == "inline_asm_elementwise":
        return constants.get("is_pure") is not True
    return name in _HAVE_EFFECTS or constants.get("volatile", False) is not False
