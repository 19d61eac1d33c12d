"""Passes that follow a schedule: their work, their status and the host's cost."""

import gc
import sys

import pytest
from support import live_bytes, python, ROOT
from uses import (
    assert_as_on_stock,
    batch,
    Block,
    each_checkpointed,
    gradients,
    in_turn,
    NO_ROOM,
    Stack,
)

import torch
import torch_overlay
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli.probe import observe
from torch_overlay._schedule.terms import Way
from torch_overlay._state import state
from torch_overlay._step.calls import Hold
from torch_overlay._step.guard import Guard
from torch_overlay._step.passes import Stage


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")


def latest_pass():
    return state.regions.training.all_schedulers[0].finished


def script(run=in_turn, block=Block, depth=12):
    model, x = Stack(block, depth, run=run), batch(8192)

    def step():
        model(x).sum().backward()
        model.zero_grad()

    return step, x.nbytes


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
def test_steady_steps_do_the_same_work_and_the_guard_none(run, monkeypatch):
    step, stream = script(run)
    torch_overlay.apply(memory_limit=live_bytes() + 70 * stream)
    step(), step()
    monkeypatch.setattr(Guard, "_free_saved", None)
    works = {(step(), torch_overlay.status().work) for _ in range(20)}
    assert len(works) == 1 and latest_pass().stage is Stage.PLANNED


@pytest.mark.parametrize("streams", [30, 50, 70])
@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
def test_status_has_about_the_share_that_runs_again(run, streams):
    """FLOPs are the judge, though they miss the element-wise ops.

    A checkpoint runs the first of a block's two matmuls again, a sixth of the step.
    The profiler also counts the second, which the checkpoint stops as it begins.
    """
    plain = observe(script()[0])[1]
    step, stream = script(run)
    torch_overlay.apply(memory_limit=live_bytes() + streams * stream)
    step(), step()
    share = (observe(step)[1] - plain) / (plain / 6)
    ways = [each.option.way for each in latest_pass().agenda.schedule.choices]
    share -= ways.count(Way.CHECKPOINT) / len(ways)
    assert share - 0.05 <= torch_overlay.status().work.recomputed <= share + 0.3


def test_status_counts_the_checkpoints_that_stay():
    class Counting(Block):
        def forward(self, x):
            self.norm.bias.data.add_(0)
            return super().forward(x)

    def reentrant_with_hooks(blocks, x):
        for block in blocks[1:]:
            block.up.register_forward_hook(lambda *_: None)
            x = checkpoint(block, x, use_reentrant=True)
        return blocks[0](x)

    torch_overlay.apply(memory_limit="1GiB")
    for _ in range(3):
        gradients(Stack(Counting, run=each_checkpointed))
    assert torch_overlay.status().work.recomputed == 1
    gradients(Stack(run=reentrant_with_hooks))
    assert "2 of the script's checkpoints also run again" in str(torch_overlay.status())


def test_a_checkpointed_forward_is_no_higher_than_the_scripts():
    class Deep(Block):
        def forward(self, x):
            for _ in range(6):
                x = super().forward(x)
            return x

    model, x = Stack(Deep, run=each_checkpointed), batch(2048)

    def step():
        cache = torch.ones(2**22)  # so the forward has the peak
        loss = model(x).sum() + cache[0]
        del cache
        gradients(model, loss)

    own = observe(step)[0]
    torch_overlay.apply(memory_limit=NO_ROOM)
    step(), step()
    assert observe(step)[0] <= 1.02 * own and torch_overlay.status().work.recomputed


def test_a_backward_within_a_forward_that_keeps_nothing(only_the_guard):
    class Sloped(Block):
        def forward(self, x):
            (slope,) = torch.autograd.grad(self.mlp(x).sum(), x, create_graph=True)
            return x + slope

    def steps():
        model = Stack(Sloped, run=each_checkpointed)
        return [gradients(model) for _ in range(3)]

    assert assert_as_on_stock(steps, {"memory_limit": NO_ROOM}).work.recomputed


