"""Optimizer state, gradients and trained weights on the host, beside stock's bits."""

import functools
import itertools

import pytest
from larger import (
    assert_streams,
    beside_stock,
    built,
    limit_with,
    loss_of,
    MIB,
    needs_the_swap,
    rests,
    strictly,  # noqa: F401
    train,
    trained,
    values_of,
)
from uses import Block, each_checkpointed

import torch
import torch.distributed as dist
import torch_overlay
from torch import nn, optim


pytestmark = [needs_the_swap, pytest.mark.slow]
ROOM = 8 * MIB
# Clipping, the checks of first copies and the saving of results read in place.
streams = functools.partial(assert_streams, room=ROOM, in_place=0.6)


def eight_bit(weights):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(weights)


def muon(weights):
    return optim.Muon([each for each in weights if each.dim() == 2], ns_steps=1)


def in_two_groups(weights):
    return optim.AdamW(
        [{"params": weights[::2], "lr": 0.01}, {"params": weights[1::2]}]
    )


OPTIMIZERS = {
    "AdamW": in_two_groups,
    "fused": functools.partial(optim.AdamW, fused=True),
    "SGD": functools.partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "Adafactor": lambda weights: optim.Adafactor(weights),
    "Muon": muon,
    "8-bit": eight_bit,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_scripts_own_optimizer_gives_stocks_bits(name):
    def script():
        model = built(depth=14)
        return train(model, 3, OPTIMIZERS[name](trained(model)))

    streams(script)


@pytest.mark.parametrize("room", [36, 20, 6])
def test_state_leaves_first_and_status_counts_it(room):
    torch_overlay.apply(memory_limit=limit_with(room * MIB))
    optimizer = optim.AdamW(trained(model := built()), fused=True)
    train(model, 3, optimizer)
    host = torch_overlay.status().host
    moments = [t for each in optimizer.state.values() for t in each.values()]
    assert host.state == sum(each.nbytes for each in moments if rests(each)) > 0
    assert host.trained == sum(e.nbytes for e in model.parameters() if rests(e))
    assert host.state == 20 * MIB or not (host.gradients or host.trained)
    assert room > 6 or (host.gradients and host.trained)


@pytest.mark.parametrize("clears", [True, False], ids=["to None", "to zero"])
def test_accumulation_clipping_a_scheduler_and_unused_weights(clears):
    class Sometimes(Block):
        is_skipped = False

        def forward(self, x):
            return x + self.norm(x) if self.is_skipped else super().forward(x)

    def script():
        model, norms = built(Sometimes, each_checkpointed, 14), []
        optimizer = optim.AdamW(model.parameters())
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(3):
            for part in range(3):
                model.blocks[3].is_skipped = step == 0
                model.blocks[8].is_skipped = part == 1
                loss_of(model, 8 + 4 * part).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step(), scheduler.step(), optimizer.zero_grad(clears)
        return norms, values_of(model)

    streams(script)


def test_a_gradient_may_be_written_to_while_it_is_leaving():
    def halve(weight, _):
        torch.cuda.synchronize()
        weight.grad.mul_(0.5)

    def script():
        model = built(depth=14)
        for each, later in itertools.pairwise(model.blocks):
            each.norm.bias.register_hook(functools.partial(halve, later.up.weight))
        return train(model)

    streams(script)


def test_autocasts_copies_of_the_weights_do_not_pile_up():
    def loss(model):
        with torch.autocast("cuda", torch.bfloat16):
            return loss_of(model)

    streams(lambda: train(built(depth=32), loss=loss), room=6 * MIB)


def test_hooks_and_a_closure_run_once_and_see_all_gradients():
    def script():
        model, seen = built(depth=14), []
        optimizer = optim.AdamW(model.parameters())

        def note(*_):
            seen.append(sum(each.grad is not None for each in model.parameters()))

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            note()
            return loss

        optimizer.register_step_pre_hook(note), optimizer.register_step_post_hook(note)
        losses = [optimizer.step(closure), optimizer.step(closure=closure)]
        return seen, losses, values_of(model)

    streams(script)


@pytest.mark.parametrize("is_fused", [False, True])
def test_one_verdict_of_the_scaler_covers_all_weights(is_fused):
    def script():
        model, scaler = built(depth=14), torch.amp.GradScaler()
        optimizer = optim.AdamW(model.parameters(), fused=is_fused)
        for step in range(3):
            scaler.scale(loss_of(model)).backward()
            if step == 1:
                model.blocks[-1].up.weight.grad[0, 0] = torch.inf
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return scaler.get_scale(), values_of(model)

    streams(script, in_place=1)


class Counting(optim.AdamW):
    """Like Prodigy, it has a counter and a sum over all gradients."""

    def step(self, closure=None):
        (group,) = self.param_groups
        group["count"] = group.get("count", 0) + 1
        total = sum(e.grad.abs().sum() for e in group["params"] if e.grad is not None)
        group["lr"], group["foreach"] = 1 / total.item() / group["count"], False
        return super().step(closure)


def test_an_unknown_optimizer_is_slow_and_right():
    def script():
        model = built(depth=14)
        return train(model, 3, Counting(model.parameters()))

    run = beside_stock(script, ROOM)
    assert run.peak <= 1.12 * run.limit


def test_a_closure_that_runs_many_times():
    def script():
        model = built(depth=14, is_frozen=True)
        optimizer = optim.LBFGS(trained(model), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        return optimizer.step(closure), values_of(model)

    beside_stock(script, 4 * MIB)


def test_an_optimizer_for_each_weight_may_step_within_the_backward():
    def script():
        model = built(depth=14)
        own = {each: optim.AdamW([each], fused=True) for each in model.parameters()}
        for each in own:
            each.register_post_accumulate_grad_hook(
                lambda w: (own[w].step(), own[w].zero_grad())[0]
            )
        for _ in range(3):
            loss_of(model).backward()
        return values_of(model)

    run = beside_stock(script, ROOM)
    assert run.peak <= 1.12 * run.limit


def test_a_step_that_raises_leaves_every_gradient(monkeypatch):
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    optimizer = optim.AdamW(trained(model := built(depth=14)))
    loss_of(model).backward()
    optimizer.param_groups[0]["betas"] = None
    with pytest.raises(TypeError):
        optimizer.step()
    assert all(each.grad is not None for each in model.parameters())


@pytest.mark.parametrize("location", [None, "cpu"])
@pytest.mark.parametrize("name", ["fused", "8-bit"])
def test_a_run_is_saved_and_resumed(tmp_path, name, location):
    def script():
        model = built(depth=14)
        train(model, 1, optimizer := OPTIMIZERS[name](trained(model)))
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "all")
        del model, optimizer
        model = built(depth=14)
        optimizer = OPTIMIZERS[name](trained(model))
        weights, state = torch.load(tmp_path / "all", location)
        model.load_state_dict(weights), optimizer.load_state_dict(state)
        return train(model, 2, optimizer)

    run = beside_stock(script, 12 * MIB)
    assert run.peak <= 1.12 * run.limit


@pytest.mark.parametrize("has_views", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_ddp(tmp_path, has_views, is_frozen, monkeypatch):
    def script():
        model = built(is_frozen=is_frozen)
        wrapped = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=0.1, gradient_as_bucket_view=has_views
        )
        found = train(wrapped, 3, optim.AdamW(trained(model)))
        loss_of(wrapped).backward()
        # A collective may be at work on a bucket.
        assert not (has_views and any(rests(each.grad) for each in trained(model)))
        return found

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        run = beside_stock(script, (6 if is_frozen else 18) * MIB)
    finally:
        dist.destroy_process_group()
    assert run.counts.to_device > 30 * MIB
