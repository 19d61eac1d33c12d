"""Offloading to files, which is a real second tier for the CPU."""

import errno
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time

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
import torch.nn.functional as F
import torch_overlay
from torch_overlay._offload import files
from torch_overlay._offload.store import Copy, Space
from torch_overlay._offload.tiers import Tiers
from torch_overlay._state import state
from torch_overlay._ways.taped_call import TapedCall


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def line(tmp_path, slow_copies, monkeypatch, only_the_guard):
    """All that is saved is offloaded, since nothing is replayed."""
    monkeypatch.setattr(TapedCall, "offer", lambda _: None)
    return {"memory_limit": NO_ROOM, "offload": tmp_path}


def offloaded():
    return torch_overlay.status().work.offloaded


def open_files(folder, pid="self"):
    links = (f"/proc/{pid}/fd/{each}" for each in os.listdir(f"/proc/{pid}/fd"))
    return [each for each in links if os.path.realpath(each).startswith(str(folder))]


def test_layouts_survive(line):
    seen = []

    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            wide = x.repeat(1, 4)
            views = (
                wide.T,
                wide[3:, 1::2],
                wide[2].expand(5, -1),
                wide.view(torch.int16),
            )
            ctx.save_for_backward(
                *views, x.bfloat16(), x > 0, torch.complex(x, x).conj()
            )
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            saved = ctx.saved_tensors
            layouts = [(*t.stride(), t.storage_offset()) for t in saved]
            memories = {t.untyped_storage().data_ptr() for t in saved[:4]}
            seen.append((layouts, len(memories), [t.clone() for t in saved]))
            return gradient

    class Looking(Block):
        def forward(self, x):
            return Look.apply(self.mlp(x))

    def script():
        seen.clear()
        return gradients(Stack(Looking)), seen

    assert assert_as_on_stock(script, line).work.offloaded


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
def test_attention_gets_the_strides_that_it_saved(line, run):
    class Attention(Block):
        def forward(self, x):
            q, k, v, _ = self.up(x).view(2, -1, 4, 2, 8).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return x + mixed.transpose(1, 2).reshape(x.shape)

    status = assert_as_on_stock(lambda: gradients(Stack(Attention, run=run)), line)
    assert status.work.offloaded


def test_an_address_that_is_used_again_is_another_tensor(line):
    def script():
        model = Stack(depth=12)
        return gradients(model, sum(model(batch()).square().mean() for _ in range(3)))

    assert assert_as_on_stock(script, line).work.offloaded


