"""These tests need a GPU. ``tools/emulator/python -m pytest`` gives them one."""

import gc
import os

import pytest

import torch
import torch_overlay
from torch_overlay._state import state


@pytest.fixture(scope="session", autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        why = os.environ.get("WHY_NO_EMULATOR") or "tools/emulator/python gives it one"
        pytest.skip(f"needs a GPU, and {why}")


@pytest.fixture
def emulated():
    if "GPU_BUILT" not in os.environ:
        pytest.skip("needs the emulated GPU")
    import emulated

    return emulated


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, as GPU_COUNT=2 gives the emulator")
    return torch.device("cuda", 1)


@pytest.fixture
def without_values(request):
    """On the emulator, large tensors then take neither time nor memory."""
    if "GPU_BUILT" not in os.environ:
        yield
        return
    # Pinned memory that is cached has values or lacks them for good.
    torch._C._host_emptyCache()
    with request.getfixturevalue("emulated").values_up_to(2**18):
        yield
    torch_overlay.revert()
    state.trainings.clear()
    gc.collect()
    torch._C._host_emptyCache()
