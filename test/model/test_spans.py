"""Checkpoints that span blocks: how few forwards they take, and when they stay out."""

import heapq
import itertools

import pytest
from support import live_bytes
from uses import (
    batch,
    Block,
    each_checkpointed,
    gradients,
    in_turn,
    Narrow,
    negate_unseen,
    NO_ROOM,
    Stack,
)

import torch
import torch_overlay
from torch_overlay._cli.probe import observe
from torch_overlay._schedule.spans import forwards, MOST_SWEEPS
from torch_overlay._state import state
from torch_overlay._step.guard import Guard
from torch_overlay._ways.taped_call import TapedCall


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")
ROWS, DEPTH = 8192, 24
STREAM = ROWS * 16 * 4


def by_brute_force(blocks, snapshots):
    """Search all schedules. A state is the next backward, and the inputs held."""
    pending, seen = [(0, blocks - 1, (0,))], set()
    while True:
        cost, due, held = heapq.heappop(pending)
        if due < 0:
            return cost
        if (due, held) in seen:
            continue
        seen.add((due, held))
        if due in held:
            heapq.heappush(pending, (cost, due - 1, tuple(sorted({*held} - {due}))))
        for start, end in itertools.product(held, range(due + 1)):
            if end == due > start:
                heapq.heappush(pending, (cost + end - start, due - 1, held))
            elif end > start:
                for kept in itertools.combinations(
                    {*held, end}, min(len({*held, end}), snapshots)
                ):
                    if 0 in kept:
                        heapq.heappush(
                            pending, (cost + end - start, due, tuple(sorted(kept)))
                        )


@pytest.fixture
def room_for(monkeypatch, only_the_guard):
    """Give the scheduler exact room for some inputs, besides the running one."""

    def set_room(snapshots):
        def make_room(self, need, firm=None):
            holdings, current = self._holdings, self.current
            holdings.drop(10**12)
            self._stash.learn_of(calls := holdings.calls)
            held = self.chain.snapshots(calls, 0)
            # In a forward, the newest input stands for the running block's.
            spare = (snapshots - held + (not current.is_over)) * STREAM
            if spare < 0 and not current.is_over:
                self.chain.drop(calls, current.calls_to_come, snapshots, 4, -spare)
            return need + max(spare, 0)

        monkeypatch.setattr(Guard, "make_room", make_room)

    return set_room


@pytest.mark.parametrize(
    "blocks, snapshots", [(5, 2), (8, 2), (7, 3), (9, 3), (11, 3), (11, 4), (9, 7)]
)
def test_the_schedule_is_the_optimum(blocks, snapshots, room_for, reruns):
    best = by_brute_force(blocks, snapshots)
    assert forwards(blocks, snapshots) == best
    room_for(snapshots)
    model, x = Stack(Narrow, blocks), batch(ROWS)
    expected = gradients(model, model(x).sum())
    torch_overlay.apply(memory_limit="256MiB")
    torch.testing.assert_close(
        gradients(model, model(x).sum()), expected, rtol=0, atol=0
    )
    assert blocks - 1 + len(reruns) == best


def under_the_floor(run=in_turn, streams=18, **options):
    """Return a model that has run once, and its batch."""
    model, x = Stack(Narrow, DEPTH, run=run), batch(ROWS)
    torch_overlay.apply(memory_limit=live_bytes() + streams * STREAM, **options)
    gradients(model, model(x).sum())
    return model, x


def test_a_trial_reads_a_result_that_came_back_from_a_file(tmp_path, monkeypatch):
    """It is then in other memory than its maker's tape knows."""
    monkeypatch.setattr(TapedCall, "_try_a_result_early", lambda *_: None)
    monkeypatch.setattr("torch_overlay._offload.stash._LEAST_BYTES", 1)
    model, x = Stack(depth=6), batch()
    expected = gradients(model, model(x).sum())
    torch_overlay.apply(memory_limit="1GiB", offload=tmp_path)
    loss = model(x).sum()
    scheduler = state.regions.training.schedulers[loss.device]
    scheduler.holdings.drop(2**40)
    scheduler.stash.learn_of(calls := scheduler.holdings.calls)
    assert scheduler.stash.offload(2**40, False)
    for call in calls:
        call.bring_back()
    assert scheduler.guard.chain.drop(calls, 0, 2, 2, 2**40)
    torch.testing.assert_close(gradients(model, loss), expected, rtol=0, atol=0)


def test_the_events_of_measuring_tiles_do_not_pass_for_tensors():
    """On the CPU they are on the same heap, and spans would give up over them."""

    class Long(Block):
        def forward(self, x):
            wide = self.up(x)
            for _ in range(30):
                wide = wide.sin()
            return x + self.down(wide)

    model, x = Stack(Long, depth=12), batch(4096)
    torch_overlay.apply(memory_limit=20 * x.nbytes + live_bytes(), compile="aot_eager")
    loss = model(x).sum()
    watch = state.regions.training.schedulers[loss.device].watch
    assert "runs in tiles" in torch_overlay.status().graphs[0].tiling
    counted = watch.live()
    # The events take 8 MiB, in a few pieces, one of which may come between two loops.
    assert watch.is_measuring and counted < live_bytes() + 3 * 2**20


