"""Whole steps, judged by a count of every tensor byte, in a process of their own."""

import ast
import functools
import json
from pathlib import Path

import pytest
from support import HELPERS_PATH, on_two_ranks, python


CASES = Path(__file__).with_name("counted_cases.py")
NAMES = [
    node.name
    for node in ast.parse(CASES.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")
]
QUICK = ["check_blocks", "check_accumulated_gradients_are_held_once"]
LOOPS = [
    *("ddp", "no_sync", "no_sync_in_buckets"),
    *("fsdp", "ddp_in_buckets", "collective_in_the_graph"),
]


def in_batches(names, quick=(), on_inductor=()):
    """Each batch is one process. All but the first are slow."""
    others = (name for name in names if name not in quick)
    batches = [
        ("aot_eager", *quick),
        ("aot_eager", *others),
        ("inductor", *on_inductor),
    ]
    return [
        pytest.param(
            batch, name, id=f"{batch[0]}-{name}", marks=[pytest.mark.slow] * (index > 0)
        )
        for index, batch in enumerate(batches)
        for name in batch[1:]
    ]


def selected_of(batch, request):
    """Leave out the cases that were deselected, so that one can run alone."""
    specs = (getattr(item, "callspec", None) for item in request.session.items)
    given = (spec.params for spec in specs if spec)
    names = {p.get("name") or p.get("loop") for p in given if p.get("batch") == batch}
    return batch[0], *(name for name in batch[1:] if name in names or not names)


@pytest.fixture(scope="module")
def outcomes_of(counter, tmp_path_factory, request):
    @functools.cache
    def run(batch):
        batch = selected_of(batch, request)
        path = tmp_path_factory.mktemp("counted") / "outcomes.json"
        result = python(
            CASES, path, *batch, seconds=7200, PYTHONPATH=HELPERS_PATH, **counter
        )
        assert result.returncode == 0, result.stderr[-3000:]
        return json.loads(path.read_text())

    return run


@pytest.mark.xdist_group("counted")
@pytest.mark.parametrize("batch, name", in_batches(NAMES, QUICK, ["check_two_passes"]))
def test_counted(outcomes_of, batch, name):
    assert outcomes_of(batch)[name] is None, outcomes_of(batch)[name]


@pytest.fixture(scope="module")
def ranks_of(counter, tmp_path_factory, request):
    @functools.cache
    def run(batch):
        batch = selected_of(batch, request)
        out, script = (
            tmp_path_factory.mktemp("ranks"),
            CASES.with_name("ranks_under_a_limit.py"),
        )
        return on_two_ranks(out, script, out, *batch, seconds=3600, **counter)

    def results(batch, loop):
        if loop not in run(batch)[0]:
            pytest.skip(f"this release cannot run {loop} on the CPU")
        return [rank[loop] for rank in run(batch)]

    return results


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("batch, loop", in_batches(LOOPS))
def test_ranks_with_plans_of_their_own(ranks_of, batch, loop):
    tight, roomy = ranks_of(batch, loop)
    # Plans go by time. One block's may rerun a narrow matmul in place of its tanh.
    assert roomy["recomputed"] < tight["recomputed"] or loop == "fsdp"
    for rank in (tight, roomy):
        assert rank["recomputed"] < 0.7
        is_shared = any("its share" in reason for reason in rank["reasons"])
        # One block's first plan may already be the best that fits.
        assert is_shared or loop == "fsdp", rank["reasons"]
        assert max(rank["peaks"]) <= 1
        assert rank["measured"] == pytest.approx(1, abs=0.03)
        assert rank["error"] < 1e-5
        assert not rank["warnings"]
        if loop == "no_sync":
            assert "adding gradients in place" in rank["reasons"][-1]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("batch, loop", in_batches(["tiled_ddp", "tiled_fsdp"]))
def test_one_rank_may_tile_alone(ranks_of, batch, loop):
    tight, roomy = ranks_of(batch, loop)
    assert "runs in tiles" in tight["tiling"] and not roomy["tiling"]
    for rank in (tight, roomy):
        assert max(rank["peaks"]) <= 1
        assert rank["error"] < 1e-5
        assert rank["recomputed"] == 0


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
def test_ranks_that_exchange_their_plans_compile_once_and_say_so(ranks_of):
    for rank in ranks_of(("aot_eager", "agreeing_on_plans"), "agreeing_on_plans"):
        assert max(rank["peaks"]) <= 1
        assert len(rank["reasons"]) == 1
        assert ["keeps its first plan" in each for each in rank["warnings"]] == [True]
