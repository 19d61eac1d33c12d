"""What scripts do with their blocks, early or after the blocks have been compiled."""

import ctypes
import itertools
import os
import random
import threading

import pytest
from uses import (
    assert_as_on_stock,
    batch,
    Block,
    blocks_of,
    Branch,
    each_checkpointed,
    gradients,
    LINES,
    NO_ROOM,
    Stack,
    warmed,
    WIDTH,
)

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_overlay._state import state
from torch_overlay._ways.compiled_call import CompiledCall


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")


def idle_output():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Linear(WIDTH, WIDTH)
            self.a, self.b = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)

        def forward(self, x):
            features = self.trunk(x).relu()
            return self.a(features), self.b(features)

    model = Model()
    for _ in range(5):
        gradients(model, sum(model(batch())).square().mean())
    return gradients(model, model(batch())[1].square().mean())


def logged_statistic():
    class Logging(Block):
        def forward(self, x):
            weights = self.mlp(x).masked_fill(x > 1, -torch.inf).softmax(-1)
            self.entropy = torch.special.entr(weights).sum(-1).mean()
            return x + weights

    return gradients(warmed(Stack(Logging)))


class Returning(Block):
    def forward(self, x):
        self.inner = self.up(x).softmax(-1)
        return x + self.down(self.inner)


def gradient_of_an_inner_output():
    model, found = warmed(Stack(Returning)), []
    for how in ("retain", "hook", "ask", "only"):
        warmed(model, 4)
        loss, inner = model(batch()).square().mean(), model.blocks[1].inner
        if how == "retain":
            inner.retain_grad()
            found += [gradients(model, loss), inner.grad]
        elif how == "hook":
            inner.register_hook(lambda gradient: 2 * gradient)
            found += gradients(model, loss)
        elif how == "ask":
            found += torch.autograd.grad(loss, [inner, model.stem.weight])
        else:
            found += gradients(model, inner.square().sum())
    return found


def region_without_autocast():
    class Exact(Block):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return x + self.mlp(x.float())

    model = nn.Sequential(Exact(), Exact())
    for _ in range(3):
        with torch.autocast(batch(0).device.type, torch.bfloat16):
            loss = model(batch()).square().mean()
        found = gradients(model, loss)
    return found


def private_generator():
    class Noisy(Block):
        generator = torch.Generator(batch(0).device).manual_seed(1)

        def forward(self, x):
            return x + self.mlp(x) * (
                torch.rand(x.shape, generator=self.generator) > 0.5
            )

    return gradients(warmed(Stack(Noisy))), Noisy.generator.get_state()


def python_random():
    class Dropping(Block):
        def forward(self, x):
            return x + self.mlp(x) * random.random()

    return gradients(warmed(Stack(Dropping))), random.random()


def counter_and_state():
    class Leaky(Block):
        calls = membrane = 0

        def forward(self, x):
            self.calls += 1
            self.membrane = 0.9 * self.membrane + self.mlp(x) * min(1, self.calls / 9)
            return x + self.membrane.tanh()

    model = Stack(Leaky, 2)
    for _ in range(2):
        for block in model.blocks:
            block.membrane = 0
        found = gradients(model, sum(model(batch()).square().mean() for _ in range(2)))
    return found, model.blocks[0].calls


class Dropping(Block):
    def forward(self, x):
        return x + F.dropout(self.mlp(x), 0.3)


def gradient_penalty():
    model = warmed(Stack(Dropping), 5)
    score = model(x := batch().requires_grad_()).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return gradients(model, score + slope.square().mean()), torch.rand(1)


def batched_gradients():
    model = warmed(Stack(), 5)
    result = model(x := batch(4).requires_grad_())
    return torch.autograd.grad(
        result, x, torch.randn(3, 4, WIDTH), is_grads_batched=True
    )


def input_written_in_place():
    def at_once(blocks, x):
        for block in blocks:
            x += block(x)
        return x

    def at_the_end(blocks, x):
        x += blocks(x)
        return x

    model, found = warmed(Stack(Branch)), []
    for model.run in (at_once, at_the_end):
        found += gradients(model)
    return found


def output_written_in_place():
    class Doubling(Block):
        def forward(self, x):
            return 2 * self.mlp(x).exp()

    model = warmed(Stack(Doubling))
    return gradients(model, model(batch()).mul_(3).mean())


