"""CUDA's graphs, traced on a CPU build. The fake device needs a process of its own."""

import ast
import json
import shutil
import sys
from pathlib import Path

import pytest
from support import python

import torch


CASES = Path(__file__).with_name("traced_cases.py")
NAMES = [
    node.name
    for node in ast.parse(CASES.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")
]
SLOW = [name for name in NAMES if name.startswith("check_slow_")]
QUICK = [name for name in NAMES if name not in SLOW]

pytestmark = pytest.mark.xdist_group("cuda")


def outcomes_of(names, folder):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the fake CUDA device needs Linux and g++")
    if torch.version.cuda or not torch.__version__.startswith("2.13."):
        pytest.skip("the fake CUDA device is written for the CPU build of 2.13")
    path = folder / "outcomes.json"
    result = python(CASES, path, *names)
    if "CalledProcessError" in result.stderr and "g++" in result.stderr:
        pytest.skip(f"the fake CUDA device does not build: {result.stderr[:300]}")
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_of(QUICK, tmp_path_factory.mktemp("cuda"))


@pytest.mark.parametrize("name", QUICK)
def test_traced(outcomes, name):
    assert outcomes[name] is None, outcomes[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_traced_at_full_size(name, tmp_path):
    outcome = outcomes_of([name], tmp_path)[name]
    assert outcome is None, outcome
