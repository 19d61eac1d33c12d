"""A small model, and ways to see its joint graph and its true peak."""

import itertools
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing.planning.graph.joint import JointGraph
from torch.profiler import profile


ROWS, WIDTH, LAYERS = 1024, 16, 12
LIMIT = 14 * ROWS * WIDTH * 4  # eager holds two such activations for each layer


def chain(x, *weights):
    for weight in weights:
        x = (x @ weight).cos()
    return x.sum()


def chain_inputs(rows=ROWS, layers=LAYERS):
    torch.manual_seed(0)
    weights = (torch.randn(WIDTH, WIDTH) / 4 for _ in range(layers))
    return torch.randn(rows, WIDTH), *(w.requires_grad_() for w in weights)


def run(compiled, inputs):
    """Return the allocator's peak over a step, and the gradients."""
    torch.autograd.grad(compiled(*inputs), inputs[1:])
    with profile(profile_memory=True) as profiler:
        gradients = torch.autograd.grad(compiled(*inputs), inputs[1:])
    events = profiler.profiler.kineto_results.events()
    events.sort(key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes)), gradients


def study(analyse, function, inputs, backend="aot_eager"):
    """Return what ``analyse`` makes of the joint graph, and the compiled function."""
    stock, found = partitioners.choose_saved_values_set, []

    def choose(graph, node_info, memory_budget):
        saved = stock(graph, node_info, memory_budget)
        joint = JointGraph(graph, node_info, 1)
        with mock.patch.object(partitioners, "choose_saved_values_set", stock):
            found.append(analyse(joint, saved))
        return saved

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend)
    with (
        config.patch(enable_autograd_cache=False),
        mock.patch.object(partitioners, "choose_saved_values_set", choose),
    ):
        compiled(*inputs)
    return found[0], compiled
