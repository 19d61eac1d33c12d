"""Without ``compile``, blocks run in tiles only where nothing else meets the limit."""

from contextlib import nullcontext

import pytest
from support import live_bytes
from uses import (
    batch,
    Block,
    blocks_of,
    each_checkpointed,
    gradients,
    in_turn,
    Narrow,
    NO_ROOM,
    Stack,
)

import torch
import torch._inductor.config
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli.probe import observe
from torch_overlay._model.blocks.eager_peak import eager_peak
from torch_overlay._model.blocks.plan_choice import CompiledRun
from torch_overlay._state import state
from torch_overlay._ways import proven_call


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")
ROWS, WIDTH = 8192, 16
STREAM = ROWS * WIDTH * 4
# An eager call of a Wide takes about 50 times its input, and the bound on that is 100.
TIGHT, NEARLY_TIGHT = 30, 70
IN_TILES = "is traced and runs in tiles where nothing else meets the limit"


class Wide(Block):
    def __init__(self, width):
        super().__init__(width)
        self.up, self.down = nn.Linear(width, 16 * width), nn.Linear(16 * width, width)


class Dropping(Wide):
    def forward(self, x):
        return x + F.dropout(self.mlp(F.dropout(x, 0.1)), 0.2)


@pytest.fixture(autouse=True)
def no_other_thread_draws(monkeypatch):
    """Earlier tests may have left threads, beside which the CPU's draws stay eager."""
    monkeypatch.setattr(CompiledRun, "shares_its_generator", False)


def limit_to(streams):
    torch_overlay.apply(memory_limit=live_bytes() + streams * STREAM)


def step(model, x):
    """Return the gradients, a later draw, and the peak over a block's input."""
    found = []
    torch.manual_seed(0)
    peak, _ = observe(lambda: found.extend(gradients(model, model(x).square().mean())))
    return [*found, torch.rand(4)], peak / STREAM


def assert_equal(actual, expected, error=0):
    torch.testing.assert_close(actual, expected, rtol=100 * error, atol=error)


def tiles():
    return {each.tiles for each in blocks_of(torch_overlay.status())}


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
@pytest.mark.parametrize("block", [Wide, Dropping])
def test_a_limit_under_one_eager_call_is_met_from_the_first_step(block, run):
    model, x = Stack(block, run=run), batch(ROWS)
    expected, _ = step(model, x)
    limit_to(TIGHT)
    for _ in range(3):
        actual, peak = step(model, x)
        assert_equal(actual, expected, 1e-6)
        assert peak <= TIGHT
    assert IN_TILES in str(torch_overlay.status())


def test_it_needs_no_compiler():
    model, x = Stack(Wide), batch(ROWS)
    limit_to(TIGHT)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        peaks = [step(model, x)[1] for _ in range(8)]
    assert max(peaks) <= TIGHT and tiles() == {IN_TILES}


def test_a_trace_that_shows_room_for_eager_calls_changes_no_bit(monkeypatch):
    traces = []

    def noted(*args):
        traces.append(eager_peak(*args))
        return traces[-1]

    monkeypatch.setattr("torch_overlay._model.blocks.last_resort.eager_peak", noted)
    model, x = Stack(Dropping), batch(ROWS)
    expected, _ = step(model, x)
    limit_to(NEARLY_TIGHT)
    for _ in range(3):
        actual, peak = step(model, x)
        assert_equal(actual, expected)
        assert peak <= NEARLY_TIGHT
    assert len(traces) == 1 and tiles() == {""}


def test_only_the_long_batches_run_in_tiles():
    model, sizes = Stack(Wide), (512, ROWS, 700, ROWS + 300, 512, ROWS - 1000)
    batches = list(map(batch, sizes))
    expected = [step(model, x)[0] for x in batches]
    limit_to(TIGHT)
    for x, eagers in zip(batches, expected):
        actual, peak = step(model, x)
        assert_equal(actual, eagers, 1e-6 * (len(x) > 1000))
        assert peak <= TIGHT


class Printing(Wide):
    def forward(self, x):
        print("a block")
        return super().forward(x)


class Mixing(Wide):
    def forward(self, x):
        return x + self.down(self.up(x).softmax(0).tanh())


class Checkpointing(Wide):
    def forward(self, x):
        return x + checkpoint(self.mlp, x, use_reentrant=False)


class Hooked(Wide):
    def __init__(self, width):
        super().__init__(width)
        self.up.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    "block, why",
    [
        (Printing, "compiling it raised"),
        (Mixing, "tiles would not lower its peak"),
        (Checkpointing, "the script checkpoints parts of it"),
        (Hooked, "modules inside it have hooks"),
    ],
)
def test_a_block_that_tiles_cannot_help_stays_eager_and_says_why(block, why, capsys):
    model, x = Stack(block), batch(ROWS)
    expected, _ = step(model, x)
    printed = capsys.readouterr().out
    limit_to(TIGHT)
    assert_equal(step(model, x)[0], expected)
    assert capsys.readouterr().out == printed
    assert f"cannot run in tiles, since {why}" in str(torch_overlay.status())


class Counting(Wide):
    """Its checkpoint's second run counts too."""

    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize("streams", [TIGHT, NEARLY_TIGHT])
def test_a_first_call_that_is_not_tiled_after_all_gets_its_checkpoint(streams):
    model, x = Stack(Counting, run=each_checkpointed), batch(ROWS)
    expected, stocks = step(model, x)
    limit_to(streams)
    actual, peak = step(model, x)
    assert_equal(actual, expected)
    assert [each.calls for each in model.blocks] == [4, 4, 4]
    assert peak <= max(stocks + 0.1, streams)