def update_before_the_backward(steps=3, first_update=0):
    """Under autocast, autograd saves the casts and not the weights."""
    model = nn.Sequential(Branch(), Branch())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        with torch.autocast(batch(0).device.type, torch.bfloat16):
            loss = model(batch()).float().square().mean()
        if step >= first_update:
            optimizer.step()
        found = gradients(model, loss)
    return found


def late_update_before_the_backward():
    """By then the blocks are compiled."""
    return update_before_the_backward(steps=5, first_update=4)


def batch_norm():
    class Normed(Block):
        def __init__(self, width):
            super().__init__(width)
            self.norm = nn.BatchNorm1d(width)

    model = warmed(Stack(Normed))
    loss = model(batch()).square().mean()
    loss.backward(retain_graph=True)
    return gradients(model, loss), list(model.buffers())


def hooks_inside():
    model, seen = warmed(Stack()), []
    nn.utils.spectral_norm(model.blocks[0].up)
    model.blocks[1].up.register_forward_hook(lambda m, _, y: seen.append(y) or 2 * y)
    return gradients(warmed(model)), seen


def transform_inside():
    class Sloped(Block):
        def forward(self, x):
            return super().forward(x) + torch.func.grad(lambda y: y.sin().sum())(x)

    return gradients(warmed(Stack(Sloped)))


def modules_in_a_vmap():
    """Room is made as they save tensors, within the transform."""

    class Mapped(Block):
        def forward(self, x):
            return torch.vmap(self.mlp)(F.dropout(x).view(4, -1, WIDTH)).view_as(x)

    return gradients(warmed(Stack(Mapped)))


def control_flow_inside():
    """It calls torch.compile, as flex_attention does."""

    class Choosing(Block):
        def forward(self, x):
            return x + torch.cond(
                x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (self.mlp(x),)
            )

    return gradients(warmed(Stack(Choosing, 2), 1))


def mask_written_between_blocks():
    class Masked(Block):
        def forward(self, x, mask):
            return x + self.mlp(x + mask).sin()

    def run(blocks, x):
        mask = torch.ones(len(x), 1)
        for row, block in enumerate(blocks):
            x, mask[row] = block(x, mask), 0
        return x

    return gradients(warmed(Stack(Masked, run=run)))


def complex_and_sparse_tensors():
    if "GPU_BUILT" in os.environ:
        pytest.skip("the emulated GPU has no cuFFT or cuSPARSE")

    class Spectral(Block):
        mixing = torch.eye(64).roll(1, 0).to_sparse()

        def forward(self, x):
            spectrum = torch.fft.fft(self.mlp(x))
            power = (spectrum * spectrum.conj()).real + spectrum.conj().imag.sin()
            return x + torch.sparse.mm(self.mixing, power).tanh()

    return gradients(Stack(Spectral))


def unset_name_in_a_checkpoint():
    def run(blocks, x, condition=None):
        if condition is not None:
            scale = condition * 2
        function = lambda x: blocks(x) if condition is None else x * scale  # noqa: E731
        return checkpoint(function, x, use_reentrant=False)

    return gradients(Stack(run=run))


def checkpoints_output_written_in_place():
    """This works on stock PyTorch only because of the checkpoint."""

    class Squashing(Block):
        def forward(self, x):
            return self.mlp(x).sigmoid()

    model = warmed(Stack(Squashing, run=each_checkpointed))
    return gradients(model, model(batch()).mul_(2).square().mean())