def test_one_compiled_function_brings_no_checkpoint_back():
    model, runs = Stack(run=each_checkpointed), []
    model.blocks[0].up.register_forward_hook(lambda *_: runs.append(1))
    double = torch.compile(lambda loss: 2 * loss, backend="aot_eager")
    torch_overlay.apply(memory_limit="1GiB")
    for _ in range(4):
        runs.clear()
        double(model(batch()).sum()).backward()
    assert len(runs) == 1 and torch_overlay.status().graphs


def test_blocks_that_the_script_compiles_are_offloaded(tmp_path, only_the_guard):
    def steps():
        model, x = Stack(depth=12), batch(4096)
        for block in model.blocks if torch_overlay.status().active else ():
            block.compile(backend="aot_eager")
        return [gradients(model, model(x).square().mean()) for _ in range(3)]

    options = {"memory_limit": live_bytes() + 2**20, "offload": tmp_path}
    assert assert_as_on_stock(steps, options, rtol=1e-4, atol=1e-5).work.offloaded


def calls_of_ours(work):
    count, ours = 0, str(ROOT / "torch_overlay")

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(ours)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_a_measured_pass_is_linear_in_its_calls():
    def work(count):
        def run(blocks, x):
            for place in range(count):
                x = blocks[place % 2](x).clone().tanh_()
            return x

        with torch_overlay.applied(memory_limit="1GiB"):
            return calls_of_ours(lambda: gradients(Stack(depth=2, run=run)))

    assert work(200) < 2.1 * work(100)


def test_pricing_a_scan_is_linear_in_its_length():
    def work(length):
        class Scan(Block):
            def forward(self, x):
                total = 0
                for _ in range(length):
                    x = x + 1
                    total = total + (x + 1).sin()
                return self.mlp(total)

        with torch_overlay.applied(memory_limit=NO_ROOM):
            return calls_of_ours(lambda: gradients(Stack(Scan, 2)))

    assert work(200) < 2.1 * work(100)


@pytest.mark.parametrize("holds", [Hold.TAPED, Hold.HOOKED])
def test_our_objects_do_not_grow_old_in_the_collector(holds, monkeypatch):
    step = script(each_checkpointed, depth=100)[0]
    generations, own = [], gc.get_threshold()
    if holds is Hold.HOOKED:
        monkeypatch.setattr("torch_overlay._schedule.options._TAPE", 10**6)
    torch_overlay.apply(memory_limit=NO_ROOM)
    step(), step()

    def note(phase, facts):
        if phase == "start" and state.regions.training.all_schedulers[0].holdings:
            generations.append(facts["generation"])

    gc.callbacks.append(note)
    gc.set_threshold(200, 2, 10)
    try:
        step()
        assert gc.get_threshold() == (200, 2, 10)
    finally:
        gc.callbacks.remove(note)
        gc.set_threshold(*own)
    assert set(generations) == {0}


LAZY = """
import sys, torch, torch_overlay
from torch._functorch import partitioners

stock = partitioners.choose_saved_values_set
torch_overlay.apply(memory_limit="1GiB")
layers = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2)]
model = torch.nn.Sequential(*layers)
model(torch.ones(4)).sum().backward()
print(partitioners.choose_saved_values_set is stock)
print("torch._inductor.graph" in sys.modules)
torch.compile(model, backend="aot_eager")(torch.ones(4)).sum().backward()
print(partitioners.choose_saved_values_set is stock, len(torch_overlay.status().graphs))
"""


def test_the_compilers_seams_wait_until_something_compiles():
    result = python("-c", LAZY)
    assert result.stdout.split() == ["True", "False", "False", "1"], result.stderr


def test_a_compiler_that_differs_is_left_alone_with_a_warning(monkeypatch):
    monkeypatch.setattr("torch._inductor.scheduler.Scheduler.can_fuse", lambda self: 0)
    torch_overlay.apply(memory_limit="1GiB")
    with pytest.warns(RuntimeWarning, match="no hold on compiled graphs.*can_fuse"):
        gradients(torch.compile(Stack(), backend="aot_eager"))


