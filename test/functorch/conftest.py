"""Runs this folder's tests, which go to PyTorch as they are, against the overlay."""

import pytest

import torch_overlay


@pytest.fixture(autouse=True)
def overlay():
    with torch_overlay.applied(replace_dp=False):
        yield
