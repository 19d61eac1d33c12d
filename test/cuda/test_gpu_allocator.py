"""CUDA's allocator under a limit: its segments, its statistics, and paged state."""

import ctypes
import warnings

import pytest
from support import CompiledChain, python
from uses import assert_as_on_stock, batch, each_checkpointed, gradients, Stack

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch_overlay._measure import capacity, segments
from torch_overlay._measure.census import Census
from torch_overlay._measure.gauges import GpuGauge
from torch_overlay._measure.meter import Meter
from torch_overlay._measure.rates import Rates


pytestmark = pytest.mark.any_device
GPU, MIB, GIB = torch.device("cuda", 0), 2**20, 2**30


def block_of(size, device=GPU):
    return torch.empty(int(size), dtype=torch.uint8, device=device)


@pytest.fixture
def allocator(monkeypatch):
    """It starts and ends with no settings."""
    for name in segments._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    torch.cuda.init()
    yield
    torch_overlay.revert()
    for text in ("expandable_segments:False", ""):
        segments._set(text)
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()


def is_expandable():
    with torch.cuda.stream(torch.cuda.Stream()):
        address = (_kept := block_of(64 * MIB)).data_ptr()
        listed = torch.cuda.memory_snapshot()
    del _kept
    torch.cuda.empty_cache()
    (own,) = (s for s in listed if 0 <= address - s["address"] < s["total_size"])
    return own["is_expandable"]


@pytest.mark.parametrize("limit", ["auto", "80%"])
def test_segments_expand_until_revert(allocator, limit):
    for _ in range(2):
        torch_overlay.apply(memory_limit=limit)
        assert is_expandable()
        torch_overlay.revert()
        assert not is_expandable() and not segments._settings()


FROM_THE_START = """
import torch, torch_overlay
torch_overlay.apply(memory_limit="auto")
assert not torch.cuda.is_initialized()
kept = torch.ones(9).cuda()
print([each["is_expandable"] for each in torch.cuda.memory_snapshot()])
"""


@pytest.mark.slow
def test_apply_does_not_start_cuda_and_its_first_segment_expands():
    result = python("-c", FROM_THE_START)
    assert result.stdout == "[True]\n", result.stderr


@pytest.mark.parametrize(
    "because", [*segments._VARIABLES, "call", "size", "driver", "backend"]
)
def test_segments_are_left_alone(allocator, monkeypatch, because):
    if because in segments._VARIABLES:
        monkeypatch.setenv(because, "max_split_size_mb:128")
    elif because == "call":
        segments._set("max_split_size_mb:128")
    elif because == "driver":
        monkeypatch.setattr(
            segments, "_NEEDED_ATTRIBUTES", (103, 104)
        )  # Windows' handles
    elif because == "backend":
        monkeypatch.setattr(segments, "backend", lambda: "cudaMallocAsync")
    torch_overlay.apply(memory_limit="1GiB" if because == "size" else "auto")
    assert not is_expandable()


def test_a_revert_before_cuda_starts_leaves_them_alone(allocator, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_call", (queued := []).append)
    torch_overlay.apply(memory_limit="auto")
    torch_overlay.revert()
    queued[-1]()
    assert not is_expandable()


@pytest.mark.parametrize(
    "text", ["max_split_size_mb:128", "expandable_segments:True,max_split_size_mb:128"]
)
def test_revert_keeps_what_the_script_has_set_since(allocator, text):
    torch_overlay.apply(memory_limit="auto")
    segments._set(text)
    torch_overlay.revert()
    assert (segments._settings(), is_expandable()) == (text, "expandable" in text)


def test_a_pool_of_the_scripts_own_ends_them(allocator):
    torch_overlay.apply(memory_limit="auto")
    torch.cuda.MemPool()
    assert not is_expandable()


@pytest.mark.parametrize("limit", ["auto", "1GiB"])
def test_sharing_an_expandable_segment_is_warned_of(allocator, monkeypatch, limit):
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda _: "handle")
    torch_overlay.apply(memory_limit=limit)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert block_of(4).untyped_storage()._share_cuda_() == "handle"
    torch_overlay.revert()
    assert ["segments:False" in str(w.message) for w in said] == [True] * (
        limit == "auto"
    )


@pytest.mark.parametrize(
    "limit, fraction, expected",
    [("50%", 1, 40), ("auto", 1, 71.25), ("auto", 0.5, 35), (5 * GIB, 1, 5)],
)
def test_a_gpus_limit(allocator, emulated, without_values, limit, fraction, expected):
    """Of 80 GiB, what this process has reserved is its own to use."""
    _reserved = block_of(10 * GIB)
    torch.cuda.set_per_process_memory_fraction(float(fraction))
    assert capacity.limit_in_bytes(limit, GPU) == expected * GIB


