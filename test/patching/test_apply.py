"""Applying and reverting."""

import os

import pytest
from support import python

import torch
import torch_overlay
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing import knapsack
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache, scheduler
from torch._inductor.codegen import wrapper
from torch_overlay._patching import switch
from torch_overlay.solver import dp_knapsack_sliding_hirschberg


def pytorch_state():
    owners = [
        knapsack,
        partitioners,
        autograd_cache.AOTAutogradCache,
        autograd_cache.AOTAutogradCacheDetails,
        scheduler.Scheduler,
        wrapper.MemoryPlanningState,
        codecache.FxGraphHashDetails,
    ]
    attributes = [dict(vars(owner)) for owner in owners]
    return attributes, torch._dynamo.reset_code_caches, config.get_config_copy()


def test_importing_neither_patches_nor_imports_torch():
    code = "import sys, torch_overlay as o; print('torch' in sys.modules, o.status())"
    assert python("-c", code).stdout == "False torch_overlay is not applied\n"


def test_the_solver_stands_beside_a_stock_dp_knapsack():
    stock_dp = knapsack.dp_knapsack
    torch_overlay.apply()
    assert knapsack.dp_knapsack_sliding_hirschberg is dp_knapsack_sliding_hirschberg
    assert knapsack.dp_knapsack is stock_dp


@pytest.mark.parametrize("release_has_the_solver", [True, False])
def test_revert_leaves_no_trace(monkeypatch, release_has_the_solver):
    if not release_has_the_solver:
        for module in (knapsack, partitioners):
            monkeypatch.delattr(module, "dp_knapsack_sliding_hirschberg", raising=False)
    before = pytorch_state()
    torch_overlay.apply()
    torch_overlay.apply(replace_dp=False, peak_limit="1G")
    torch_overlay.apply()
    assert pytorch_state() != before
    torch_overlay.revert()
    torch_overlay.revert()
    assert pytorch_state() == before
    assert not torch_overlay.status().active


def test_applying_again_changes_the_options():
    torch_overlay.apply()
    assert partitioners.dp_knapsack is not knapsack.dp_knapsack
    torch_overlay.apply(replace_dp=False)
    assert partitioners.dp_knapsack is knapsack.dp_knapsack
    assert torch_overlay.status().options["replace_dp"] is False


def test_applied_nests_and_survives_errors():
    before = pytorch_state()
    with torch_overlay.applied(replace_dp=False):
        with pytest.raises(KeyError), torch_overlay.applied():
            raise KeyError
        assert torch_overlay.status().options["replace_dp"] is False
    assert pytorch_state() == before


@pytest.mark.parametrize("options", [{"replace_db": True}, {"replace_dp": "no"}])
def test_a_bad_option_changes_nothing(options):
    before = pytorch_state()
    with pytest.raises(TypeError, match=next(iter(options))):
        torch_overlay.apply(**options)
    assert pytorch_state() == before


@pytest.mark.parametrize(
    "seam", ["choose_saved_values_set", "_optimize_runtime_with_given_memory"]
)
@pytest.mark.parametrize("missing", [True, False])
def test_a_different_seam_is_named_and_changes_nothing(monkeypatch, seam, missing):
    monkeypatch.setattr(partitioners, seam, lambda graph: None)
    if missing:
        monkeypatch.delattr(partitioners, seam)
    before = pytorch_state()
    with pytest.raises(
        torch_overlay.UnsupportedTorchError, match=f"{seam}.*2.6 to 2.16"
    ):
        torch_overlay.apply()
    assert pytorch_state() == before
    assert not torch_overlay.status().active


@pytest.mark.parametrize("already_applied", [False, True])
def test_inductors_seams_are_checked_if_the_options_need_them(
    monkeypatch, already_applied
):
    monkeypatch.setattr(scheduler.Scheduler, "can_fuse", lambda self: None)
    if already_applied:
        torch_overlay.apply()
    before = pytorch_state(), torch_overlay.status()
    with pytest.raises(torch_overlay.UnsupportedTorchError, match="can_fuse"):
        torch_overlay.apply(peak_limit="1G", replace_dp=False)
    assert (pytorch_state(), torch_overlay.status()) == before


def test_explaining_leaves_no_trace():
    before = pytorch_state()
    torch_overlay.explain(torch.nn.Linear(4, 4), torch.randn(8, 4))
    assert pytorch_state() == before


def test_its_imports_ask_nvml_so_that_a_fork_can_use_cuda(monkeypatch):
    name, seen, check = "PYTORCH_NVML_BASED_CUDA_CHECK", [], switch.check
    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(
        switch, "check", lambda need: seen.append(os.environ.get(name)) or check(need)
    )
    torch_overlay.apply(compile=True)
    assert seen == ["1"]
    assert name not in os.environ