def test_a_call_that_is_left_to_its_checkpoint_fetches_nothing(tmp_path, slow_copies):
    model, x = Stack(run=each_checkpointed), batch(4096)
    torch_overlay.apply(memory_limit="100MiB", offload=tmp_path)
    gradients(model, model(x).sum())
    expected = gradients(model, model(x).sum())
    loss = model(x).sum()
    (scheduler,) = state.regions.training.all_schedulers
    scheduler.stash.learn_of(calls := scheduler.holdings.calls)
    scheduler.stash.offload(2**40, False)
    saved = sum(each.away for each in calls)
    for each in calls:
        each.hand_over()
    slow_copies.clear()
    torch.testing.assert_close(gradients(model, loss), expected, rtol=0, atol=0)
    assert sum(slow_copies) <= len(calls) * x.nbytes < saved


def test_a_gradient_that_a_loss_has_written_to_is_still_added_to_in_place():
    """So does Liger's, whose tied head would otherwise take a third copy."""

    class Early(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, table):
            ctx.save_for_backward(torch.zeros_like(table)[None].add_(1)[0].detach())
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            return None, *ctx.saved_tensors

    model, table = Stack(run=each_checkpointed), torch.ones(2**20, requires_grad=True)

    def step():
        table.grad, rows = None, table[:16]
        Early.apply(result := model(batch() * rows), table).add(result.sum()).backward()

    own = observe(step)[0]
    torch_overlay.apply(memory_limit=NO_ROOM)
    step(), step()
    assert observe(step)[0] < own + table.nbytes / 2


@pytest.mark.parametrize("passes, stage", [(1.5, Stage.PLANNED), (3, Stage.AMPLE)])
def test_memory_is_ample_once_two_passes_would_fit(passes, stage):
    step, _ = script()
    torch_overlay.apply(memory_limit=live_bytes() + int(passes * observe(step)[0]))
    for _ in range(4):
        step()
    assert latest_pass().stage is stage


@pytest.mark.parametrize("passes, recomputed", [(4, 1), (40, 0)])
def test_a_first_pass_with_checkpoints_keeps_only_with_plenty_of_room(
    passes, recomputed
):
    limit = passes * observe(script()[0])[0]
    step, _ = script(each_checkpointed)
    torch_overlay.apply(memory_limit=live_bytes() + limit)
    step()
    assert torch_overlay.status().work.recomputed == pytest.approx(recomputed, abs=0.1)


def test_a_script_that_never_updates_gets_its_plans_in_the_end():
    model, x = Stack(depth=2), batch(1)
    _optimizer = torch.optim.Adam(model.parameters())
    torch_overlay.apply(memory_limit="1GiB")
    waits = []
    for _ in range(300):
        model(x).sum().backward()
        waits.append(state.regions.training.all_schedulers[0].awaits_state)
    assert waits[100] and not waits[-1]


def test_status_is_of_the_latest_pass_even_if_that_was_left_alone():
    model = Stack(depth=12)
    torch_overlay.apply(memory_limit=live_bytes() + 20 * 2**20)
    works = []
    for rows in (8192, 64, 64, 64):
        gradients(model, model(batch(rows)).sum())
        works.append(torch_overlay.status().work.recomputed)
    assert works[0] > 0 == works[-1]


def test_a_call_that_its_checkpoint_took_as_it_ended_is_not_planned_as_free():
    """The second block runs an op that the first one's trial has not proven."""

    class Varying(Block):
        def forward(self, x):
            return super().forward(x.cos() if self is model.blocks[1] else x)

    model, x = Stack(Varying, 8, run=each_checkpointed), batch(4096)
    step = lambda: gradients(model, model(x).sum())  # noqa: E731
    torch_overlay.apply(memory_limit=live_bytes() + observe(step)[0])
    step(), step()
    first, *others = latest_pass().agenda.slots(0)[1].options
    assert first.way is Way.CHECKPOINT and others[0].held > 4 * x.nbytes
