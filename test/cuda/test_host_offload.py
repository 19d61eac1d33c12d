"""Offloading to the host. On the emulator, a missing wait gives a wrong number."""

import itertools

import pytest
from uses import assert_as_on_stock, batch, gradients, NO_ROOM, Stack

import torch
import torch_overlay
from torch_overlay._offload import files, host, tiers
from torch_overlay._offload.store import Copy, CopyFailed


pytestmark = [
    pytest.mark.any_device,
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]
GPU, SLAB = torch.device("cuda", 0), 2**14


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch, request):
    if "steady" not in request.node.name:
        monkeypatch.setattr(host, "_SLAB", SLAB)


def filled(number):
    return torch.full([1024], number, dtype=torch.uint8)


def a_life():
    """Return the least and greatest byte of what was fetched, and of a bystander."""
    store, source = host.HostStore(GPU, 4 * SLAB), filled(1)
    copy = Copy(store, source)
    copy.finish_writing()
    source.fill_(2)
    # The fetch's target takes the block of a tensor that a kernel has just written.
    filled(3)
    copy.begin_fetching()
    fetched = copy.fetch().aminmax()
    # Its backward never comes, and the next tensor takes the target's block.
    copy.begin_fetching()
    del copy
    bystanders = [filled(4) for _ in range(2)]
    torch.cuda.synchronize()
    return [each.item() for each in (*fetched, *torch.cat(bystanders).aminmax())]


@pytest.fixture
def waits(monkeypatch):
    """It counts the waits, and leaves out the one whose number is ``left_out``."""
    monkeypatch.setattr(host, "_CHECKED", 0)

    def counted(stock):
        return lambda *args: next(waits.numbers) == waits.left_out or stock(*args)

    def waits():
        return next(waits.numbers)

    waits.numbers, waits.left_out = itertools.count(), None
    for owner, name in (
        (torch.cuda.Stream, "wait_event"),
        (torch.cuda.Event, "synchronize"),
    ):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    return waits


def test_its_copies_are_ordered(waits):
    assert a_life() == [1, 1, 4, 4] and waits() == 6


# The fifth is the second fetch's wait for its target, which nothing then reads.
@pytest.mark.parametrize("left_out", [0, 1, 2, 3, 5])
def test_each_wait_is_needed(left_out, waits, emulated):
    waits.left_out = left_out
    assert a_life() != [1, 1, 4, 4]


def test_a_tensor_is_fetched_on_one_stream_and_used_on_another(waits):
    """The compute stream changes, as under FSDP2."""
    (copy := Copy(host.HostStore(GPU, SLAB), filled(1))).finish_writing()
    copy.begin_fetching()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert copy.fetch().eq(1).all()


def train():
    return gradients(model := Stack(depth=8), model(batch(300)).sum())


@pytest.mark.parametrize("stream", ["default", "side"])
def test_it_trains_through_the_host(stream, waits):
    def script():
        with torch.cuda.stream(torch.cuda.Stream() if stream == "side" else None):
            return [each.cpu() for each in train()]

    assert assert_as_on_stock(script, {"memory_limit": NO_ROOM}).work.offloaded


def test_it_does_so_even_if_pinning_fails(monkeypatch):
    def empty(*args, stock=torch.empty, pin_memory=False, **kwargs):
        if pin_memory:
            raise RuntimeError("out of pinned memory")
        return stock(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", empty)
    assert assert_as_on_stock(train, {"memory_limit": NO_ROOM}).work.offloaded


def test_false_turns_it_off():
    status = assert_as_on_stock(train, {"memory_limit": NO_ROOM, "offload": False})
    assert not status.work.offloaded


def test_a_steady_step_hides_its_copies_and_never_waits_for_one(emulated, monkeypatch):
    monkeypatch.setattr(host, "_CHECKED", 0)  # these tensors have no values to compare
    with emulated.values_up_to(2**16):
        model = Stack(depth=8, width=8192).bfloat16()
        model.blocks.requires_grad_(False)
        x = torch.empty(2048, 8192, dtype=torch.bfloat16)
        step = lambda: gradients(model, model(x).sum())  # noqa: E731
        step()  # cuBLAS takes its workspaces
        model.zero_grad()
        limit = torch.cuda.memory_allocated() + 30 * x.nbytes
        torch_overlay.apply(memory_limit=limit)
        for _ in range(7):
            torch.cuda.synchronize()
            before = emulated.counts()
            step()
            torch.cuda.synchronize()
        took, status = emulated.counts() - before, torch_overlay.status()
    assert status.work.offloaded == took.to_host > 0 and not status.work.reruns
    assert took.waits == 1 and took.now < 1.02 * took.busy
    assert status.step.peak <= limit


def test_a_source_of_another_stream_is_awaited_by_the_host(waits):
    store, side = host.HostStore(GPU, SLAB), torch.cuda.Stream()
    with torch.cuda.stream(side):
        source = filled(1)
    torch.cuda.synchronize()
    (copy := Copy(store, source)).finish_writing()
    del source
    with torch.cuda.stream(side):
        filled(2)  # it takes the source's block
    assert copy.fetch().eq(1).all()


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(tiers, "host_bytes", lambda: 4 * SLAB)


def test_the_hosts_limit_holds_and_is_warned_of(small_host, monkeypatch):
    slabs, stock = [], host._new_slab
    monkeypatch.setattr(host, "_new_slab", lambda: slabs.append(1) or stock())
    torch_overlay.apply(memory_limit=NO_ROOM)
    with pytest.warns(RuntimeWarning, match="host's memory stopped, since it is full"):
        train()
    assert torch_overlay.status().work.offloaded and len(slabs) == 3


def test_a_folder_takes_what_the_host_cannot(
    small_host, tmp_path, slow_copies, monkeypatch
):
    monkeypatch.setattr(files, "_PIECE", 5000)
    status = assert_as_on_stock(train, {"memory_limit": NO_ROOM, "offload": tmp_path})
    assert 0 < sum(slow_copies) / 2 < status.work.offloaded


def test_a_first_copy_that_differs_is_found(monkeypatch):
    store, source = host.HostStore(GPU, SLAB), filled(1)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, *_, **__: target.zero_())
    with pytest.raises(CopyFailed, match="differed from its source"):
        Copy(store, source).finish_writing()


def test_slabs_are_powers_of_two_and_serve_outside_inference_mode():
    store = host.HostStore(GPU, 3 * SLAB)
    source = torch.arange(SLAB + 100).to(torch.uint8)
    with torch.inference_mode():
        Copy(store, source).finish_writing()
    (copy := Copy(store, source)).finish_writing()
    assert copy.fetch().equal(source)
    assert [len(each) for each in store._slabs] == [SLAB, SLAB]