def test_more_room_runs_fewer_blocks_again(reruns):
    counts = []
    for streams in (18, 24, 40):
        model, x = under_the_floor(streams=streams)
        gradients(model, model(x).sum())
        reruns.clear()
        gradients(model, model(x).sum())
        status = torch_overlay.status()
        assert status.step.peak <= status.step.limit
        assert status.work.reruns == len(reruns) == len(set(reruns))
        counts.append(len(reruns))
        del model, x
    assert counts[0] - counts[1] in (5, 6, 7) and counts[2] == 0


def test_a_limit_that_is_out_of_reach_runs_no_block_again(reruns):
    torch_overlay.apply(memory_limit=NO_ROOM)
    model = Stack(Narrow, DEPTH)
    gradients(model, model(batch(ROWS)).sum())
    assert not reruns


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
def test_a_weight_that_changed_unseen_is_an_error_and_no_wrong_gradient(run, reruns):
    model, x = under_the_floor(run)
    loss = model(x).sum()
    negate_unseen(model.blocks[0].down.weight)
    with pytest.raises(RuntimeError, match="changed between the forward and the back"):
        loss.backward()
    assert reruns


@pytest.mark.parametrize("how", ["data", "optimizer"])
def test_a_checkpointed_script_may_change_weights_before_the_backward(how, reruns):
    def change_and_differentiate(model, x):
        weight = model.blocks[0].down.weight
        earlier, loss = weight.detach().clone(), model(x).sum()
        if how == "data":
            weight.data.add_(1)
        else:
            torch.optim.SGD([weight], 1e-3).step()
        found = gradients(model, loss)[6:]  # those of the later blocks
        weight.data.copy_(earlier)
        return found

    model, x = under_the_floor(each_checkpointed)
    actual = change_and_differentiate(model, x)
    assert reruns
    torch_overlay.revert()
    gradients(model, model(x).sum())
    torch.testing.assert_close(actual, change_and_differentiate(model, x))


def test_the_scripts_own_contexts_survive_between_blocks(reruns):
    packed = []

    def run(blocks, x):
        for place, block in enumerate(blocks):
            if place == DEPTH - 2:
                hooks = lambda t: packed.append(1) or t.detach(), lambda t: t
                with torch.autograd.graph.saved_tensors_hooks(*hooks):
                    x = block(x)
            else:
                x = block(x) * 0.9
        return x

    model, x = under_the_floor(run)
    count = len(packed)
    assert reruns and not torch._C._len_torch_dispatch_stack()
    torch_overlay.revert()
    gradients(model, model(x).sum())
    assert len(packed) == 2 * count


def test_an_error_between_blocks_leaves_no_mode_behind():
    def run(blocks, x):
        for place, block in enumerate(blocks):
            x = block(x) * 0.9
            if place == failing:
                assert torch._C._len_torch_dispatch_stack()
                raise KeyboardInterrupt
        return x

    failing = None
    model, x = under_the_floor(run)
    failing = 20
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert not torch._C._len_torch_dispatch_stack()
    torch.func.grad(torch.sin)(torch.ones(()))  # it refuses hooks on saved tensors


def test_a_kernel_that_writes_unseen_after_the_last_save_gets_no_span(reruns):
    class Unseen(Narrow):
        def forward(self, x):
            result = super().forward(x)
            with torch.utils._python_dispatch._disable_current_modes():
                result.data.mul_(0.5)
            return result

    model, x = Stack(Unseen, DEPTH), batch(ROWS)
    expected = gradients(model, model(x).sum())
    torch_overlay.apply(memory_limit=live_bytes() + 18 * STREAM)
    torch.testing.assert_close(gradients(model, model(x).sum()), expected)
    assert not reruns


def test_an_input_from_a_few_blocks_back_can_be_made_again(only_the_guard):
    class Skipping(Narrow):
        def forward(self, x, skip):
            return super().forward(x * skip)

    def run(blocks, x):
        results = [x, x]
        for block in blocks:
            results.append(block(results[-1], results[-2]))
        return results[-1]

    torch_overlay.apply(memory_limit="1GiB")
    result = Stack(Skipping, 4, run=run)(batch())
    (last,) = state.regions.training.schedulers[result.device].holdings.newest(1)
    assert sum(each.origin is not None for each in last.tape.inputs) == 2


class Recurrent(torch.nn.Module):
    """It has no blocks, and its state passes some of its calls by."""

    def __init__(self):
        super().__init__()
        self.cell, self.mix = torch.nn.GRUCell(16, 32), Block(32)

    def forward(self, frames):
        state, total = torch.zeros(frames.shape[1], 32), 0
        for frame in frames:
            state = self.cell(frame, state)
            total = total + self.mix(state).square().mean()
        return total


def test_a_cell_in_a_loop_fits_as_in_checkpointed_segments(reruns):
    """Its gates are parts of one storage, and are written to after they are saved."""
    model, frames = Recurrent(), torch.randn(144, 256, 16)
    expected = []
    stocks, _ = observe(lambda: expected.extend(gradients(model, model(frames))))
    torch_overlay.apply(memory_limit=live_bytes() + stocks // 9)
    for _ in range(3):
        reruns.clear()
        actual = gradients(model, model(frames))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert len(reruns) <= MOST_SWEEPS * len(set(reruns))
    status = torch_overlay.status()
    assert status.step.peak <= status.step.limit
