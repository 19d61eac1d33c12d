import gc
import os
import shutil
import sys

import pytest
from benchmarks.tensor_bytes import counter_variables

import torch
import torch_overlay


# Without this, a bug in reading a graph falls back to PyTorch's plan.
os.environ["_TORCH_OVERLAY_STRICT"] = "1"
# A child's idle threads would spin on the cores that the other workers need.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """A cache from an earlier run would skip the partitioner."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def counter(tmp_path_factory):
    """The variables that give a process a count of its tensor bytes."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("counting every tensor byte needs Linux and gcc")
    return counter_variables(tmp_path_factory.mktemp("counter"))


@pytest.fixture(params=["default", "peak"])
def planner(request):
    return request.param


@pytest.fixture(autouse=True)
def stock_pytorch():
    torch.compiler.reset()
    # What earlier tests left may be freed at any time, so no census may count it.
    # Passing over it also makes each collection quick.
    gc.collect()
    gc.freeze()
    torch.manual_seed(0)
    yield
    torch_overlay.revert()
