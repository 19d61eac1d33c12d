"""A PyTorch that has the series in patches/, beside the overlay and under it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from patchkit import published
from patchkit.series import build_series
from patchkit.tree import Tree
from patchkit.verify import git, make_importable, scratch_repository
from support import HELPERS_PATH, python

import torch


SCRIPT = Path(__file__).with_name("choose_on_this_torch.py")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("patched"),
    pytest.mark.skipif(torch.__version__ < "2.13", reason="the limit needs 2.13"),
]


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    root, folder = Path(torch.__file__).parents[1], tmp_path_factory.mktemp("patched")
    scratch, out = folder / "pytorch", folder / "out.json"
    scratch_repository(root, build_series(Tree(root))[0], scratch)
    git(scratch, "am", *sorted(published.folder_for(Tree(root)).glob("*.patch")))
    variables = make_importable(root, scratch) | {"_TORCH_OVERLAY_STRICT": "1"}
    variables["PYTHONPATH"] += f"{os.pathsep}{HELPERS_PATH}"
    command = [sys.executable, SCRIPT, out]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(out.read_text())


def test_its_limit_saves_what_the_overlays_does_on_stock_pytorch(patched, tmp_path):
    result = python(SCRIPT, tmp_path / "out.json", PYTHONPATH=HELPERS_PATH)
    assert result.returncode == 0, result.stderr[-3000:]
    on_stock = json.loads((tmp_path / "out.json").read_text())
    assert list(on_stock) == ["overlay"]
    assert patched["pytorch"] == on_stock["overlay"]
    assert len(set(map(tuple, patched["pytorch"]))) == len(patched["pytorch"])


def test_the_overlay_chooses_the_same_on_it(patched):
    assert patched["overlay"] == patched["pytorch"]


def test_draws_that_the_overlay_replays_are_not_saved_as_well(patched):
    drawn = [name for name in patched["budget 0"] if "primals" not in name]
    assert sum(name.endswith("_state") for name in drawn) == 8 == len(drawn) - 1
