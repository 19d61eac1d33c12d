"""Two gloo ranks on loopback, launched by torchrun through the overlay's runner."""

import pytest
from support import on_two_ranks, ROOT


pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module", params=[[], ["--planner=peak"]], ids=["budget", "peak"])
def ranks(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    runner = "-m", "torch_overlay", "run", *request.param
    script = ROOT / "test/patching/train_on_ranks.py"
    return on_two_ranks(out, *runner, script, out, PYTHONHASHSEED="random")


@pytest.mark.parametrize("scenario", ["ddp", "fsdp", "collective", "sync"])
@pytest.mark.slow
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
