"""Whole steps, judged by a count of every tensor byte, in a process of their own."""

import ast
import json
import os
from pathlib import Path

import pytest
from support import on_two_ranks, python, ROOT


CASES = Path(__file__).with_name("counted_cases.py")
NAMES = [
    node.name
    for node in ast.parse(CASES.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")
]
PATH = os.pathsep.join(map(str, (ROOT, ROOT / "tools")))
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(scope="module", params=BACKENDS)
def outcomes(request, counter, tmp_path_factory):
    path = tmp_path_factory.mktemp("counted") / "outcomes.json"
    arguments = CASES, path, request.param, *NAMES
    result = python(*arguments, seconds=7200, PYTHONPATH=PATH, **counter)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(path.read_text())


@pytest.mark.xdist_group("counted")
@pytest.mark.parametrize("name", NAMES)
def test_counted(outcomes, name):
    assert outcomes[name] is None, outcomes[name]


@pytest.fixture(scope="module", params=BACKENDS)
def ranks(request, counter, tmp_path_factory):
    script, out = (
        CASES.with_name("ranks_under_a_limit.py"),
        tmp_path_factory.mktemp("ranks"),
    )
    return on_two_ranks(
        out, script, out, request.param, seconds=3600, PYTHONPATH=PATH, **counter
    )


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    "loop", ["ddp", "ddp_in_buckets", "fsdp", "collective_in_the_graph"]
)
def test_ranks_with_plans_of_their_own(ranks, loop):
    if loop not in ranks[0]:
        pytest.skip(f"this release cannot run {loop} on the CPU")
    tight, roomy = (rank[loop] for rank in ranks)
    assert roomy["recomputed"] < tight["recomputed"] < 0.6
    for rank in (tight, roomy):
        assert max(rank["peaks"]) <= 1
        assert rank["measured"] == pytest.approx(1, abs=0.03)
        assert rank["error"] < 1e-5
        assert not rank["warnings"]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("loop", ["tiled_ddp", "tiled_fsdp"])
def test_one_rank_may_tile_alone(ranks, loop):
    if loop not in ranks[0]:
        pytest.skip(f"this release cannot run {loop} on the CPU")
    assert ["runs in tiles" in rank[loop]["tiling"] for rank in ranks] == [True, False]
    for rank in ranks:
        assert max(rank[loop]["peaks"]) <= 1
        assert rank[loop]["error"] < 1e-5
    assert ranks[1][loop]["recomputed"] == 0


@pytest.mark.xdist_group("ranks")
def test_ranks_that_exchange_their_plans_compile_once_and_say_so(ranks):
    if "agreeing_on_plans" not in ranks[0]:
        pytest.skip("this release does not exchange plans")
    for rank in (each["agreeing_on_plans"] for each in ranks):
        assert max(rank["peaks"]) <= 1
        assert len(rank["reasons"]) == 1
        assert ["keeps its first plan" in each for each in rank["warnings"]] == [True]
