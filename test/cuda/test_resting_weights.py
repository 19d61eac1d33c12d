"""Frozen weights on the host. Copies are late, and each released one is poisoned."""

import copy
import functools
import gc
import itertools
import multiprocessing
import signal

import pytest
from larger import (
    assert_streams,
    beside_stock,
    built,
    DEPTH,
    limit_with,
    loss_of,
    MIB,
    needs_the_swap,
    rests,
    ROOM,
    strictly,  # noqa: F401
    train,
    trained,
    values_of,
    WIDTH,
)
from uses import Block, each_checkpointed, in_turn, Stack

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch_overlay._schedule import placement
from torch_overlay._state import state
from torch_overlay._ways.call_inputs import is_volatile
from torch_overlay._weights import movable, pinned, residency


pytestmark = needs_the_swap


def frozen(*args, **kwargs):
    return built(*args, is_frozen=True, **kwargs)


def reentrant(blocks, x):
    for each in blocks:
        x = checkpoint(each, x, use_reentrant=True)
    return x


def in_segments(blocks, x):
    return checkpoint_sequential(blocks, 5, x, use_reentrant=False)


def backwards(blocks, x):
    for each in reversed(blocks):
        x = each(x)
    return x


def twice(blocks, x):
    return blocks(blocks(x) / 2)


@pytest.mark.parametrize(
    "run", [in_turn, each_checkpointed, reentrant, in_segments, backwards, twice]
)
def test_every_backward_is_right_with_more_layers_than_buffers(run):
    found = assert_streams(lambda: train(frozen(run=run), 4))
    assert "limit" in str(found.status)


def test_compiled_blocks_are_fetched_for():
    run = assert_streams(lambda: train(frozen(), 4), compile="aot_eager")
    assert run.status.graphs


@pytest.mark.parametrize("what", ["each block", "each forward", "the model"])
def test_a_script_that_compiles_is_fetched_for(what):
    def script():
        model = frozen()
        for each in model.blocks if what != "the model" else ():
            if what == "each block":
                each.compile(backend="aot_eager")
            else:
                each.forward = torch.compile(each.forward, backend="aot_eager")
        whole = (
            torch.compile(model, backend="aot_eager") if what == "the model" else model
        )
        found = train(whole, 4)
        torch.compiler.reset()
        return found

    assert_streams(script)


def test_one_graph_of_all_the_blocks_reads_in_place_and_says_so():
    def script():
        found = train(frozen(), loss=torch.compile(loss_of, backend="aot_eager"))
        torch.compiler.reset()
        return found

    assert "right but slow" in beside_stock(script).warnings[0]


def test_replays_and_spans_fetch_too(reruns, monkeypatch):
    monkeypatch.setattr("torch_overlay._offload.tiers.HOST_SHARE", 0)
    script = lambda: train(frozen(), loss=lambda m: loss_of(m, 1024))  # noqa: E731
    run = beside_stock(script, 14 * MIB)
    assert reruns and run.counts.mapped < 0.2 * run.counts.to_device


def test_a_model_that_fits_has_nothing_moved():
    run = beside_stock(lambda: train(built()), 64 * MIB)
    assert not run.counts or run.counts.pinned == 0
    assert run.counts.to_device < 1.1 * DEPTH * MIB / 2 + 2 * MIB


@pytest.mark.parametrize("options", [{"offload": False}, {"memory_limit": 1}])
@pytest.mark.filterwarnings("ignore:torch_overlay")
def test_nothing_moves_if_that_is_forbidden_or_cannot_help(options):
    torch_overlay.apply(**{"memory_limit": limit_with(ROOM), **options})
    train(model := frozen())
    assert not any(map(rests, model.parameters())) and not torch_overlay.status().host


def test_a_teacher_that_requires_gradients_is_not_taken_to_get_them(emulated):
    def script():
        teacher, student = built(), built(depth=4)

        def loss(model):
            with torch.no_grad():
                scale = loss_of(teacher)
            return scale * loss_of(model)

        return train(student, loss=loss)

    assert beside_stock(script, 20 * MIB).counts.to_device < 13 * MIB


