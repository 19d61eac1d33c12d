"""Models and helpers that several test files use."""

import functools
import importlib.util
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import torch
import torch_overlay
from torch._dispatch.python import no_python_dispatcher
from torch._functorch import config, partitioners
from torch_overlay._measure.census import Census


ROOT = Path(__file__).parents[1]
HELPERS_PATH = os.pathsep.join(map(str, (ROOT, ROOT / "tools", ROOT / "test")))
EAGER_BACKENDS = ["aot_eager", "aot_eager_decomp_partition"]
PLANNERS = ["default", "peak"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
INDUCTOR = slow("inductor")
BACKENDS = [*EAGER_BACKENDS, INDUCTOR]

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers") or torch.__version__ < "2.7",
    reason="needs transformers, whose models do not compile on PyTorch 2.6",
)
needs_data_dependent_shapes = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="stock 2.6 fails on these below budget 1"
)


def on_backends(*axes):
    """Return all combinations with each eager backend, and a few with Inductor.

    Its compiles take seconds, so its cases only have each value of each axis once.
    """
    longest = max(map(len, axes))
    few = (tuple(axis[n % len(axis)] for axis in axes) for n in range(longest))
    return [
        *itertools.product(*axes, EAGER_BACKENDS),
        *(slow(*each, "inductor") for each in few),
    ]


def chain(x, *weights):
    for weight in weights:
        x = (x @ weight).cos()
    return x.sum()


def chain_inputs(layers=8, rows=256, width=16):
    shapes = [(rows, width)] + [(width, width)] * layers
    return [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]


class CompiledChain:
    """A script that compiles ``chain`` and trains it."""

    def __init__(self, backend="aot_eager", **sizes):
        self.inputs = chain_inputs(**{"rows": 4096, **sizes})
        self.optimizer = torch.optim.SGD(self.inputs[1:], 1e-6)
        self.compiled = torch.compile(chain, backend=backend)
        self.before_the_backward = lambda: None

    def loss(self):
        return self.compiled(*self.inputs)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.inputs[0].grad = None

    def train(self, steps=1):
        for _ in range(steps):
            loss = self.loss()
            self.before_the_backward()
            loss.backward()
            del loss
            self.update()


def gradients(loss, inputs):
    wanted = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return torch.autograd.grad(loss, wanted)


def compiled_step(function, inputs, budget, backend="aot_eager", **settings):
    """Compile afresh and run a step. Returns the loss and the gradients."""
    torch.compiler.reset()
    with config.patch(activation_memory_budget=budget, **settings):
        loss = torch.compile(function, backend=backend)(*inputs)
        return loss, gradients(loss, inputs)


def assert_step_matches_eager(
    function, inputs, budget, backend="aot_eager", **settings
):
    _, actual = compiled_step(function, inputs, budget, backend, **settings)
    expected = gradients(function(*inputs), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def last_plan():
    return torch_overlay.status().graphs[-1]


def held_bytes(function, inputs):
    """Return the bytes that autograd holds after a forward, beyond its inputs."""
    held = {}

    def pack(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*inputs)
    given = {x.untyped_storage().data_ptr() for x in inputs}
    return sum(size for address, size in held.items() if address not in given)


def python(*arguments, cwd=None, stdin=None, seconds=600, **variables):
    # The emulator reaches a child through the path.
    emulator = ROOT / "tools/emulator" if "GPU_BUILT" in os.environ else ""
    paths = variables.get("PYTHONPATH", str(ROOT)), str(emulator)
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ
        | variables
        | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        cwd=cwd,
        stdin=None if stdin is None else subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output = process.communicate(stdin, seconds)
        finally:
            process.terminate()  # a kill would leave torchrun's workers behind
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def on_two_ranks(out, *arguments, **settings):
    """Run two gloo ranks on loopback, and return the JSON that each put in ``out``."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    result = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", *arguments),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        PYTHONPATH=HELPERS_PATH,
        **settings,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return [json.loads((out / f"{rank}.json").read_text()) for rank in (0, 1)]


def avoid_gloos_deadlock():
    """Keep stock PyTorch's exchange of plans from hanging on a busy machine.

    The Python dispatcher holds the GIL while it queues a collective, and gloo's worker
    holds the queue while it waits for the GIL.
    """
    exchange = partitioners._sync_decision_cross_ranks

    def without_the_dispatcher(*args):
        with no_python_dispatcher():
            return exchange(*args)

    partitioners._sync_decision_cross_ranks = without_the_dispatcher


def live_bytes():
    storages, borrowed = Census(torch.device("cpu")).take_storages()
    return sum(storage.nbytes() for storage in storages) + borrowed
