"""What watching a step says, and what it leaves alone."""

import gc
import json
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import (
    chain,
    chain_inputs,
    CompiledChain,
    gradients,
    live_bytes,
    needs_data_dependent_shapes,
    python,
)

import torch
import torch_overlay
from torch.profiler import profile, ProfilerActivity, schedule
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.rewrites import accumulation
from torch_overlay._measure import watch
from torch_overlay._ways.graph_call import GraphCall


@pytest.fixture
def script():
    """Under a limit that needs some recomputation, whatever other tests still hold."""
    script = CompiledChain()
    torch_overlay.apply(memory_limit=live_bytes() + 3 * 2**20)
    return script


@contextmanager
def said():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if "torch_overlay" in str(w.message)]


def reasons():
    return [graph.reason for graph in torch_overlay.status().graphs]


def test_a_settled_step_is_not_measured(script, monkeypatch):
    script.train(4)
    assert "its share of memory_limit" in reasons()[-1]
    monkeypatch.setattr(watch, "Meter", None)
    script.train(20)
    assert len(reasons()) == 2


def test_status_sets_the_peak_beside_the_limit(script):
    assert "no step has been measured yet" in str(torch_overlay.status())
    script.train(4)
    status = torch_overlay.status()
    peak, _ = observe(script.train)
    assert status.step.limit == status.options["memory_limit"]
    assert status.step.peak - status.step.resting == pytest.approx(peak, rel=0.01)
    assert [(each.name, each.runs) for each in status.step.graphs] == [("0/0.1", 1)]
    assert "rests between steps" in str(status)


@pytest.mark.parametrize("start", [0, 1, 2])
def test_a_profiler_may_start_between_a_forward_and_its_backward(script, start):
    script.train(start)
    loss = script.loss()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss.backward()
    names = {event.name for event in profiler.events()}
    assert "aten::mm" in names
    assert {name for name in names if "overlay" in name} <= {accumulation.NAME}
    script.train(5)
    assert "its share of memory_limit" in reasons()[-1]


def test_a_scheduled_profiler_records_each_of_its_steps(script):
    counts = []

    def count(profiler):
        counts.append(
            sum(e.name == "Optimizer.step#SGD.step" for e in profiler.events())
        )

    plan = schedule(wait=1, warmup=1, active=2)
    with profile(schedule=plan, on_trace_ready=count) as profiler:
        for _ in range(12):
            script.train()
            profiler.step()
    assert counts == [2, 2, 2]
    assert "its share of memory_limit" in reasons()[-1]


def test_under_a_lasting_profiler_plans_stay_frugal_with_a_warning(script):
    with said() as messages, profile():
        script.train(10)
    assert ["while a profiler runs" in each for each in messages] == [True]
    assert ["save little" in each for each in reasons()] == [True]


@pytest.mark.parametrize("leave", [torch_overlay.revert, torch.compiler.reset])
def test_no_profiler_is_left_running(script, leave):
    loss = script.loss()
    assert torch.autograd._profiler_enabled()
    leave()
    assert not torch.autograd._profiler_enabled()
    loss.backward()


def test_compiled_code_keeps_working_after_revert(script):
    script.train(4)
    expected, _ = observe(script.train)
    torch_overlay.revert()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert observe(script.train)[0] == expected


def test_a_loader_that_forks_does_not_inherit_the_profiler(script):
    loss = script.loss()
    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        collate_fn=lambda _: torch.autograd._profiler_enabled(),
        multiprocessing_context="fork",
    )
    assert torch.autograd._profiler_enabled() and list(loader) == [False]
    loss.backward()


@pytest.mark.parametrize("stance", ["eager_on_recompile", "fail_on_recompile"])
def test_a_graph_that_may_not_compile_again_keeps_its_first_plan(script, stance):
    script.train()
    frugal, _ = observe(script.train)
    with said() as messages, torch.compiler.set_stance(stance):
        script.train(4)
        assert observe(script.train)[0] == frugal
    assert ["keeps its first plan" in each for each in messages] == [True]


def test_reaching_the_recompile_limit_is_said():
    torch_overlay.apply(memory_limit="100GiB")
    loss = torch.compile(chain, backend="aot_eager", dynamic=False)
    with said() as messages, torch._dynamo.config.patch(cache_size_limit=1):
        for rows in (8, 16):
            loss(*chain_inputs(2, rows)).backward()
    assert ["recompile_limit" in each for each in messages] == [True]


def test_a_script_with_no_module_and_no_graph_is_told(script):
    script.compiled = chain
    with said() as messages:
        script.train(2)  # it may update some other model first
    assert not messages
    with said() as messages:
        script.train(3)
    assert ["memory_limit is unused" in m for m in messages] == [True]


@pytest.mark.parametrize("body", ["import torch", "import torch._dynamo"])
def test_run_says_so_at_the_end(tmp_path, body):
    (tmp_path / "idle.py").write_text(body)
    result = python(
        "-m", "torch_overlay", "run", "--memory-limit=auto", tmp_path / "idle.py"
    )
    assert result.returncode == 0
    assert result.stderr.count("memory_limit is unused") == 1