@pytest.mark.usefixtures("emulated", "without_values")
@pytest.mark.filterwarnings("ignore:torch_overlay")
@pytest.mark.parametrize("case", ["hidden", "a small batch", "generates", "two models"])
def test_a_step_just_over_its_limit_moves_weights_only_for_free(case, monkeypatch):
    monkeypatch.setattr(placement, "_LEEWAY", 1)
    rows, start = 256 if case == "a small batch" else 2**15, limit_with(0)

    def script():
        with torch.device("cuda"):
            model = Stack(Block, 24, 2048, each_checkpointed).bfloat16()
            other = nn.Sequential(nn.Linear(512, 512)) if case == "two models" else None
        for each in model.parameters():
            each.requires_grad_(each.dim() == 1)
        x = torch.empty(rows, 2048, dtype=torch.bfloat16, device="cuda")
        with torch.no_grad():
            model(x[:1]) if case == "generates" else None
        optimizer = torch.optim.SGD(trained(model))
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            model(x).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return (
            torch.cuda.max_memory_allocated() - start,
            torch_overlay.status().host,
            other,
        )

    with torch_overlay.applied(memory_limit=1):
        lowest = script()[0]
    torch_overlay.apply(memory_limit=limit_with(int(0.9 * lowest)))
    peak, host, _ = script()
    assert bool(host) == (peak <= 0.9 * lowest) == (case == "hidden")


def test_a_model_that_fits_after_a_cast_comes_back():
    torch_overlay.apply(memory_limit=limit_with(8 * MIB))
    model = Stack(Block, 24, WIDTH).cuda().requires_grad_(False)
    assert any(map(rests, model.parameters()))
    model.blocks = model.blocks[:8]
    gc.collect()
    model(torch.ones(2, WIDTH).cuda())
    assert not any(map(rests, model.parameters()))


def test_its_tensors_say_cuda_and_status_counts_them():
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    train(model := frozen())
    away = sum(each.nbytes for each in model.parameters() if rests(each))
    host = (status := torch_overlay.status()).host
    assert {each.device.type for each in model.parameters()} == {"cuda"}
    assert host.frozen == away > DEPTH * MIB / 2 - ROOM
    assert "on the host: " in str(status) and host.hidden_from > 16


def test_training_goes_on_after_sampling_two_forwards_and_an_exception():
    class Failing(Block):
        fails = False

        def forward(self, x):
            if self.fails:
                raise KeyError
            return super().forward(x)

    def refuse(_):
        raise KeyError

    def script():
        model, found = frozen(Failing), []
        for mode in (torch.no_grad, torch.inference_mode):
            train(model, 1)
            with mode():
                found.append(loss_of(model).item())
        train(model, 2, loss=lambda m: loss_of(m) + loss_of(m))
        model.blocks[7].fails = True
        with pytest.raises(KeyError):
            loss_of(model)
        model.blocks[7].fails = False
        hook = model.blocks[9].norm.bias.register_hook(refuse)
        with pytest.raises(KeyError):
            loss_of(model).backward()
        hook.remove(), model.zero_grad()
        (loss := loss_of(model)).backward(retain_graph=True)
        loss.backward()
        return found, train(model, 2)

    assert_streams(script)


@pytest.mark.parametrize("count", [8, 9, 10, 11])
def test_ctrl_c_just_after_a_swap_loses_no_later_write(monkeypatch, count, request):
    stock, calls, stops = torch.UntypedStorage._swap_data_ptr_, itertools.count(), []

    def swap(*storages):
        stock(*storages)
        if next(calls) == count:
            signal.raise_signal(signal.SIGINT)

    def script():
        train(model := frozen())
        with torch.no_grad(), monkeypatch.context() as patch:
            patch.setattr(torch.UntypedStorage, "_swap_data_ptr_", swap)
            try:
                model(torch.ones(1, WIDTH).cuda())
            except KeyboardInterrupt as error:
                stops.append(type(error))
            for each in model.parameters():
                each.mul_(0.9)
        return train(model)

    # A shell's background job starts with the signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    beside_stock(script)
    assert stops