@pytest.mark.parametrize("on_another_gpu", ["nothing", "allocates", "frees"])
def test_a_meter_reads_its_own_gpu_and_resets_nothing(second_gpu, on_another_gpu):
    other = block_of(70 * 512, second_gpu)
    torch.cuda.reset_peak_memory_stats()
    running = Meter(Census(GPU), GpuGauge(GPU))
    running.mark()
    first = block_of(40 * 512)
    block_of(10 * 512)
    if on_another_gpu == "allocates":
        block_of(900 * 512, second_gpu)
    elif on_another_gpu == "frees":
        del other
    running.mark()
    del first
    block_of(45 * 512)
    (start, _), _ = readings = running.stop()
    assert [((a - start) // 512, (b - start) // 512) for a, b in readings] == [
        (0, 50),
        (40, 45),
    ]
    assert torch.cuda.max_memory_allocated() == start + 50 * 512


class Blocks:
    """A script that compiles nothing, with the methods of ``CompiledChain``."""

    def __init__(self):
        self.model, self.before_the_backward = Stack(), lambda: None

    def train(self, steps=1):
        for _ in range(steps):
            loss = self.model(batch()).sum()
            self.before_the_backward()
            gradients(self.model, loss)


RESETS = {
    "never": lambda: None,
    "cuda's": lambda: torch.cuda.reset_peak_memory_stats(),
    "accelerator's": lambda: torch.accelerator.reset_peak_memory_stats(),
}


@pytest.mark.parametrize("script", [Blocks, CompiledChain])
@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("later_steps", [0, 2])
def test_a_step_that_was_not_measured_is_the_highest(script, reset, later_steps):
    def spike():
        assert not torch.autograd._profiler_enabled()
        block_of(128 * MIB)
        peaks.append(torch.cuda.max_memory_allocated())
        RESETS[reset]()

    script, peaks = script(), []
    torch.cuda.reset_peak_memory_stats()
    torch_overlay.apply(memory_limit=torch.cuda.memory_allocated() + 64 * MIB)
    script.train(8)
    script.before_the_backward = spike
    with pytest.warns(RuntimeWarning, match="Measured steps were within it") as said:
        script.train()
    script.before_the_backward = lambda: None
    script.train(later_steps)
    step = torch_overlay.status().step
    assert f"({peaks[0]} bytes)" in str(said[0].message) and step.peak == peaks[0]
    assert step.peak == step.resting + step.rest + sum(g.bytes for g in step.graphs)
    assert "beyond any measured step" in str(step)


def test_a_peak_from_before_the_first_step_is_not_a_steps(recwarn):
    torch_overlay.apply(memory_limit=torch.cuda.memory_allocated() + 64 * MIB)
    block_of(128 * MIB)
    Blocks().train(2)
    torch.cuda.reset_peak_memory_stats()
    step = torch_overlay.status().step
    assert step.peak <= step.limit and not recwarn


def test_a_model_that_is_only_a_head_is_measured():
    torch_overlay.apply(memory_limit=torch.cuda.memory_allocated() + 32 * MIB)
    head, x = nn.Linear(16, 4096), batch(1024)
    F.cross_entropy(head(x), torch.zeros(1024, dtype=torch.long)).backward()
    assert torch_overlay.status().step.resting


@pytest.fixture
def paged_training(allocator, emulated, without_values, monkeypatch):
    """Weights and gradients take 1 GiB, the state 1 and all activations 2.5."""
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def train(card):
        """Return the bytes that come over the link in a steady step."""
        torch.cuda.empty_cache()
        driver, others = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        size = ctypes.c_size_t(torch.cuda.mem_get_info()[0] - int(card))
        assert not driver.cudaMalloc(ctypes.byref(others), size)
        try:
            model = Stack(depth=16, width=1024)
            optimizer = bitsandbytes.optim.PagedAdamW32bit(model.parameters())
            for _ in range(4):
                before = emulated.counts()
                gradients(model, model(torch.randn(4096, 1024)).sum())
                optimizer.step()
            return (emulated.counts() - before).to_device
        finally:
            driver.cudaFree(others)
            for each in optimizer.page_mng.paged_tensors:
                driver.cudaFree(ctypes.c_void_p(each.data_ptr()))
            optimizer.page_mng.paged_tensors.clear()

    monkeypatch.setattr(capacity, "_GRAIN", capacity._GRAIN / 64)
    return train


def test_auto_leaves_room_for_paged_state(paged_training):
    torch_overlay.apply(memory_limit="auto")
    assert paged_training(3.25 * GIB) == 0
    step = torch_overlay.status().step
    assert 1.01 * GIB > step.paged >= GIB <= step.set_aside and "paged state" in str(
        step
    )


@pytest.mark.filterwarnings("ignore:torch_overlay")
@pytest.mark.parametrize("gib", [1.9, 2.5])
def test_paging_comes_before_spans(paged_training, gib):
    """The smaller card cannot hold the state at all, and the larger not with blocks."""
    torch_overlay.apply(memory_limit="auto")
    paged_training(gib * GIB)
    status = torch_overlay.status()
    assert not status.work.reruns
    assert (status.step.set_aside >= GIB) == (gib > 2)


def peaks_and_work(loss_of, rows):
    """Train under a limit that has room for most of what the blocks save."""
    model, peaks = Stack(depth=8), []
    gradients(model)
    start = torch.cuda.memory_allocated()
    torch_overlay.apply(memory_limit=(limit := start + 10 * MIB))
    for step, count in enumerate(rows):
        torch.cuda.reset_peak_memory_stats()
        gradients(model, loss_of(model(batch(count)), step))
        model.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated() / limit)
    return peaks, torch_overlay.status().work


