"""Runs this folder's tests, which go to PyTorch as they are, against the overlay."""

import importlib
import pkgutil
import sys

import pytest

import torch
import torch_overlay
from torch_overlay import _graphs


# These need a patched PyTorch's own code, so make_patch.py --verify runs them.
collect_ignore_glob = [
    "test_ac_dp_budget.py",
    *(f"test_ac_peak_{name}.py" for name in ("barrier", "lowering", "dry_run")),
    *(f"test_ac_peak_{name}.py" for name in ("choice", "limit")),
    *["test_ac_peak_*.py"] * (torch.__version__ < "2.13"),
]

# The patches carry the core into this package.
PLANNING = "torch._functorch._activation_checkpointing.planning"
sys.modules.setdefault(PLANNING, _graphs)
for found in pkgutil.walk_packages(_graphs.__path__, f"{_graphs.__name__}."):
    alias = found.name.replace(_graphs.__name__, PLANNING)
    sys.modules.setdefault(alias, importlib.import_module(found.name))


@pytest.fixture(autouse=True)
def overlay():
    with torch_overlay.applied(replace_dp=False):
        yield