def reentrant_checkpoint_that_keeps_a_loss():
    """On stock PyTorch, the loss that is kept aside has no gradient."""

    class Routing(Block):
        def forward(self, x):
            self.balance = self.up(x).square().mean()
            return super().forward(x)

    def run(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x + sum(block.balance for block in blocks)

    return gradients(warmed(Stack(Routing, run=run)))


REPLAYED = [
    *(idle_output, logged_statistic, gradient_of_an_inner_output, python_random),
    *(region_without_autocast, private_generator, counter_and_state, batch_norm),
    *(gradient_penalty, batched_gradients, input_written_in_place, hooks_inside),
    *(output_written_in_place, update_before_the_backward, mask_written_between_blocks),
    late_update_before_the_backward,
]
OTHERS = [
    modules_in_a_vmap,
    *(transform_inside, control_flow_inside, complex_and_sparse_tensors),
    *(unset_name_in_a_checkpoint, checkpoints_output_written_in_place),
    reentrant_checkpoint_that_keeps_a_loss,
]
# These come to their use after the blocks have been compiled.
LATE = [
    *(idle_output, gradient_of_an_inner_output, gradient_penalty, batched_gradients),
    *(input_written_in_place, output_written_in_place, logged_statistic),
]


@pytest.fixture
def compiled_calls(monkeypatch):
    # Threads that earlier tests left would keep a block with dropout eager.
    monkeypatch.setattr("torch_overlay._ways.generators._NEVER_DRAW", ("",))
    calls, run = [], CompiledCall.call
    monkeypatch.setattr(CompiledCall, "call", lambda *a: calls.append(1) or run(*a))
    return calls


@pytest.mark.any_device
@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("script", REPLAYED + OTHERS)
def test_a_script_gives_stocks_results(script, line, compiled_calls):
    status = assert_as_on_stock(script, LINES[line])
    if line == "compiled" and script in LATE:
        assert compiled_calls
    if line == "replayed" and script in REPLAYED:
        assert all(each.recomputed for each in blocks_of(status))


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, limit",
    [
        *zip(
            [*LATE, region_without_autocast, batch_norm],
            itertools.cycle(["auto", NO_ROOM]),
        )
    ],
)
def test_so_it_does_under_inductor(script, limit):
    options = {"compile": True, "memory_limit": limit}
    assert_as_on_stock(script, options, rtol=1e-3, atol=1e-4)


def test_a_saved_tensor_that_was_written_to_raises_as_on_stock():
    class Squashing(Block):
        def forward(self, x):
            return self.mlp(x).sigmoid().mul_(2)

    torch_overlay.apply(memory_limit=NO_ROOM)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(Stack(Squashing))


def doubled_through(address_of):
    """Return a block whose kernel the dispatcher cannot see, as Triton's."""

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_in_place):
            result, values = x if is_in_place else torch.empty_like(x), 2 * x
            with torch.utils._mode_utils.no_dispatch():
                ctypes.memmove(address_of(result), address_of(values), x.nbytes)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient, None

    return Doubled.apply


@pytest.mark.parametrize("run", [lambda b, x: b(x), each_checkpointed])
@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("is_seen", [False, True], ids=["from C++", "from Python"])
def test_an_unseen_kernel_is_never_replayed(is_seen, is_in_place, run):
    doubled = doubled_through(torch._C.TensorBase.data_ptr)

    class Kernel(Block):
        def forward(self, x):
            wide = self.up(self.norm(x))
            if is_seen:
                wide.data_ptr()
            return x + self.down(doubled(wide, is_in_place).tanh().sin())

    script = lambda: gradients(Stack(Kernel, run=run))  # noqa: E731
    (record,) = blocks_of(assert_as_on_stock(script, LINES["replayed"]))
    assert record.recomputed and "gave other values" not in record.remark


def test_a_kernel_that_changes_nothing_at_first_is_not_replayed():
    class Clipping(Block):
        bound = 1e9

        def forward(self, x):
            wide = self.up(self.norm(x))
            values = wide.detach().numpy()
            values.clip(-self.bound, self.bound, out=values)
            return x + self.down(wide.tanh())

    def script():
        Clipping.bound = 1e9
        model = warmed(Stack(Clipping))
        Clipping.bound = 0.1
        return gradients(model)

    assert_as_on_stock(script, LINES["replayed"])


def test_another_librarys_op_runs_once():
    calls = []
    with torch.library._scoped_library("of_a_script", "DEF") as library:
        library.define("count(Tensor x) -> Tensor")
        library.impl("count", lambda x: x * (calls.append(1) or len(calls)), "CPU")

        class Counting(Block):
            def forward(self, x):
                return x + self.mlp(x) * torch.ops.of_a_script.count(x.detach()).cos()

        def script():
            calls.clear()
            return gradients(warmed(Stack(Counting))), len(calls)

        for options in LINES.values():
            assert_as_on_stock(script, options)


@pytest.mark.parametrize("run", [lambda b, x: b(x), each_checkpointed])
@pytest.mark.parametrize("limit", [NO_ROOM, "1GiB"])
def test_collectives_are_as_many_as_on_stock(limit, run, tmp_path, monkeypatch):
    """Ranks decide apart what to recompute, and would hang otherwise."""

    class Exchanging(Block):
        def forward(self, x):
            dist.all_reduce(count := torch.ones(1))
            return x + (self.mlp(x) * count).tanh()

    def script():
        before = dist.group.WORLD._get_sequence_number_for_group()
        found = gradients(warmed(Stack(Exchanging, run=run)))
        return found, dist.group.WORLD._get_sequence_number_for_group() - before

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert_as_on_stock(script, {"memory_limit": limit, "compile": "aot_eager"})
    finally:
        dist.destroy_process_group()


