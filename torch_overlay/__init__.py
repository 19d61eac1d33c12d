"""Fit a PyTorch training script to its device, with the same results.

Importing this package patches nothing, and does not import torch.
"""

import importlib
from types import ModuleType

from ._api import applied, apply, explain, revert, status, Target
from ._errors import UnsupportedTorchError


__all__ = [
    "Target",
    "UnsupportedTorchError",
    "applied",
    "apply",
    "explain",
    "revert",
    "status",
]


def __getattr__(name: str) -> ModuleType:
    if name == "solver":
        return importlib.import_module(".solver", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
