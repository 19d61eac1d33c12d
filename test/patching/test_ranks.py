"""Two gloo ranks on loopback, launched by torchrun through the overlay's runner."""

import json
import socket
import sys

import pytest
from support import python, ROOT


pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module", params=[[], ["--planner=peak"]], ids=["budget", "peak"])
def ranks(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    result = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        *("-m", "torch_overlay", "run", *request.param),
        *(ROOT / "test/patching/train_on_ranks.py", out),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        PYTHONHASHSEED="random",
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return [json.loads((out / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("scenario", ["ddp", "fsdp", "collective", "sync"])
def test_ranks_agree_and_gradients_are_right(ranks, scenario):
    first, second = ranks
    if scenario not in first:
        pytest.skip(f"this release cannot run {scenario} on the CPU")
    assert first["hash"] != second["hash"]
    assert first[scenario]["plans"] == second[scenario]["plans"]
    for rank in ranks:
        assert rank[scenario]["error"] < 1e-4
        assert rank[scenario]["graphs"] == len(rank[scenario]["plans"]) > 0
        assert rank[scenario]["solver_calls"] > 0 or scenario in ("collective", "sync")
