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

pytestmark = pytest.mark.xdist_group("cuda")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the fake CUDA device needs Linux and g++")
    if torch.version.cuda or not torch.__version__.startswith("2.13."):
        pytest.skip("the fake CUDA device is written for the CPU build of 2.13")
    path = tmp_path_factory.mktemp("cuda") / "outcomes.json"
    result = python(CASES, path)
    if "CalledProcessError" in result.stderr and "g++" in result.stderr:
        pytest.skip(f"the fake CUDA device does not build: {result.stderr[:300]}")
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", NAMES)
def test_traced(outcomes, name):
    assert outcomes[name] is None, outcomes[name]