@pytest.mark.parametrize("case", ["selective", "a hook", "its own call"])
def test_a_first_checkpoint_that_may_hold_more_than_the_block_is_entered(case):
    class Calling(Wide):
        def __call__(self, x):
            return super().__call__(x.sin())

    def run(blocks, x):
        contexts = {"context_fn": lambda: (nullcontext(), nullcontext())}
        how = contexts if case == "selective" else {}
        return checkpoint(blocks[0], x, use_reentrant=False, **how)

    model = Stack(Calling if case == "its own call" else Wide, run=run)
    if case == "a hook":
        model.blocks[0].register_forward_pre_hook(lambda _, args: args[0].sin())
    limit_to(TIGHT)
    model(batch(ROWS))
    assert blocks_of(status := torch_overlay.status()) and not status.graphs


def test_a_limit_that_nothing_could_meet_traces_nothing():
    model, x = Stack(Wide), batch(ROWS)
    expected, _ = step(model, x)
    limit_to(2)
    for _ in range(4):
        torch.manual_seed(0)
        actual = gradients(model, model(x).square().mean())
        assert_equal(actual, expected[:-1])
    assert torch_overlay.status().step.peak
    assert tiles() == {""} and not torch_overlay.status().graphs


def test_inputs_are_offloaded_before_anything_is_tiled(tmp_path):
    model, x = Stack(Wide, depth=1), batch(ROWS)
    floor = step(model, x)[1]
    model, found = Stack(Wide, depth=6), []
    for offload in (False, tmp_path):
        limit = live_bytes() + int((floor + 2.5) * STREAM)
        with torch_overlay.applied(memory_limit=limit, offload=offload):
            step(model, x)
            found += tiles()
    assert found == [IN_TILES, ""]


def test_a_deep_model_needs_room_for_the_snapshots_of_its_spans():
    model, x = Stack(Wide, depth=1), batch(ROWS)
    limit = step(model, x)[1] + 5
    model = Stack(Wide, depth=20)
    limit_to(int(limit))
    gradients(model, model(x).sum())
    assert tiles() == {IN_TILES}


class Adapter(nn.Linear):
    """Its argument outlives its last use, which saves none of it."""

    def forward(self, x):
        return super().forward(x.add(1).add(1).add(1)).detach()


class Adapted(Wide):
    def __init__(self, width):
        super().__init__(width)
        self.down = Adapter(16 * width, width).requires_grad_(False)

    def forward(self, x):
        return x * self.down(self.up(x).detach()) + self.up.weight.sum()


@pytest.mark.parametrize("block", [Wide, Dropping, Mixing, Adapted])
def test_a_traces_eager_peak_is_the_allocators(block):
    module, x, found = block(WIDTH), batch(ROWS).requires_grad_(), []

    def backend(graph, inputs):
        found.append(eager_peak(graph, inputs))
        return graph

    def call():
        result = module(x)
        torch.autograd.grad(result, [x, module.up.weight], torch.ones_like(result))

    torch.compile(module, backend=backend, fullgraph=True)(x)
    assert found[0] == pytest.approx(observe(call)[0], rel=0.05)


class Norm(nn.Module):
    """Its backward holds many copies of its input in a wider type."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        x = x.double()
        return self.weight * (x * x.square().mean(-1, keepdim=True).rsqrt()).float()


@pytest.mark.parametrize("streams, is_a_block", [(12, True), (40, False)])
def test_a_lone_layer_that_may_not_fit_becomes_a_block(streams, is_a_block):
    model, x = nn.Sequential(Stack(Narrow, 8), Norm()), batch(ROWS)
    expected, _ = step(model, x)
    limit_to(streams)
    assert_equal(step(model, x)[0], expected)
    (found,) = torch_overlay.status().models
    assert any(each.type == "Norm" for each in found.blocks) == is_a_block
    assert ("1" in found.eager) != is_a_block


def test_a_lone_layer_leaves_the_tape_of_the_code_between_blocks(monkeypatch):
    class Normed(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = block(x) / 2
            return self.norm(x)

    monkeypatch.setattr("torch_overlay._model.registry.lone_need", lambda _: 2**40)
    model, x = Normed(Narrow, 24), batch(ROWS)
    model.norm = Norm()
    limit_to(20)
    gradients(model, model(x).sum())
    (norm,) = (b for b in blocks_of(torch_overlay.status()) if b.type == "Norm")
    assert not norm.remark


class Deep(Wide):
    """It saves none of the wide tensors that it makes first."""

    def forward(self, x):
        wide = self.up(x)
        wide = (wide + wide.roll(1, 1)).tanh()
        return x + self.down(F.gelu(F.layer_norm(wide, [16 * WIDTH])))


def test_a_trial_in_little_room_frees_what_it_has_proven(monkeypatch):
    peaks, losses, model, x = [], [], Stack(Deep), batch(ROWS)
    expected, _ = step(model, x)
    for copies in (proven_call._TRIAL_COPIES, -(10**6)):
        monkeypatch.setattr(proven_call, "_TRIAL_COPIES", copies)
        monkeypatch.setattr(state, "trainings", {})
        with torch_overlay.applied(memory_limit=NO_ROOM):
            torch.manual_seed(0)

            peaks.append(observe(lambda: losses.append(model(x).square().mean()))[0])
            assert_equal(gradients(model, losses.pop()), expected[:-1])
    assert peaks[0] < 0.9 * peaks[1]