class Switched(Block):
    scale = 1

    def forward(self, x):
        return x + self.mlp(x * self.scale).tanh()


@pytest.mark.parametrize("limit", [NO_ROOM, "1GiB"])
def test_a_checkpoint_that_is_taken_over_has_no_second_run(limit, only_the_guard):
    """Stock's would see the last adapter in both passes."""

    def script(run=each_checkpointed):
        model = Stack(Switched, run=run)
        for _ in range(3):
            loss = 0
            for Switched.scale in (1, -2):
                loss = loss + model(batch()).square().mean()
            found = gradients(model, loss)
        return found

    plain = lambda: script(lambda blocks, x: blocks(x))  # noqa: E731
    assert_as_on_stock(script, {"memory_limit": limit}, plain)


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("block", [Block, Dropping])
def test_another_threads_draws_are_not_repeated(block, line):
    drawn, done = [], threading.Event()

    def draw():
        while not done.wait(0.0005):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    (thread := threading.Thread(target=draw)).start()
    try:
        torch_overlay.apply(**LINES[line])
        warmed(Stack(block), 6)
    finally:
        done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 3


def test_a_draw_that_is_not_used_still_moves_the_generator():
    class Drawing(Block):
        def forward(self, x):
            F.dropout(x, 0.5).sum()
            return x + F.dropout(self.mlp(x), 0.5)

    assert_as_on_stock(lambda: gradients(warmed(Stack(Drawing))), LINES["compiled"])


def test_a_draw_that_another_thread_came_before_is_kept(monkeypatch):
    from torch_overlay._ways import generators, tape

    def raced(*args):
        draw = draw_of(*args)
        torch.rand(1)
        return draw

    class Masking(Block):
        def forward(self, x):
            return F.dropout(x * self.norm.weight, 0.5)

    draw_of = tape.draw_of
    monkeypatch.setattr(generators, "other_threads_may_draw", lambda: True)
    torch_overlay.apply(memory_limit=NO_ROOM)
    model, x = nn.Sequential(Masking(), Masking()), batch().requires_grad_()
    model(x).sum().backward()
    monkeypatch.setattr(tape, "draw_of", raced)
    result = model(x)
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0] != 0, result != 0)


def test_what_the_script_compiles_inside_a_block_is_compiled():
    graphs = []

    @torch.compile(backend=lambda module, _: graphs.append(module) or module)
    def gate(x):
        return x * x.sigmoid()

    class Gated(Block):
        def forward(self, x):
            return x + gate(self.mlp(x))

    torch_overlay.apply(memory_limit=NO_ROOM)
    warmed(Stack(Gated))
    assert graphs
    assert "the script compiles a part of it" in str(torch_overlay.status())


@pytest.mark.slow
def test_compiled_autograd_gets_what_was_dropped():
    def script():
        model = Stack(depth=2)
        loss = model(batch()).square().mean()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            return gradients(model, loss)

    assert_as_on_stock(script, LINES["replayed"], rtol=1e-5, atol=1e-6)


def test_a_replay_does_not_start_from_a_tensor_that_was_freed():
    """Only an output that the script discards has saved the kernel's result."""

    class Kernel(Block):
        def forward(self, x):
            (wide := self.up(x)).data_ptr()
            return self.down((wide + 1).tanh().sin()), wide.sin()

    def script():
        model = Stack(Kernel, run=lambda blocks, x: blocks[1](blocks[0](x)[0])[0])
        loss = model(batch()).square().mean()
        if state.regions:
            state.regions.training.schedulers[loss.device].guard.make_room(2**40)
        return gradients(model, loss)

    assert blocks_of(assert_as_on_stock(script, {"memory_limit": "1GiB"}))[0].recomputed


def test_a_patched_linear_layer_is_recorded_op_by_op(monkeypatch):
    linear = F.linear
    monkeypatch.setattr(F, "linear", lambda *args: linear(*args).tanh())
    assert_as_on_stock(lambda: gradients(Stack()), LINES["replayed"])
