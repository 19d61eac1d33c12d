"""Ctrl-C, other threads and forks."""

import os
import signal
import sys
import threading

import pytest
from support import ROOT
from uses import batch, each_checkpointed, gradients, in_turn, NO_ROOM, Stack

import torch
import torch_overlay
from torch_overlay._state import state
from torch_overlay._ways.hook_stack import top_hooks


pytestmark = pytest.mark.filterwarnings("ignore")


def interrupted_at(count, work):
    """Raise at the count-th point in our code where a signal could be handled."""
    ours, left = str(ROOT / "torch_overlay"), count

    def profile(frame, event, _):
        nonlocal left
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(ours):
            left -= 1
            if not left:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return left <= 0  # a callback may have swallowed it


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it does not show its hooks")
@pytest.mark.seeds(0, 40)
@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
@pytest.mark.parametrize("is_first", [False, True], ids=["steady", "measured"])
def test_ctrl_c_at_any_moment_leaves_nothing_behind(is_first, run, seed):
    model, x = Stack(depth=2, run=run), batch(64)
    step = lambda: gradients(model, model(x).sum())  # noqa: E731
    expected, count = step(), 1 + seed
    keys = torch._C._dispatch_tls_local_exclude_set().raw_repr()
    torch_overlay.apply(memory_limit=NO_ROOM)
    while True:
        if is_first:
            torch_overlay.revert()
            torch_overlay.apply(memory_limit=NO_ROOM)
        # A notebook keeps the latest error, with its frames.
        if not (_error := interrupted_at(count, step)):
            break
        assert not torch._C._len_torch_dispatch_stack() and not state.run.get(), count
        assert top_hooks() is None, count
        assert torch._C._dispatch_tls_local_exclude_set().raw_repr() == keys, count
        assert torch.is_grad_enabled(), count
        del _error
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)
        (scheduler,) = state.regions.training.all_schedulers
        assert torch.autograd._profiler_enabled() == scheduler.watch.is_measuring, count
        count += 97 + count // 16
    assert count > 500 and torch_overlay.status().work.recomputed


@pytest.mark.any_device
@pytest.mark.parametrize("offloads", [False, True])
def test_two_threads_train_two_models(offloads, place):
    models, x, wrong = [Stack(depth=6), Stack(depth=6)], batch(512), []
    expected = {model: gradients(model, model(x).sum()) for model in models}

    def train(model):
        try:
            for _ in range(12):
                found = gradients(model, model(x).sum())
                torch.testing.assert_close(found, expected[model], rtol=0, atol=0)
        except Exception as error:
            wrong.append(error)

    torch_overlay.apply(memory_limit=NO_ROOM, offload=offloads and place)
    threads = [threading.Thread(target=train, args=[model]) for model in models]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for each in threads:
            each.start()
        for each in threads:
            each.join()
    finally:
        sys.setswitchinterval(interval)
    assert not wrong and len(state.regions.training.all_schedulers) == 2


def test_a_thread_for_each_step_keeps_what_was_learnt():
    torch_overlay.apply(memory_limit=NO_ROOM)
    model = Stack()
    for _ in range(3):
        (thread := threading.Thread(target=gradients, args=[model])).start()
        thread.join()
    (scheduler,) = state.regions.training.all_schedulers
    assert scheduler.passes == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_offloads_to_a_file_of_its_own(tmp_path, only_the_guard):
    torch_overlay.apply(memory_limit=NO_ROOM, offload=tmp_path)
    model, x = Stack(), batch()
    expected = gradients(model, model(x).sum())
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            found = gradients(model, model(x).sum())
            (scheduler,) = state.regions.training.all_schedulers
            is_right = all(map(torch.equal, found, expected))
            os._exit(not (is_right and scheduler.finished.offloaded))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    torch.testing.assert_close(gradients(model, model(x).sum()), expected)