@pytest.mark.filterwarnings("ignore:torch_overlay")
def test_what_a_first_pass_allocates_for_good_is_no_need_of_later_ones():
    """So does cuBLAS, for each thread."""
    lasting = []

    def loss_of(result, step):
        lasting.extend([] if step else [block_of(4 * MIB)])
        return result.square().mean()

    peaks, work = peaks_and_work(loss_of, [256, 1024, 1024, 1024])
    assert max(peaks[1:]) <= 1 and work.recomputed < 0.3


@pytest.mark.filterwarnings("ignore:torch_overlay")
def test_after_a_loss_took_more_for_its_data_later_passes_leave_it_room():
    def loss_of(result, step):
        block_of(4 * MIB * (step in (4, 7)))
        return result.square().mean()

    peaks, _ = peaks_and_work(loss_of, [2048] * 8)
    assert peaks[4] > 1 >= peaks[7]


@pytest.mark.filterwarnings("ignore:torch_overlay")
@pytest.mark.parametrize("runs_out_in", ["forward", "backward"])
def test_a_loss_that_grows_gets_what_the_scripts_checkpoints_would_free(runs_out_in):
    model, x = Stack(depth=6, run=each_checkpointed), batch(2**15)
    gradients(model)  # cuBLAS takes its workspaces
    torch.cuda.empty_cache()
    total, room = torch.cuda.mem_get_info()[1], 200 * MIB
    limit = torch.cuda.memory_allocated() + room

    def loss_of(result, is_late):
        if is_late and runs_out_in == "forward":
            parts = [torch.zeros_like(x) for _ in range(room // x.nbytes)]
            return result.sum() + parts[0].sum()
        # Small parts fit between the checkpoints' inputs, and one node has them all.
        parts = [result + place for place in range(17 if is_late else 1)]
        return sum(map(torch.sum, torch._foreach_pow(torch._foreach_pow(parts, 2), 2)))

    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + room + 40 * MIB) / total
    )
    try:
        expected = gradients(model, loss_of(model(x), True))
        torch.cuda.empty_cache()
        torch_overlay.apply(memory_limit=limit)
        for step in range(4):
            assert step < 3 or not torch_overlay.status().work.recomputed
            actual = gradients(model, loss_of(model(x), step == 3))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torch_overlay.status().work.recomputed


@pytest.mark.filterwarnings("ignore:torch_overlay")
def test_a_random_op_that_runs_out_of_memory_draws_again_what_it_would_have():
    stock, failures = torch.library.get_kernel("aten::native_dropout", "CUDA"), []

    def dropout(keys, *args):
        result = stock.call_boxed(keys, *args)
        if failures:
            raise failures.pop()
        return result

    def script():
        model, x = Stack(run=each_checkpointed), batch(4096)
        for step in range(4):
            result = model(x)
            if step == 3 and torch_overlay.status().active:
                failures.append(torch.OutOfMemoryError())
            found = gradients(model, F.dropout(result).square().mean())
        return found, torch.rand(3)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("native_dropout", dropout, "CUDA", with_keyset=True)
        limit = torch.cuda.memory_allocated() + 64 * MIB
        assert assert_as_on_stock(script, {"memory_limit": limit}).work.recomputed


@pytest.mark.parametrize("matmuls, is_measured", [(2, False), (20, True)])
def test_rates_are_measured_only_for_a_step_that_outweighs_the_test(
    emulated, without_values, matmuls, is_measured
):
    before = emulated.counts()
    launch, link = Rates(GPU).times(GIB, matmuls * 2 * 4096**3, True)
    assert bool((emulated.counts() - before).launches) == is_measured
    assert launch > 0 and 20_000 < link < 40_000
