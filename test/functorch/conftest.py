"""Runs this folder's tests, which go to PyTorch as they are, against the overlay."""

import pytest

import torch_overlay


# It tests a patched PyTorch's own option, so make_patch.py --verify runs it.
collect_ignore = ["test_ac_peak_limit.py"]


@pytest.fixture(autouse=True)
def overlay():
    with torch_overlay.applied(replace_dp=False):
        yield
