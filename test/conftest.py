import gc
import os
import random
import shutil
import sys
import time
import warnings
from pathlib import Path

import pytest
from benchmarks.tensor_bytes import counter_variables
from support import PLANNERS

import torch
import torch_overlay
from torch_overlay._offload import files
from torch_overlay._offload.tiers import Tiers
from torch_overlay._state import state
from torch_overlay._step.chain import Chain


# Without this, a bug in reading a graph falls back to PyTorch's plan.
os.environ["_TORCH_OVERLAY_STRICT"] = "1"
# A child's idle threads would spin on the cores that the other workers need.
os.environ["OMP_NUM_THREADS"] = "1"
# Each new compile cache would spend ten seconds on trying the processor's vectors.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

GPU_TESTS = Path(__file__).with_name("cuda")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="cpu leaves out test/cuda; cuda runs it, and the tests marked any_device",
    )
    parser.addoption(
        "--seeds",
        type=lambda text: range(*map(int, text.split(":"))),
        metavar="FIRST:END",
        help="for the tests marked seeds, instead of their own",
    )


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", metafunc.config.getoption("seeds") or marker.args)


def pytest_ignore_collect(collection_path, config):
    device, path = config.getoption("device"), collection_path
    if path.is_relative_to(GPU_TESTS):
        return device == "cpu" or None
    is_a_test = path.name.startswith("test_") and path.suffix == ".py"
    if device == "cuda" and is_a_test and "any_device" not in path.read_text("utf-8"):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.path.is_relative_to(GPU_TESTS):
            return device != "cpu"
        return device != "cuda" or item.get_closest_marker("any_device")

    device = config.getoption("device")
    config.hook.pytest_deselected(items=[i for i in items if not is_wanted(i)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def device(request):
    """Tests marked ``any_device`` make their tensors on it."""
    is_marked = request.node.get_closest_marker("any_device")
    if not (is_marked and request.config.getoption("device") != "cpu"):
        yield "cpu"
    elif torch.cuda.is_available():
        # set_default_device() would put a function mode on, which no script has.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.set_default_tensor_type(torch.cuda.FloatTensor)
        yield "cuda"
        torch.set_default_tensor_type(torch.FloatTensor)
    else:
        yield "cpu"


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


@pytest.fixture(params=PLANNERS)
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
    state.trainings.clear()  # or equal options would find what this test measured


@pytest.fixture
def reruns(monkeypatch):
    """The calls that spans have run again."""
    found, stock = [], Chain._remake

    def remake(self, maker, *others):
        found.extend([] if maker.is_between_blocks else [maker.number])
        stock(self, maker, *others)

    monkeypatch.setattr(Chain, "_remake", remake)
    return found


@pytest.fixture
def slow_copies(monkeypatch):
    """The sizes of all copies to and from files, each of which is delayed at random."""
    sizes, stock, rng = [], files._move_all, random.Random(0)

    def move_all(move, address, size):
        sizes.append(size)
        time.sleep(rng.random() ** 4 / 500)
        stock(move, address, size)

    monkeypatch.setattr(files, "_move_all", move_all)
    # The measured rate would depend on the machine.
    monkeypatch.setattr(Tiers, "time_per_byte", lambda *_: 20)
    return sizes
