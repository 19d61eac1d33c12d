"""The limit on scripts that compile nothing, and what is recomputed under it."""

import functools
import json
import math
import random

import counted_blocks
import pytest
from support import HELPERS_PATH, live_bytes, python, slow
from uses import batch, blocks_of, each_checkpointed, gradients, in_turn, NO_ROOM, Stack

import torch
import torch_overlay
from torch_overlay._cli.probe import observe
from torch_overlay._step.eviction import Offer, take_cheapest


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


def test_ample_memory_needs_no_tape():
    model, modes = Stack(), []
    depth = torch._C._len_torch_dispatch_stack
    model.blocks[1].up.register_forward_hook(lambda *_: modes.append(depth()))
    torch_overlay.apply(memory_limit="1GiB")
    for _ in range(3):
        gradients(model)
    assert modes == [1, 0, 0]


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
def test_a_pass_that_fits_once_tapes_only_its_later_blocks(run):
    model, x, modes = Stack(depth=12, run=run), batch(8192), {}
    depth = torch._C._len_torch_dispatch_stack
    for place, block in enumerate(model.blocks):
        block.up.register_forward_hook(lambda *_, n=place: modes.update({n: depth()}))
    torch_overlay.apply(memory_limit=live_bytes() + 165 * x.nbytes)
    for _ in range(4):
        gradients(model, model(x).sum())
    assert [modes[n] for n in (0, 5, 10, 11)] == [0, 0, 1, 1]
    assert not torch_overlay.status().work.recomputed


def test_a_pass_that_outgrows_its_room_replays_before_it_reruns_python():
    model, x, calls = Stack(depth=12, run=each_checkpointed), batch(8192), []
    for block in model.blocks:
        block.up.register_forward_hook(lambda *_: calls.append(1))
    torch_overlay.apply(memory_limit=live_bytes() + 165 * x.nbytes)
    for _ in range(4):
        gradients(model, model(x).sum())
    calls.clear()
    gradients(model, sum(model(x).sum() for _ in range(3)))
    assert len(calls) == 3 * 12 and torch_overlay.status().work.recomputed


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


def time_of(offers):
    return sum(each.time_per_byte * each.bytes for each in offers)


@pytest.mark.seeds(*range(20))
def test_what_is_dropped_is_the_cheapest_that_is_enough(seed):
    """Most of these lie outside the knapsack's core, and all within it can matter."""
    rng = random.Random(seed)
    rates = [*(n / 1000 for n in range(8)), *(1 + rng.random() for _ in range(5))]
    rates += [1000 + n for n in range(8)]
    offers = [Offer(r, n, rng.randint(40, 99), 0, n) for n, r in enumerate(rates)]
    cheap, middle = offers[:8], offers[8:13]
    wanted = sum(e.bytes for e in cheap) + rng.randint(1, sum(e.bytes for e in middle))
    best = {0: 0}  # the least time in which so many bytes are freed
    for each in offers:
        for size, time in list(best.items()):
            more = min(size + each.bytes, wanted)
            best[more] = min(best.get(more, math.inf), time + time_of([each]))
    taken = take_cheapest(heap := sorted(offers), wanted)
    assert sum(each.bytes for each in taken) >= wanted
    assert best[wanted] - 1e-9 <= time_of(taken) <= best[wanted] + time_of(cheap)
    assert sorted(taken + heap) == sorted(offers)
