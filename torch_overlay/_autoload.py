"""``TORCH_OVERLAY=1``: apply the overlay when the partitioner is first imported.

Under ``memory_limit``, that is as soon as torch is.

``import torch`` calls ``on_torch_import`` through the ``torch.backends`` entry point.
An exception there would break that import, and importing the partitioner takes seconds.
Installed metadata names this module, so it cannot move.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._options import (
    compile_is_in_the_environment,
    environment_flag,
    Options,
    options_from_environment,
)


_KNAPSACK = "torch._functorch._activation_checkpointing.knapsack"
_WATCHED_PACKAGES = ("torch.", "torch_overlay.")


def on_torch_import() -> None:
    try:
        if environment_flag("TORCH_OVERLAY", default=compile_is_in_the_environment()):
            apply_lazily(options_from_environment())
    except Exception as error:
        _warn_not_applied(error)


def apply_lazily(options: Options) -> None:
    cancel()
    watcher = _ImportWatcher(options)
    sys.meta_path.insert(0, watcher)
    if watcher.is_due():
        watcher.apply()


def apply_now() -> None:
    """Carry out a lazy application that is still waiting."""
    for watcher in _watchers():
        # This runs the entry point, which may replace the watcher with a like one.
        importlib.import_module("torch")
        watcher.apply()


def is_waiting() -> bool:
    return bool(_watchers())


def cancel() -> None:
    for watcher in _watchers():
        sys.meta_path.remove(watcher)


def _watchers() -> list["_ImportWatcher"]:
    return [finder for finder in sys.meta_path if isinstance(finder, _ImportWatcher)]


class _ImportWatcher:
    """An import finder that finds nothing itself, and acts after PyTorch's imports."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.importing: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_awaited = name == "torch" and self.options.memory_limit
        if not (is_awaited or name.startswith(_WATCHED_PACKAGES)):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (
            f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            spec.loader = _WatchedLoader(spec.loader, self)
        return spec

    def is_due(self) -> bool:
        if self.options.memory_limit:  # the script may never import a compiler
            return "torch" in sys.modules
        # A backend that ignores the limit may never import the partitioner.
        has_dynamo = self.options.plans_peak and "torch._dynamo" in sys.modules
        return has_dynamo or _KNAPSACK in sys.modules

    def run_import(self, loader: Loader, module: ModuleType) -> None:
        name = module.__name__
        self.importing.add(name)
        try:
            loader.exec_module(module)
        finally:
            self.importing.discard(name)
        # Applying imports more of PyTorch, which within an import could form a cycle.
        if not self.importing and self.is_due() and self in sys.meta_path:
            self.apply()

    def apply(self) -> None:
        cancel()
        try:
            from ._patching import switch

            switch.install(self.options)
        except Exception as error:
            _warn_not_applied(error)


class _WatchedLoader(Loader):
    def __init__(self, loader: Loader, watcher: _ImportWatcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.loader
        if module.__spec__:
            module.__spec__.loader = self.loader
        self.watcher.run_import(self.loader, module)


def _warn_not_applied(error: Exception) -> None:
    message = f"torch_overlay was not applied, so PyTorch is stock: {error}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        # Under -W error, a warning would break the import as well.
        print(message, file=sys.stderr)