def test_weights_stay_even_if_only_autograd_holds_them(line, slow_copies):
    """FSDP's are views of a flat parameter."""

    class Flat(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.flat = torch.nn.Parameter(torch.randn(2 * width * width))

        def forward(self, x):
            return (x @ self.flat.view(2, 16, 16)[1]).tanh()

    assert assert_as_on_stock(lambda: gradients(Stack(Flat)), line).work.offloaded
    assert set(slow_copies) == {64 * 16 * 4}


def test_what_the_script_holds_stays_so_that_its_writes_count(line):
    class Keeping(Block):
        def forward(self, x):
            self.kept = self.up(x).tanh()
            return self.down(self.kept)

    def script():
        model = Stack(Keeping)
        loss = model(batch()).sum()
        for block in model.blocks:
            block.kept.data.mul_(2)
        return gradients(model, loss)

    assert assert_as_on_stock(script, line).work.offloaded


def test_copies_that_are_dear_leave_cheap_values_to_replays(tmp_path, monkeypatch):
    def work(time_per_byte):
        monkeypatch.setattr(Tiers, "time_per_byte", lambda *_: time_per_byte)
        limit = live_bytes() + 38 * x.nbytes
        with torch_overlay.applied(memory_limit=limit, offload=tmp_path):
            for _ in range(3):
                gradients(model, model(x).sum())
            return torch_overlay.status().work

    model, x = Stack(depth=12), batch(8192)
    free, middling, dear = map(work, (0, 30, 10**9))
    assert free.recomputed < middling.recomputed < dear.recomputed
    assert free.offloaded > middling.offloaded > dear.offloaded == 0


def test_copies_are_begun_ahead_of_need_in_both_directions(tmp_path, monkeypatch):
    monkeypatch.setattr(Tiers, "time_per_byte", lambda *_: 4)
    model, x, events = Stack(depth=12), batch(4096), []
    for name in ("__init__", "finish_writing", "begin_fetching", "fetch"):

        def noted(self, *args, name=name, stock=getattr(Copy, name)):  # noqa: B008
            events.append((name, id(self)))
            return stock(self, *args)

        monkeypatch.setattr(Copy, name, noted)
    for block in model.blocks:
        block.up.register_forward_hook(lambda *_: events.append("compute"))
        block.up.weight.register_hook(lambda _: events.append("compute"))
    torch_overlay.apply(memory_limit=live_bytes() + 45 * x.nbytes, offload=tmp_path)
    for _ in range(3):
        events.clear()
        gradients(model, model(x).sum())
    for begin, end in [("__init__", "finish_writing"), ("begin_fetching", "fetch")]:
        keys = [each[1] for each in events if each[0] == end]
        spans = (
            events[events.index((begin, k)) : events.index((end, k))] for k in keys
        )
        assert sum("compute" in each for each in spans) > len(keys) / 2 > 0


def test_a_store_that_was_made_in_inference_mode_serves_later(line):
    def script():
        model = Stack()
        loss = model(batch()).sum()
        with torch.inference_mode():
            torch.nn.Linear(16, 1024)(batch()).logsumexp(-1)
        return gradients(model, loss), gradients(model)

    assert assert_as_on_stock(script, line).work.offloaded


@on_linux
def test_many_steps_leave_memory_and_the_folder_flat(line, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    model, rng, levels = Stack(), random.Random(0), []

    def interrupt(*_):
        raise KeyboardInterrupt

    torch_overlay.apply(**line)
    gc.disable()  # so that a cycle is a leak
    try:
        for step in range(400):
            loss = model(batch(256 if step < 2 else rng.randint(8, 256))).sum()
            if step == 200:
                with model.blocks[1].up.weight.register_hook(interrupt):
                    pytest.raises(KeyboardInterrupt, loss.backward)
                gc.collect()  # the traceback's
            elif step % 7:
                loss.backward()
            del loss
            if step % 100 == 50:
                (file,) = open_files(line["offload"])
                tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
                levels.append(
                    (os.stat(file).st_size, tensors, threading.active_count())
                )
    finally:
        gc.enable()
    assert levels[0][0] and len(set(levels)) == 1
    assert not os.listdir(line["offload"])


@on_linux
def test_the_file_is_private_and_goes_with_a_kill(tmp_path):
    script = (
        "import sys, torch_overlay, uses\n"
        f"torch_overlay.apply(memory_limit=1000, offload={str(tmp_path)!r})\n"
        "loss = uses.Stack()(uses.batch()).sum()\n"
        "print(flush=True); sys.stdin.read()"
    )
    variables = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/test"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=variables, **pipes
    ) as child:
        child.stdout.readline()
        (file,) = map(os.stat, open_files(tmp_path, child.pid))
        child.send_signal(signal.SIGKILL)
    assert file.st_size and not file.st_mode & 0o077 and not file.st_nlink
    assert not os.listdir(tmp_path)


def failing(monkeypatch, method, error, after):
    stock, calls = files._move_all, []

    def move_all(move, address, size):
        calls.append(move.__name__)
        if move.__name__ == method and calls.count(method) > after:
            raise error
        stock(move, address, size)

    monkeypatch.setattr(files, "_move_all", move_all)


def test_a_full_disk_is_warned_of_and_training_goes_on(line, monkeypatch):
    failing(monkeypatch, "write", OSError(errno.ENOSPC, "No space left on device"), 5)
    model, x = Stack(depth=6), batch()
    expected = gradients(model, model(x).sum())
    torch_overlay.apply(**line)
    with pytest.warns(RuntimeWarning, match="stopped, since No space left"):
        actual = gradients(model, model(x).sum())
    assert offloaded()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(gradients(model, model(x).sum()), expected)
    assert not offloaded()


def test_a_failed_read_is_an_error_that_names_the_folder(line, monkeypatch):
    failing(monkeypatch, "readinto", OSError(errno.EIO, "Input/output error"), 2)
    torch_overlay.apply(**line)
    with pytest.raises(RuntimeError, match=f"from {line['offload']}, since Input/out"):
        gradients(Stack())


def test_a_folder_that_was_removed_is_warned_of(line):
    torch_overlay.apply(**line)
    line["offload"].rmdir()
    with pytest.warns(RuntimeWarning, match="nothing is offloaded to files"):
        gradients(Stack())


@pytest.mark.parametrize("given", ["missing", "file", "", 2])
def test_a_bad_folder_is_refused(tmp_path, given, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="offload must be True, False or a folder"):
        torch_overlay.apply(offload=given)
    assert not torch_overlay.status().active


def test_the_option_as_people_type_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "my disk").mkdir()
    for given in ("my disk", "./my disk/", "~/my disk", folder):
        torch_overlay.apply(offload=given)
        assert torch_overlay.status().options["offload"] == str(folder)
        assert state.options.memory_limit == "auto"
    monkeypatch.setenv("TORCH_OVERLAY_OFFLOAD", " Off ")
    torch_overlay.apply()
    assert state.options.offload is False and state.options.memory_limit is None


