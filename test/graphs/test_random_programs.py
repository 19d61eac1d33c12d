"""Random programs: values against eager, and peaks against the allocator."""

import copy
import random

import pytest
from random_programs import Program
from support import EAGER_BACKENDS, last_plan

import torch
import torch_overlay
from torch._functorch import config
from torch_overlay._cli.probe import observe


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay.*lowest peak")


@pytest.fixture
def threads(seed):
    torch.set_num_threads(1 + seed // 2 % 2)
    yield
    torch.set_num_threads(1)


def outcome(program, step, x):
    """Return the loss, the gradients and the buffers after a step from one seed."""
    torch.manual_seed(1)
    loss = step(x)
    loss.backward()
    gradients = [w.grad.flatten() for w in program.parameters() if w.grad is not None]
    buffers = [buffer.flatten() for buffer in program.buffers()]
    return loss.detach(), torch.cat(gradients), torch.cat(buffers)


def peak_of_a_step(program, step, x):
    program.zero_grad()
    return observe(lambda: step(x).backward())[0]


def compiled_like_eager(seed, backend):
    """Return a program, compiled, and its input, if a step of it matches eager's."""
    program, x = program_and_input(seed, backend)
    reference = copy.deepcopy(program)
    compiled = torch.compile(program, backend=backend, fullgraph=True)
    with config.patch(enable_autograd_cache=False):
        actual = outcome(program, compiled, x)
    # Other backends keep more precision than eager does between bf16 ops.
    tolerance = 0.1 if program.autocast and backend != "aot_eager" else 2e-3
    for ours, eagers in zip(actual, outcome(reference, reference, x)):
        error = (ours - eagers).norm()
        assert error <= tolerance * (eagers.norm() + 1e-2), str(program)
    return program, compiled, x


def program_and_input(seed, backend):
    # Only aot_eager draws the numbers that eager does.
    program = Program(seed, draws=backend == "aot_eager")
    return program, torch.randn(program.shape)


def skip_if_stock_fails(seed, backend):
    torch_overlay.revert()
    try:
        # Stock draws again at budget 0, and so is tried there only without draws.
        for budget in [1] if backend == "aot_eager" else [1, 0]:
            torch.compiler.reset()
            with config.patch(activation_memory_budget=budget):
                compiled_like_eager(seed, backend)
    except (AssertionError, RuntimeError) as error:
        pytest.skip(f"stock PyTorch fails on this too: {str(error)[:80]}")


def check(seed, backend):
    eager, x = program_and_input(seed, backend)
    limit = int(peak_of_a_step(eager, eager, x) * random.Random(seed).uniform(0.3, 1))
    torch_overlay.apply(peak_limit=limit)
    try:
        program, compiled, x = compiled_like_eager(seed, backend)
    except (AssertionError, RuntimeError):
        skip_if_stock_fails(seed, backend)
        raise

    peak, record = peak_of_a_step(program, compiled, x), last_plan()
    assert record.predicted_peak >= peak * 0.99, str(program)
    assert peak * 0.99 <= limit or record.warnings, str(program)


@pytest.mark.seeds(*range(12))
def test_on_both_aot_eager_backends(seed, threads):
    check(seed, EAGER_BACKENDS[seed % 2])


@pytest.mark.slow
@pytest.mark.seeds(1)
def test_on_inductor(seed, threads):
    check(seed, "inductor")
