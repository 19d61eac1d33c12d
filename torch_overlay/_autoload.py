"""``TORCH_OVERLAY=1``: apply the overlay when the partitioner is first imported.

``import torch`` calls ``on_torch_import`` through the ``torch.backends`` entry point.
An exception there would break that import, and importing the partitioner takes seconds.
"""

import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from ._options import environment_flag, Options, options_from_environment


_KNAPSACK = "torch._functorch._activation_checkpointing.knapsack"
_PARTITIONERS = "torch._functorch.partitioners"
_CACHE = "torch._functorch._aot_autograd.autograd_cache"


def on_torch_import() -> None:
    try:
        if environment_flag("TORCH_OVERLAY"):
            apply_lazily(options_from_environment())
    except Exception as error:
        _warn_not_applied(error)


def apply_lazily(options: Options) -> None:
    cancel()
    watcher = _ImportWatcher(options)
    sys.meta_path.insert(0, watcher)
    if _PARTITIONERS in sys.modules:
        watcher.apply()


def apply_now() -> None:
    """Carry out a lazy application that is still waiting."""
    for watcher in _watchers():
        # This runs the entry point, which may replace the watcher with a like one.
        importlib.import_module("torch")
        watcher.apply()


def cancel() -> None:
    for watcher in _watchers():
        sys.meta_path.remove(watcher)


def _watchers() -> list["_ImportWatcher"]:
    return [finder for finder in sys.meta_path if isinstance(finder, _ImportWatcher)]


class _ImportWatcher:
    """An import finder that finds nothing itself, and acts after certain imports."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.loaded: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in (_KNAPSACK, _PARTITIONERS, _CACHE):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (
            f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self.after_import)
        return spec

    def after_import(self, name: str) -> None:
        self.loaded.add(name)
        # Importing the rest from within PyTorch's own imports could form a cycle.
        importing = any(
            other != name
            and other.startswith(("torch.", "torch_overlay._hooks"))
            and getattr(vars(module).get("__spec__"), "_initializing", False)
            for other, module in list(sys.modules.items())
            if module is not None
        )
        if _watchers() and (self.loaded >= {_PARTITIONERS, _CACHE} or not importing):
            self.apply()

    def apply(self) -> None:
        cancel()
        try:
            from ._hooks import install

            install.install(self.options)
        except Exception as error:
            _warn_not_applied(error)


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader, notify: Callable[[str], None]) -> None:
        self.loader, self.notify = loader, notify

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.loader
        if module.__spec__:
            module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.notify(module.__name__)


def _warn_not_applied(error: Exception) -> None:
    message = f"torch_overlay was not applied, so PyTorch is stock: {error}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        # Under -W error, a warning would break the import as well.
        print(message, file=sys.stderr)
