"""Room for what an allocator wastes, and for allocators that report nothing."""

import random

import pytest
from support import CompiledChain, live_bytes

import torch
import torch_overlay
from torch._inductor.runtime.benchmarking import benchmarker
from torch_overlay._cli.probe import observe
from torch_overlay._measure import allocator, meter
from torch_overlay._patching import plans, traced_frame
from torch_overlay._state import state
from torch_overlay._step import training


CPU, GPU, MIB = torch.device("cpu"), torch.device("cuda", 0), 2**20


@pytest.mark.parametrize("seed", range(20))
def test_unusable_bytes_are_the_free_ones_in_pages_that_must_stay(monkeypatch, seed):
    """Judged by marking each MiB."""
    choices, listed, expected = random.Random(seed), [], 0
    for _ in range(6):
        is_free = choices.random() < 0.5
        sizes = [choices.randint(1, 50) for _ in range(choices.randint(1, 5))]
        sizes[-1] += -sum(sizes) % 20
        blocks = [(n, (i % 2 == 0) == is_free) for i, n in enumerate(sizes)]
        device, pool, is_expandable = (choices.random() < p for p in (0.2, 0.2, 0.5))
        free = [each for size, each in blocks for _ in range(size)]
        page = 20 if is_expandable else len(free)
        pages = [free[i : i + page] for i in range(0, len(free), page)]
        expected += sum(sum(p) for p in pages if not device and (pool or not all(p)))
        states = {True: "inactive", False: "active_allocated"}
        listed.append(
            {
                "device": int(device),
                "total_size": len(free) * MIB,
                "segment_type": "large",
                "segment_pool_id": (0, int(pool)),
                "is_expandable": is_expandable,
                "blocks": [{"size": n * MIB, "state": states[f]} for n, f in blocks],
            }
        )
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: listed)
    assert allocator.unusable_bytes(GPU) == expected * MIB


def short_of_memory():
    script = CompiledChain()
    script.inputs[0].requires_grad_(False)
    script.limit = live_bytes() + 3 * MIB
    return script


def said(recwarn):
    return [str(w.message) for w in recwarn if "torch_overlay" in str(w.message)]


@pytest.mark.parametrize(
    "waste",
    [
        "at once",
        "under a size",
        pytest.param("with the shares", marks=pytest.mark.slow),
    ],
)
def test_a_share_of_the_device_leaves_room_for_its_waste(monkeypatch, waste):
    script, stop, wasted = short_of_memory(), meter.Meter.stop, MIB // 2

    def stop_wastefully(running):
        has_shares = len(state._records) > 1
        running.unusable = wasted * (has_shares or waste != "with the shares")
        return stop(running)

    monkeypatch.setattr(meter.Meter, "stop", stop_wastefully)
    monkeypatch.setattr(training, "limit_in_bytes", lambda *_: script.limit)
    torch_overlay.apply(memory_limit=script.limit if waste == "under a size" else "9%")
    script.train(7)
    status, is_share = torch_overlay.status(), waste != "under a size"
    assert (observe(script.train)[0] <= 3 * MIB - wasted) == is_share
    assert len(status.graphs) == 2 + (waste == "with the shares")
    assert status.step.unusable == wasted
    assert "512 KiB more is reserved and unusable" in str(status).replace(".00", "")
    assert ("so plans get" in str(status)) == is_share


@pytest.mark.parametrize("backend", ["cudaMallocAsync", "pluggable"])
def test_an_allocator_that_reports_nothing_keeps_the_frugal_plan(monkeypatch, backend):
    assert not traced_frame.why_pinned([GPU], False)
    monkeypatch.setattr(allocator, "backend", lambda: backend)
    assert backend in traced_frame.why_pinned([GPU], False)


@pytest.mark.parametrize("tuned_step", [0, 1])
def test_autotunings_memory_is_not_the_steps(recwarn, tuned_step):
    def tune():
        benchmarker.benchmark_cpu(lambda: torch.empty(4 * MIB), warmup=1, rep=1)

    script = short_of_memory()
    torch_overlay.apply(memory_limit=script.limit)
    for step in range(6):
        script.before_the_backward = tune if step == tuned_step else lambda: None
        script.train()
    assert 2.5 * MIB < observe(script.train)[0] <= 3 * MIB
    assert torch_overlay.status().step.peak <= script.limit
    assert ["autotuned" in each for each in said(recwarn)] == [True]


@pytest.mark.parametrize("warm_up", [1, 2])
def test_a_capture_is_neither_measured_nor_compiled_in(monkeypatch, warm_up):
    script, seen = short_of_memory(), []
    torch_overlay.apply(memory_limit=script.limit)
    script.train(warm_up)
    compiles = len(torch_overlay.status().graphs)
    with monkeypatch.context() as patch:
        patch.setattr(plans.current_training().scheduler(CPU), "on_gpu", True)
        patch.setattr(allocator, "is_capturing", lambda: True)
        script.before_the_backward = lambda: seen.append(
            torch.autograd._profiler_enabled()
        )
        script.train()
    assert seen == [False] and len(torch_overlay.status().graphs) == compiles
    script.train(3)
    assert "its share" in torch_overlay.status().graphs[-1].reason


def test_the_legacy_profilers_deprecation_is_not_passed_on(recwarn):
    script = short_of_memory()
    torch_overlay.apply(memory_limit=script.limit)
    script.train(2)
    assert torch_overlay.status().step
    assert not [w for w in recwarn if "profiler" in str(w.message)]


def test_a_pytorch_without_the_legacy_profiler_is_refused(monkeypatch):
    monkeypatch.delattr(torch.autograd.profiler_legacy, "_enable_profiler_legacy")
    with pytest.raises(torch_overlay.UnsupportedTorchError, match="profiler_legacy"):
        torch_overlay.apply(memory_limit="1GiB")
    assert not torch_overlay.status().active
    torch_overlay.apply(peak_limit="1GiB")


@pytest.mark.parametrize(
    "capability, given, kib", [(8, "", 8320), (9, "", 32768), (9, ":16:8", 128)]
)
def test_the_workspace_of_cublas(capability, given, kib, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", given)
    assert allocator.workspace_bytes(GPU) == 1024 * kib


def test_a_new_plan_leaves_room_for_autotuning(monkeypatch):
    def saved_bytes(tuning):
        monkeypatch.setattr(allocator, "tuning_bytes", lambda _: tuning)
        torch.compiler.reset()
        script = short_of_memory()
        with torch_overlay.applied(memory_limit=script.limit):
            script.train(4)
            return torch_overlay.status().graphs[-1].saved_bytes

    assert saved_bytes(MIB // 2) < saved_bytes(0)
