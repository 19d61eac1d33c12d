"""Compiled training steps: who plans them, what they keep, and their gradients."""

import logging

import pytest
from support import (
    assert_step_matches_eager,
    chain,
    chain_inputs,
    compiled_step,
    held_bytes,
    last_plan,
)

import torch
import torch_overlay
from torch._dynamo.utils import counters
from torch._functorch import config, partitioners
from torch_overlay._cli.models import build


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_a_llama_trains_as_in_eager(backend):
    torch_overlay.apply()
    trained = []
    for compiled in (False, True):
        model, batch = build("llama", 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        step = torch.compile(model, backend=backend, disable=not compiled)
        with config.patch(activation_memory_budget=0.1):
            for _ in range(3):
                optimizer.zero_grad()
                step(*batch).backward()
                optimizer.step()
        trained.append([(w, w.grad) for w in model.parameters()])
    assert torch_overlay.status().solver_calls == 1
    torch.testing.assert_close(*trained)


@pytest.mark.parametrize(
    "solver, replace_dp, calls",
    [
        ("dp", True, 1),
        ("dp", False, 0),
        ("dp_knapsack_sliding_hirschberg", False, 1),
        ("dynamic_memory_budget_dp", True, 101),
        ("greedy", True, 0),
        ("ilp", True, 0),
    ],
)
def test_which_names_reach_our_solver(solver, replace_dp, calls):
    if solver == "ilp":
        pytest.importorskip("scipy")
    if solver.startswith("dynamic") and not hasattr(partitioners, "KnapsackEvaluator"):
        pytest.skip("this release has no dynamic_memory_budget_dp")
    torch_overlay.apply(replace_dp=replace_dp)
    assert_step_matches_eager(
        chain, chain_inputs(), 0.3, activation_memory_budget_solver=solver
    )
    assert torch_overlay.status().solver_calls == calls
    assert last_plan().solver_ran == bool(calls)
    assert calls or repr(solver) in last_plan().reason


def test_a_custom_solver_still_decides(monkeypatch):
    # Log capture turns on PyTorch's trace, which in 2.10 cannot print a solver.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])

    def keep_first(memory, *_):
        return [0], list(range(1, len(memory)))

    solver = keep_first
    if base := getattr(partitioners, "CustomKnapsackSolver", None):
        methods = {"__call__": staticmethod(keep_first), "uuid": lambda self: None}
        solver = type("KeepFirst", (base,), methods)()

    torch_overlay.apply()
    assert_step_matches_eager(
        chain, chain_inputs(), 0.5, activation_memory_budget_solver=solver
    )
    assert "'custom' solver kept 1 of" in last_plan().reason
    assert torch_overlay.status().solver_calls == 0


@pytest.mark.parametrize(
    "budget, reason", [(0, "budget 0"), (0.3, "the solver kept"), (1, "default plan")]
)
def test_status_reports_what_autograd_holds(budget, reason, caplog):
    torch_overlay.apply()
    inputs = chain_inputs()
    with (
        config.patch(activation_memory_budget=budget),
        caplog.at_level(logging.INFO, "torch_overlay"),
    ):
        held = held_bytes(torch.compile(chain, backend="aot_eager"), inputs)
    (plan,) = torch_overlay.status().graphs
    assert (plan.budget, plan.saved_bytes) == (budget, held)
    assert reason in plan.reason
    assert str(plan) in str(torch_overlay.status())
    assert str(plan) in caplog.messages


def test_the_cache_keeps_stock_and_overlay_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    inputs = chain_inputs()

    def hits_cache():
        counters.clear()
        compiled_step(chain, inputs, 0.3, "inductor", enable_autograd_cache=True)
        return counters["aot_autograd"]["autograd_cache_hit"] == 1

    assert not hits_cache()
    with torch_overlay.applied():
        assert not hits_cache()
        assert hits_cache()
        planned, served = torch_overlay.status().graphs
        assert torch_overlay.status().solver_calls == 1
        assert (served.from_cache, served.solver_ran) == (True, False)
        assert (served.budget, served.saved_bytes) == (0.3, planned.saved_bytes)
    with torch_overlay.applied(replace_dp=False):
        assert not hits_cache()
    assert hits_cache()