def test_the_flag_reaches_the_script(tmp_path):
    (script := tmp_path / "s.py").write_text(
        "import torch, torch_overlay; print(torch_overlay.status().options['offload'])"
    )
    result = python("-m", "torch_overlay", "run", "--offload", tmp_path, script)
    assert result.stdout == f"{tmp_path}\n", result.stderr


@pytest.mark.parametrize("offload", [None, False, True])
def test_the_cpu_offloads_only_to_a_folder(offload, recwarn):
    torch_overlay.apply(memory_limit=NO_ROOM, offload=offload)
    gradients(Stack())
    assert not offloaded()
    assert any("Give offload a folder" in str(w.message) for w in recwarn) == bool(
        offload
    )


@pytest.mark.parametrize("seed", range(5))
def test_extents_never_overlap_and_all_come_back(seed):
    class Owner:
        pass

    rng, space, taken = random.Random(seed), Space(2**16), []
    for _ in range(300):
        size, owner = rng.randint(1, 5000), Owner()
        if (start := space.take(size, owner)) is not None:
            assert all(start + size <= a or b <= start for a, b, _ in taken)
            assert start + size <= space.capacity
            taken.append((start, start + size, owner))
        if rng.random() < 0.45 and taken:
            taken.pop(rng.randrange(len(taken)))
    taken = owner = None
    assert space.take(2**16, Owner()) == 0


def test_a_compiled_call_that_is_partly_away_drops_nothing(tmp_path, monkeypatch):
    """Its forward would run again beside all that is fetched."""
    monkeypatch.setattr("torch_overlay._step.scheduler._AMPLE", 10**9)
    monkeypatch.setattr("torch_overlay._offload.stash._LEAST_BYTES", 2**16)
    model, x = Stack(), batch(2048)
    expected = gradients(model, model(x).sum())
    torch_overlay.apply(memory_limit="1GiB", compile="aot_eager", offload=tmp_path)
    for _ in range(6):
        gradients(model, model(x).sum())
    loss = model(x).sum()
    scheduler = state.regions.training.schedulers[loss.device]
    calls = scheduler.holdings.calls
    assert all(call.plan and call.offer() for call in calls)
    scheduler.stash.learn_of(calls)
    scheduler.stash.offload(2**40, False)
    assert all(call.held and call.away for call in calls)
    assert not scheduler.holdings.drop(2**40)
    torch.testing.assert_close(gradients(model, loss), expected, rtol=1e-4, atol=1e-3)