def test_a_backend_without_the_partitioner_is_named():
    torch_overlay.apply(memory_limit="100GiB")
    with said() as messages:
        CompiledChain("eager").train(4)
    assert "memory_limit is unused, since the backend 'eager'" in messages[0]


@needs_data_dependent_shapes
def test_a_graph_that_cannot_be_modelled_is_still_measured(script):
    def loss(x, *weights):
        unbounded = x.repeat_interleave((x[:, 0] > 0) + 1, 0)
        return chain(x.repeat(8, 1), *weights) + unbounded.sum()

    script.compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    shapes = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with said() as messages, shapes:
        script.train(5)
    assert len(reasons()) == 1 and len(messages) == 2
    assert "depends on data" in messages[0] and "a step took" in messages[1]


@pytest.mark.parametrize(
    "cause, advice",
    [("resting", "lighter optimizer"), ("outside", "smaller batch")],
)
def test_the_warning_names_the_largest_cause(script, cause, advice):
    kept = torch.ones(2**25 if cause == "resting" else 1)
    with said() as messages:
        for _ in range(4):
            loss = script.loss() * kept[0]
            (loss + torch.ones(2**25 if cause == "outside" else 1)[0]).backward()
            script.optimizer.step()
    assert [advice in each for each in messages] == [True]


def test_watching_keeps_no_tensor_alive(script):
    script.train(3)
    gc.disable()
    try:
        passing = torch.ones(8)
        storage = torch.multiprocessing.reductions.StorageWeakRef(
            passing.untyped_storage()
        )
        script.compiled(passing.new_ones(64, 16), *script.inputs[1:]).backward()
        del passing
        assert storage.expired()
    finally:
        gc.enable()


def test_a_model_that_is_deleted_after_a_measured_step_is_freed():
    torch_overlay.apply(memory_limit="100GiB")
    script = CompiledChain()
    idle = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    script.train(2)
    assert not idle.state and not torch.autograd._profiler_enabled()
    weight = weakref.ref(script.inputs[1])
    del script
    gc.collect()
    assert weight() is None


def test_training_in_another_thread(script):
    script.train(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(script.train, 4).result()
        assert not pool.submit(torch.autograd._profiler_enabled).result()
    assert "its share of memory_limit" in reasons()[-1]


@pytest.mark.slow
def test_compiled_autograd():
    """Its backward frees saved tensors only as it ends, and so needs more room."""
    script = CompiledChain()
    torch_overlay.apply(memory_limit=live_bytes() + 5 * 2**20)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        script.train(4)
        script.loss().backward()
    expected = gradients(chain(*script.inputs), script.inputs)
    actual = [weight.grad for weight in script.inputs[1:]]
    torch.testing.assert_close(actual, list(expected[1:]))
    assert "its share of memory_limit" in reasons()[-1]


SECOND_RUN = """
import json, torch, torch_overlay
from torch._dynamo.utils import counters

def loss(x, *weights):
    for weight in weights:
        x = (x @ weight).cos()
    return x.sum()

torch_overlay.apply(memory_limit="2.5MiB")
weights = [torch.randn(16, 16, requires_grad=True) for _ in range(8)]
optimizer, compiled = torch.optim.Adam(weights), torch.compile(loss)
for rows in (512, 600, 600, 600, 4096, 4096, 4096):
    compiled(torch.randn(rows, 16), *weights).backward()
    optimizer.step()
    optimizer.zero_grad()
status = torch_overlay.status()
print(json.dumps([[g.from_cache for g in status.graphs], status.step.peak]))
"""


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its cache is off by default")
@pytest.mark.slow
def test_a_second_run_finds_every_plan_in_the_cache(tmp_path):
    runs = [
        python("-c", SECOND_RUN, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        for _ in range(2)
    ]
    assert runs[0].returncode == 0, runs[0].stderr[-3000:]
    (first, peak), (second, again) = (json.loads(run.stdout) for run in runs)
    # The first runs op by op, so Inductor has nothing to store for it.
    assert (first, second) == ([False] * 4, [False, True, True, True])
    assert again == peak <= 2.5 * 2**20


def test_a_footprint_counts_the_copies_of_small_inputs(script, monkeypatch):
    def loss(x, *weights):
        return chain((x + shift).sin(), *weights)

    def run(call, compiled, plan, args, may_leave):
        outputs = stock(call, compiled, plan, args, may_leave)
        saved, given = (
            {t.untyped_storage().data_ptr(): t.nbytes for t in tensors}
            for tensors in (outputs[0].grad_fn.saved_tensors, args)
        )
        copies.append(shift.nbytes in saved.values())
        assert call.held == sum(saved[key] for key in saved.keys() - given.keys())
        return outputs

    stock, shift, copies = GraphCall.run, torch.randn(16), []
    monkeypatch.setattr(GraphCall, "run", run)
    script.compiled = torch.compile(loss, backend="aot_eager")
    script.train(4)
    assert any(copies)


def test_with_ample_memory_a_graphs_backward_is_pytorchs_alone(monkeypatch):
    script = CompiledChain()
    torch_overlay.apply(memory_limit="1GiB")
    script.train(10)
    monkeypatch.setattr(GraphCall, "_attach", None)
    script.train(3)
    assert torch_overlay.status().work.recomputed == 0
