"""Gives values to each library's kernels as it is imported, in child processes too."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


_FOLLOWERS = {
    "torch": "emulated.aten_values",
    "triton": "emulated.triton_values",
    "torch._inductor.async_compile": "emulated.inductor_values",
    "bitsandbytes": "emulated.bitsandbytes_values",
}


class _Finder:
    def __init__(self) -> None:
        self._asked: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _FOLLOWERS or name in self._asked:
            return None
        self._asked.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asked.remove(name)
        execute = spec.loader.exec_module

        def execute_and_follow(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(_FOLLOWERS[name]).install()

        spec.loader.exec_module = execute_and_follow
        return spec


sys.meta_path.insert(0, _Finder())
