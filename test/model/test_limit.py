"""The limit on scripts that compile nothing, and what is recomputed under it."""

import functools
import json

import counted_blocks
import pytest
from support import HELPERS_PATH, live_bytes, python, slow
from uses import (
    batch,
    Block,
    blocks_of,
    each_checkpointed,
    gradients,
    in_turn,
    NO_ROOM,
    Stack,
)

import torch
import torch_overlay
from torch_overlay._cli.probe import observe


@pytest.fixture(scope="module")
def shares(counter):
    @functools.cache
    def run(backend):
        script = counted_blocks.__file__
        result = python(script, backend, PYTHONPATH=HELPERS_PATH, **counter)
        assert result.returncode == 0, result.stderr[-3000:]
        return json.loads(result.stdout)

    return run


@pytest.mark.xdist_group("counted blocks")
@pytest.mark.parametrize(
    "case, backend",
    [
        *((case.__name__, "off") for case in counted_blocks.cases_for("off")),
        *(slow(c.__name__, "aot_eager") for c in counted_blocks.cases_for("aot_eager")),
    ],
)
def test_every_step_is_within_the_limit(case, backend, shares):
    assert shares(backend)[case] <= 1


@pytest.mark.slow
def test_each_of_those_cases_fails_without_the_overlay(shares):
    found = shares(counted_blocks.IDLE)
    assert len(found) == len(counted_blocks.cases_for("off"))
    assert not [case for case, share in found.items() if share <= 1]


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
@pytest.mark.parametrize("compile", [None, "aot_eager"])
def test_ample_memory_recomputes_nothing_from_the_first_step(run, compile):
    model = Stack(depth=6)
    expected = observe(lambda: gradients(model))[1]
    model.run = run
    torch_overlay.apply(memory_limit="1GiB", compile=compile)
    assert observe(lambda: gradients(model))[1] == expected
    for _ in range(3):
        gradients(model)
    assert observe(lambda: gradients(model))[1] == expected


class Spiking(Block):
    """It holds far more for a moment than it saves."""

    def forward(self, x):
        wide = x.detach().repeat(1, 100)
        return x + self.mlp(x) + wide.mean()


def test_a_first_pass_leaves_room_for_the_temporaries_of_the_call_before():
    model, x = Stack(Spiking, depth=12), batch(2048)
    torch_overlay.apply(memory_limit=live_bytes() + (room := 150 * x.nbytes))
    assert observe(lambda: gradients(model, model(x).sum()))[0] <= room


def test_ample_memory_needs_no_tape():
    model, modes = Stack(), []
    depth = torch._C._len_torch_dispatch_stack
    model.blocks[1].up.register_forward_hook(lambda *_: modes.append(depth()))
    torch_overlay.apply(memory_limit="1GiB")
    for _ in range(3):
        gradients(model)
    assert modes == [1, 0, 0]


@pytest.mark.parametrize("run, taped", [(in_turn, 1), (each_checkpointed, 0)])
def test_a_pass_that_fits_once_tapes_only_what_nothing_else_could_free(run, taped):
    model, x, modes = Stack(depth=12, run=run), batch(8192), {}
    depth = torch._C._len_torch_dispatch_stack
    for place, block in enumerate(model.blocks):
        block.up.register_forward_hook(lambda *_, n=place: modes.update({n: depth()}))
    torch_overlay.apply(memory_limit=live_bytes() + 165 * x.nbytes)
    for _ in range(4):
        gradients(model, model(x).sum())
    assert [modes[n] for n in (0, 5, 10, 11)] == [0, 0, taped, taped]
    assert not torch_overlay.status().work.recomputed


@pytest.mark.filterwarnings("ignore")
def test_spare_memory_keeps_the_matmuls_first():
    def flops(limit):
        with torch_overlay.applied(memory_limit=limit):
            for _ in range(2):
                step()
            return observe(step)[1], torch_overlay.status().step

    model, x = Stack(depth=12), batch(2048)
    step = lambda: gradients(model, model(x).square().mean())  # noqa: E731
    (least, high), (most, low) = flops("1GiB"), flops(NO_ROOM)
    halfway, _ = flops((high.peak + low.peak) // 2)
    assert 0 <= halfway - least < 0.3 * (most - least)


def test_a_step_over_the_limit_is_told_why():
    torch_overlay.apply(memory_limit=NO_ROOM)
    with pytest.warns(RuntimeWarning, match="a step took .* The largest part"):
        gradients(Stack())
    assert blocks_of(torch_overlay.status())[0].recomputed == 1
