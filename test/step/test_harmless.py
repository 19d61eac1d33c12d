"""Measuring leaves a script as it found it."""

import gc
import inspect
import threading
import weakref

import pytest
from support import chain, CompiledChain

import torch
import torch_overlay
from torch_overlay._measure import watch
from torch_overlay._step.agenda import Agendas
from torch_overlay._ways.graph_call import GraphCall


def with_ample_memory():
    torch_overlay.apply(memory_limit="1TiB")
    return CompiledChain(layers=2, rows=64)


def has_left_its_first_plan():
    return "save little" not in torch_overlay.status().graphs[-1].reason


class Strict(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return NotImplemented


class HalfBuilt(torch.Tensor):
    def __tensor_flatten__(self):
        return ["missing"], None

    @staticmethod
    def __tensor_unflatten__(*args):
        raise NotImplementedError


def test_tensors_that_are_merely_alive_do_not_matter():
    weight = torch.ones(4, 4, requires_grad=True)
    with torch.no_grad():
        stale = weight[0]
        weight.mul_(0.5)
    alive = [stale, *(torch.ones(4).as_subclass(each) for each in (Strict, HalfBuilt))]
    with_ample_memory().train(2)
    assert torch_overlay.status().step and len(alive) == 3


@pytest.mark.parametrize("leaves_a_forward", [False, True])
def test_each_pass_may_have_a_thread_of_its_own(leaves_a_forward):
    script, losses = with_ample_memory(), []

    def in_a_thread(function):
        thread = threading.Thread(target=function)
        thread.start()
        thread.join()

    if leaves_a_forward:
        in_a_thread(script.loss)
    for _ in range(4):
        in_a_thread(lambda: losses.append(script.loss().backward()))
        script.update()
    assert len(losses) == 4 and has_left_its_first_plan()


def test_passes_that_are_all_new_are_measured_ever_more_rarely(monkeypatch):
    script, kept, censuses, stock = with_ample_memory(), [], [], watch.Census
    monkeypatch.setattr(
        watch, "Census", lambda *a, **k: censuses.append(1) or stock(*a, **k)
    )
    for _ in range(30):
        script.train()
        kept.append(script.loss())
    assert len(censuses) <= 13


def test_a_backward_that_no_update_can_follow_ends_the_measuring():
    script = with_ample_memory()
    script.optimizer = None
    loss = script.loss()
    assert torch.autograd._profiler_enabled()
    loss.backward()
    assert not torch.autograd._profiler_enabled()


def test_an_execution_trace_comes_first(tmp_path):
    script, path = with_ample_memory(), tmp_path / "trace.json"
    script.loss().backward()
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
    try:
        observer.start()
        torch.ones(4).cumsum(0)
    finally:
        observer.unregister_callback()
    assert "aten::cumsum" in path.read_text()


def test_a_model_that_is_dropped_while_it_is_measured_is_freed():
    script = with_ample_memory()
    script.loss().backward()
    weight = weakref.ref(script.inputs[1])
    del script
    gc.collect()
    assert torch.autograd._profiler_enabled() and weight() is None


@pytest.mark.parametrize("place", ["forward", "backward", "choice"])
def test_ctrl_c_is_not_swallowed_and_leaves_no_profiler(monkeypatch, place):
    def interrupt(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    script = with_ample_memory()
    script.train()
    if place == "backward":
        handle = script.inputs[1].register_hook(interrupt)
    else:
        target = (GraphCall, "run") if place == "forward" else (Agendas, "first")
        monkeypatch.setattr(*target, interrupt)
    with pytest.raises(KeyboardInterrupt):
        script.train()
    assert not torch.autograd._profiler_enabled()
    if place == "backward":
        handle.remove()
    script.update()
    script.train(3)
    assert has_left_its_first_plan()


@pytest.mark.skipif(
    "recompile_limit" not in inspect.signature(torch.compile).parameters,
    reason="torch.compile has no recompile_limit",
)
def test_a_functions_own_recompile_limit_counts_only_its_traces(recwarn):
    script = with_ample_memory()
    script.compiled = torch.compile(chain, backend="aot_eager", recompile_limit=1)
    script.train(4)
    assert "Compiled" in script.loss().grad_fn.name() and has_left_its_first_plan()
    roomy = torch.compile(
        lambda x: x.cos().sum(), backend="aot_eager", dynamic=False, recompile_limit=32
    )
    for rows in range(2, 12):
        roomy(torch.ones(rows, requires_grad=True)).backward()
    assert not [each for each in recwarn if "recompile_limit" in str(each.message)]


def test_plans_are_added_while_guards_are_skipped():
    script = with_ample_memory()
    script.train()
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        script.train(3)
    assert has_left_its_first_plan()


def test_planning_shows_in_pytorchs_compile_times():
    torch._dynamo.utils.compilation_time_metrics.clear()
    with_ample_memory().train(4)
    names, _ = torch._dynamo.utils.compile_times("csv")
    assert {"torch_overlay.plan", "torch_overlay.compile_plan"} <= set(names)


def test_a_backward_within_a_compiled_step_adds_no_graph():
    script = with_ample_memory()

    @torch.compile(backend="aot_eager")
    def step():
        chain(*script.inputs).backward()

    for _ in range(3):
        step()
        script.update()
    assert [graph.name for graph in torch_overlay.status().graphs] == ["0/0", "0/0.1"]