def test_fetches_never_pile_up_and_take_no_new_streams(monkeypatch):
    streams = []
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    train(model := frozen())
    link, reserved = vars(state.weights.active[0].residency.link), []
    before = dict(link["_streams"])
    for each in model.blocks:
        each.register_forward_hook(
            lambda *_: streams.append(torch.cuda.memory_allocated())
        )
    for _ in range(4):
        with torch.no_grad():
            loss_of(model)
        train(model, 1)
        reserved.append(torch.cuda.memory_reserved())
    assert max(streams) <= torch_overlay.status().step.limit
    assert link["_streams"] == before and len(set(reserved[1:])) == 1


def in_a_hook(model, write):
    for each in model.blocks:
        each.register_forward_pre_hook(lambda block, _: write(block.up.weight) and None)


def to_the_next_block(model, write):
    """Its copy has been made by then, and is not yet in use."""

    def hook(weight, *_):
        torch.cuda.synchronize()
        write(weight)

    for each, following in itertools.pairwise(model.blocks):
        each.register_forward_hook(functools.partial(hook, following.up.weight))


WRITES = {
    "in place": lambda w: w.mul_(0.9) is None,
    "data": lambda w: w.data.mul_(0.9) is None,
    "list": lambda w: torch._foreach_mul_([w.data], 0.9) is None,
    "assigned": lambda w: setattr(w, "data", w.data * 0.9),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("where", [in_a_hook, to_the_next_block])
def test_no_write_is_lost(where, write):
    def script():
        where(model := frozen(), lambda w: WRITES[write](w) or None)
        with torch.no_grad():
            return [loss_of(model) for _ in range(3)], values_of(model)

    assert beside_stock(script).counts.to_device > DEPTH * MIB


def test_a_write_through_an_old_alias_is_seen():
    def script():
        model = frozen()
        aliases = {id(each): each.data for each in model.parameters()}
        to_the_next_block(model, lambda w: aliases[id(w)].mul_(0.9) is None or None)
        with torch.no_grad():
            return [loss_of(model) for _ in range(2)]

    assert beside_stock(script).counts.to_device > DEPTH * MIB


@pytest.mark.parametrize("place", [0, -1], ids=["resting", "fetched"])
def test_memory_that_is_handed_out_or_resized_stays_valid(place):
    def script():
        model = frozen()
        train(model)
        block = model.blocks[place]
        with torch.no_grad():
            model.blocks[-1](torch.ones(1, WIDTH).cuda())
        shared = torch.from_dlpack(block.up.weight)
        storage = block.down.weight.untyped_storage()
        storage.resize_(2 * storage.nbytes())
        train(model)
        shared.mul_(2)
        return train(model), shared.cpu()

    beside_stock(script, 3 * MIB)


class Language(nn.Module):
    def __init__(self, is_tied, calls_its_head):
        super().__init__()
        self.table, self.body = nn.Embedding(2048, WIDTH), Stack(Block, 12, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2048, bias=False)
        self.calls_its_head = calls_its_head
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        hidden = self.norm(self.body(self.table(tokens)))
        if self.calls_its_head:
            return F.cross_entropy(self.head(hidden), tokens)
        pieces = [F.linear(each, self.head.weight) for each in hidden.chunk(8)]
        return F.cross_entropy(torch.cat(pieces), tokens)


@pytest.mark.parametrize("calls_its_head", [True, False])
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_embedding_and_the_head_rest_too(is_tied, calls_its_head):
    resting = []

    def script():
        model = Language(is_tied, calls_its_head).cuda()
        for each in model.parameters():
            each.requires_grad_(each.dim() == 1)
        found = train(model, 4, loss=lambda m: m(torch.randint(2048, [16]).cuda()))
        resting[:] = map(rests, (model.table.weight, model.head.weight))
        return found

    assert_streams(script, 7 * MIB // 2, 0.1)
    assert all(resting)


def test_a_write_to_a_head_whose_logits_are_deferred_is_not_lost():
    def script():
        model = Language(False, True).cuda()
        for each in model.parameters():
            each.requires_grad_(each.dim() == 1)
        model.head.register_forward_pre_hook(
            lambda head, _: WRITES["data"](head.weight) or None
        )
        for _ in range(3):
            with torch.no_grad():
                model(torch.randint(2048, [256]).cuda())
        return values_of(model)

    assert beside_stock(script, 3 * MIB).counts.to_host > 8 * MIB


def test_a_resting_tensor_is_not_taken_for_one_that_numpy_may_change():
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    assert not is_volatile(next(filter(rests, frozen().parameters())))


def test_an_adapter_is_added_late_and_merged():
    peft = pytest.importorskip("peft")

    def script():
        train(model := frozen(), 2)
        config = peft.LoraConfig(r=2, target_modules=["up", "down"], lora_dropout=0.1)
        train(model := peft.get_peft_model(model, config).train())
        return values_of(merged := model.merge_and_unload()), loss_of(merged)

    assert_streams(script, in_place=0.5)


def test_a_copy_a_cast_and_a_saved_file_are_right(tmp_path):
    def script():
        train(model := frozen(), 1)
        torch.save(model.state_dict(), tmp_path / "weights")
        twin = copy.deepcopy(model).double().float()
        twin.load_state_dict(torch.load(tmp_path / "weights"))
        return train(twin, 2), values_of(model.cpu())

    assert beside_stock(script).peak < limit_with(ROOM) * 1.2


def test_revert_brings_back_what_fits():
    with torch_overlay.applied(memory_limit=limit_with(ROOM)):
        expected = train(model := frozen())
        assert any(map(rests, model.parameters()))
    assert not any(map(rests, model.parameters()))
    torch.testing.assert_close(values_of(model), expected, rtol=0, atol=0)


def test_after_revert_what_cannot_come_back_still_works(monkeypatch):
    limit = limit_with(ROOM)
    monkeypatch.setattr(residency, "card_bytes", lambda _: limit + MIB)
    found = []
    torch_overlay.apply(memory_limit=limit)
    train(model := frozen(), 1)
    with pytest.warns(RuntimeWarning, match="stays on the host"):
        torch_overlay.revert()
    twin = copy.deepcopy(model)
    for each in (model, twin):
        torch.manual_seed(0)
        found.append(train(each, 1))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    del twin, each
    torch_overlay.apply(memory_limit=limit)
    train(model)
    assert torch_overlay.status().host.frozen
    del model


@pytest.mark.parametrize("between", [{"offload": False}, {"memory_limit": "70GiB"}])
def test_other_options_may_come_between(between):
    def script():
        train(model := frozen())
        if options := torch_overlay.status().options:
            with torch_overlay.applied(
                **{"memory_limit": options["memory_limit"], **between}
            ):
                train(model, 1)
                assert not any(map(rests, model.parameters()))
        else:
            train(model, 1)
        found = train(model, 4)
        assert any(map(rests, model.parameters())) == bool(options)
        return found

    run = beside_stock(script)
    assert run.counts.mapped < 0.1 * run.counts.to_device


def test_weights_that_leave_late_in_a_pass_are_fetched_for_its_backward(emulated):
    torch_overlay.apply(memory_limit=limit_with(20 * MIB))
    loss = loss_of(model := frozen(), 256)
    (scheduler,) = state.regions.training.all_schedulers
    assert scheduler.guard.placing._turn_on_if(True, 0)
    before = emulated.counts()
    loss.backward()
    took = emulated.counts() - before
    assert any(map(rests, model.parameters())) and took.mapped < took.to_device / 2


def test_pinned_memory_is_what_rests_and_goes_with_the_model(emulated):
    before = emulated.counts().pinned
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    model = nn.Sequential(*(nn.Linear(181, 183) for _ in range(96))).cuda()
    away = sum(each.nbytes for each in model.parameters() if rests(each))
    pages = sum(-(-e.nbytes // 4096) for e in model.parameters() if rests(e))
    assert 0 < emulated.counts().pinned - before <= 4096 * pages <= 1.05 * away
    del model
    assert emulated.counts().pinned == before


def test_a_host_that_is_too_small_is_named_and_never_overrun(monkeypatch, emulated):
    most = emulated.counts().pinned + 2 * MIB
    spare = lambda: int(most - emulated.counts().pinned)  # noqa: E731
    for each in ("_weights.residency", "_step.placing", "_offload.host"):
        monkeypatch.setattr(f"torch_overlay.{each}.host_spare", spare)
    lowest = []
    run = beside_stock(lambda: (train(frozen()), lowest.append(spare()))[0])
    assert lowest[-1] >= 0
    assert "no more memory to spare. 2.00 MiB of the model rests" in run.warnings[0]


def test_a_failed_pin_leaves_no_error_for_the_next_kernel(monkeypatch):
    runtime, calls = torch.cuda.cudart(), itertools.count()
    stock, taken = runtime.cudaHostRegister, torch.empty(4096, pin_memory=True)

    def register(address, size, flags):
        is_refused = next(calls) > 3
        return stock(taken.data_ptr() if is_refused else address, size, flags)

    monkeypatch.setattr(runtime, "cudaHostRegister", register)
    run = beside_stock(lambda: train(frozen(), 1))
    assert "CUDA could not pin more memory" in run.warnings[0]


def test_a_release_with_no_swap_says_so(monkeypatch):
    monkeypatch.setattr(pinned, "UntypedStorage", object)
    first, *_ = beside_stock(lambda: train(frozen())).warnings
    assert "needs at least" in first and "cannot swap a storage's memory" in first


@pytest.mark.parametrize("is_to_device", [False, True])
def test_the_first_copies_are_checked(monkeypatch, is_to_device):
    stock = movable.Link.copy

    def faulty(self, target, source):
        is_hit = target.is_cuda is is_to_device
        return stock(self, target, torch.zeros_like(source) if is_hit else source)

    monkeypatch.setattr(movable.Link, "copy", faulty)
    assert (
        "differed from its source" in beside_stock(lambda: train(frozen())).warnings[0]
    )


@pytest.mark.parametrize("wait", ["wait_event", "finish"])
def test_the_copies_wait_and_are_waited_for(monkeypatch, emulated, wait):
    monkeypatch.setattr(movable, "_CHECKED", 0)
    owner = torch.cuda.Stream if wait == "wait_event" else movable._Copy
    monkeypatch.setattr(owner, wait, lambda *_: None)
    with pytest.raises(AssertionError, match="not equal"):
        beside_stock(lambda: train(frozen(), 1))
    torch.cuda.synchronize()


def test_a_forked_worker_inherits_none_of_it():
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    model = frozen()
    address = next(filter(rests, model.parameters())).const_data_ptr()

    def work():
        with open("/proc/self/maps") as maps:
            spans = [[int(n, 16) for n in line.split()[0].split("-")] for line in maps]
        raise SystemExit(any(first <= address < end for first, end in spans))

    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.parametrize("owner", ["sharding", "a CUDA graph"])
@pytest.mark.filterwarnings("ignore:torch_overlay")
def test_weights_are_left_to_whatever_goes_by_their_addresses(owner, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda _: None)
    torch_overlay.apply(memory_limit=limit_with(ROOM))
    if owner == "sharding":
        from torch.distributed.fsdp import FSDPModule as Marker

        monkeypatch.setattr(Stack, "__module__", Marker.__module__)
    else:
        torch.cuda.CUDAGraph.capture_begin(None)
    train(model := frozen(), 2)
    assert not any(map(rests, model.parameters())) and trained(model)


def test_another_thread_may_bring_a_model_while_the_known_ones_are_walked():
    torch_overlay.apply(memory_limit="auto")
    model, others = built(depth=2), []

    def parameters(*args):
        state.weights.meet(other := nn.Identity(), [], lambda _: False)
        others.append(other)
        return nn.Module.parameters(model, *args)

    model.parameters = parameters
    loss_of(model).backward()
    assert others and model.stem.weight.grad is not None
