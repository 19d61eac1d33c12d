"""The direction of imports, and the one home of state."""

import ast
import importlib
import importlib.util
import sys
from collections import Counter
from contextvars import ContextVar

import private_names
import pytest
from support import ROOT

import torch
from torch_overlay._patching import called


PACKAGE = ROOT / "torch_overlay"
FILES = sorted(PACKAGE.rglob("*.py"))
# Each may import only itself and those after it.
LAYERS = [
    *("__main__", "_cli", "__init__", "_api", "_sizing", "_autoload", "_patching"),
    *(
        "_model",
        "_ways",
        "_state",
        "_step",
        "_weights",
        "_offload",
        "_measure",
        "_gradients",
    ),
    *("_runtime", "_report", "_options", "_errors", "_graphs", "_schedule", "solver"),
    "_solver",
]


@pytest.fixture(autouse=True)
def stock_pytorch():
    """Nothing is compiled here, so nothing need be reset."""


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def imports_of(path):
    package = module_name(path).rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imported_by(folder):
    return {name for path in folder.rglob("*.py") for name in imports_of(path)}


def outside_the_standard_library(names):
    return {name for name in names if name.split(".")[0] not in sys.stdlib_module_names}


@pytest.mark.parametrize("path", FILES, ids=module_name)
def test_imports_run_one_way(path):
    allowed = LAYERS[LAYERS.index(module_name(path).split(".")[1]) :]
    own = (name for name in imports_of(path) if name.startswith("torch_overlay."))
    assert [name for name in own if name.split(".")[1] not in allowed] == []


def test_the_core_can_be_copied_as_it_is():
    for name in outside_the_standard_library(imported_by(PACKAGE / "_graphs")):
        assert name.startswith(("torch.", "torch_overlay._graphs.")) or name == "torch"
    for path in (PACKAGE / "_graphs").rglob("*.py"):
        is_carried = path.parent.name != "rewrites"
        assert not (is_carried and "torch_overlay" in path.read_text("utf-8"))


@pytest.mark.parametrize("folder", ["_graphs/planner", "_schedule"])
def test_the_planner_and_the_decision_need_no_torch(folder):
    for name in outside_the_standard_library(imported_by(PACKAGE / folder)):
        assert name.startswith(f"torch_overlay.{folder}.".replace("/", "."))


@pytest.mark.parametrize("path", FILES, ids=module_name)
def test_no_module_but_one_keeps_state(path):
    tree = ast.parse(path.read_text("utf-8"))
    assert not any(isinstance(node, ast.Global) for node in ast.walk(tree))
    assignments = (n for n in tree.body if isinstance(n, (ast.Assign, ast.AnnAssign)))
    targets = (getattr(n, "target", None) or n.targets[0] for n in assignments)
    targets = (t for t in targets if getattr(t, "attr", None) != "__module__")
    names = {n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)}
    module = importlib.import_module(module_name(path).removesuffix(".__init__"))
    for name in names - {"__all__", "log"}:
        value = getattr(module, name)
        is_type = name.lstrip("_")[0].isupper() and not name.isupper()
        is_constant = name.isupper() and not (
            type(value) in (dict, list, set) and not value
        )
        assert not isinstance(value, ContextVar)
        assert is_type or is_constant or path.name == "_state.py", name


def test_the_table_of_seams_lists_every_private_name():
    tables = [PACKAGE / "_patching" / name for name in ("called.py", "table.py")]
    sources = [path for path in FILES if path not in tables]
    dotted, attributes = private_names.used_in(sources)
    assert {each.replace(":", ".") for each in called.CALLED} == dotted
    listed = set(" ".join(called.ATTRIBUTES.values()).split())
    assert attributes - listed == set()
    text = "".join(path.read_text("utf-8") for path in sources)
    assert [name for name in listed if name not in text] == []


@pytest.mark.skipif(not "2.13" <= torch.__version__ < "2.14", reason="others lack some")
def test_every_listed_name_exists(monkeypatch):
    assert called.missing() == []
    monkeypatch.delattr(torch, "_efficientzerotensor")
    assert called.missing() == ["torch._efficientzerotensor"]


def test_only_a_seam_patches():
    calls_setattr = [
        path.name
        for path in FILES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Name) and node.id in ("setattr", "delattr")
    ]
    assert set(calls_setattr) == {"seam.py"}


def test_no_two_files_share_a_name():
    names = Counter(path.name for path in FILES if path.name != "__init__.py")
    assert max(names.values()) == 1
