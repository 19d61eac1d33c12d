"""Gradients that are added during the backward must look like eager's from outside."""

import copy
import warnings
from itertools import pairwise

import pytest

import torch
import torch_overlay
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.testing._internal.two_tensor import TwoTensor
from torch_overlay._cli.probe import observe
from torch_overlay._gradients import accumulator


WIDTH = 128


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.embed.weight
        self.layers[5].weight = self.layers[2].weight
        self.layers[3].weight = nn.Parameter(self.layers[3].weight.detach().t())

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(x).square().mean()

    @property
    def watched(self):
        return self.layers[6].weight


@pytest.fixture(autouse=True)
def limit():
    torch_overlay.apply(memory_limit="1TiB")


@pytest.fixture
def taken(monkeypatch):
    """The addresses of the parameters whose gradients were added early."""
    addresses, stock = [], accumulator.may_add

    def may_add(receiver, gradient):
        if answer := stock(receiver, gradient):
            addresses.append(receiver.variable.data_ptr())
        return answer

    monkeypatch.setattr(accumulator, "may_add", may_add)
    return addresses


def batch(rows=8):
    return torch.arange(rows) * 3


def as_in_eager(script, backend="aot_eager", **settings):
    """Run it with old gradients, in eager and compiled. Returns the compiled model."""
    model, outcomes = Model(), []
    for each, is_compiled in [(copy.deepcopy(model), False), (model, True)]:
        for weight in each.parameters():
            weight.grad = torch.full_like(weight, 0.5)
        run = torch.compile(each, backend=backend, **settings) if is_compiled else each
        seen = script(each, run)
        outcomes.append((seen, [weight.grad for weight in each.parameters()]))
    torch.testing.assert_close(*reversed(outcomes), rtol=1e-4, atol=1e-4)
    status = torch_overlay.status()
    assert not status.active or "save little" in status.graphs[0].reason
    return model


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_old_gradients_are_added_to_in_place(backend):
    def script(model, run):
        before = [weight.grad for weight in model.parameters()]
        run(batch()).backward()
        loss = run(batch())
        peaks.append(observe(loss.backward)[0])
        assert all(a is b.grad for a, b in zip(before, model.parameters()))
        return nn.utils.clip_grad_norm_(model.parameters(), 1)

    peaks = []
    weights = sum(each.nbytes for each in as_in_eager(script, backend).parameters())
    assert peaks[1] < 0.6 * weights


def test_first_gradients_are_laid_out_like_their_weights(taken):
    def script(model, run):
        model.zero_grad()
        run(batch()).backward()
        assert all(w.grad.stride() == w.stride() for w in model.parameters())

    assert as_in_eager(script).layers[3].weight.data_ptr() in taken


def test_sizes_among_the_inputs_do_not_shift_the_gradients(taken):
    as_in_eager(lambda model, run: run(batch()).backward(), dynamic=True)
    assert len(taken) >= 6


def test_a_weight_that_is_used_outside_the_graph_too(taken):
    def script(model, run):
        loss = run(batch()) + run(batch()) / 2 + model.watched.square().sum()
        loss.backward(retain_graph=False)

    assert taken.count(as_in_eager(script).watched.data_ptr()) == 2


def tensor_hook(weight, seen):
    def halve(gradient):
        seen.append(gradient.clone())
        return gradient / 2

    return weight.register_hook(halve)


def hook_after_accumulation(weight, seen):
    def step(weight):
        seen.append(weight.grad.clone())
        weight.data.mul_(0.5)

    return weight.register_post_accumulate_grad_hook(step)


def node_prehook(weight, seen):
    node = get_gradient_edge(weight).node
    return node, node.register_prehook(lambda given: seen.append(given[0].clone()))


def node_hook(weight, seen):
    node = get_gradient_edge(weight).node
    return node, node.register_hook(lambda _, given: seen.append(given[0].clone()))


@pytest.mark.parametrize(
    "register", [tensor_hook, hook_after_accumulation, node_prehook, node_hook]
)
def test_a_hook_sees_what_it_sees_in_eager(register, taken):
    def script(model, run):
        seen, loss = [], run(batch())
        held = register(model.watched, seen)
        loss.backward()
        del held
        assert len(seen) == 1
        return seen

    assert as_in_eager(script).watched.data_ptr() not in taken
    assert len(taken) >= 5


def test_autograd_grad_leaves_the_old_gradients_alone(taken):
    def script(model, run):
        return torch.autograd.grad(run(batch()), [model.watched, model.head.weight])

    as_in_eager(script)
    assert not taken


def test_a_backward_for_some_inputs_reaches_only_those(taken):
    model = as_in_eager(lambda model, run: run(batch()).backward(inputs=model.watched))
    assert taken == [model.watched.data_ptr()]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_does_not_change_the_old_tensor():
    def script(model, run):
        old = model.watched.grad
        with torch._functorch.config.patch(donated_buffer=False):
            run(batch()).backward(create_graph=True)
        return old

    as_in_eager(script)


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_mode_still_finds_a_nan():
    def loss(x, first, second):
        return ((x @ first) @ (second * 0).sqrt()).sum()

    x, first, second = (torch.ones(64, 64, requires_grad=True) for _ in range(3))
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan"):
        with torch.autograd.set_detect_anomaly(False):
            value = torch.compile(loss, backend="aot_eager")(x, first, second)
        value.backward()


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("widths", [[32] * 7, [8, 16, 24, 32, 40, 48, 56]])
def test_a_subclass_among_the_inputs_does_not_shift_the_gradients(
    widths, is_trained, taken
):
    def loss(pair, x, *weights):
        doubled = pair * 2
        for weight in weights:
            x = (x @ weight).tanh()
        return x.sum(), doubled

    pair = TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_(is_trained)
    weights = [(torch.randn(s) / 6).requires_grad_() for s in pairwise(widths)]
    expected = torch.autograd.grad(loss(pair, *weights)[0], weights)
    results = torch.compile(loss, backend="aot_eager")(pair, *weights)
    roots = [result for result in results if result.requires_grad]
    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    torch.testing.assert_close(tuple(w.grad for w in weights), expected)
    assert "save little" in torch_overlay.status().graphs[0].reason
    assert not taken


def test_a_backward_that_is_compiled_after_revert(taken):
    def script(model, run):
        loss = run(batch())
        if run is not model:
            torch_overlay.revert()
        loss.backward()

    as_in_eager(script, "inductor")
    assert taken


@pytest.mark.slow
def test_compiled_autograd():
    def script(model, run):
        loss = run(batch())
        autograd = torch._dynamo.compiled_autograd
        with autograd._enable(torch.compile(backend="eager")):
            loss.backward()

    as_in_eager(script)


def test_a_graph_for_cuda_graphs_offers_nothing(taken):
    """A replay would skip the Python that adds the gradients."""
    settings = {"options": {"triton.cudagraphs": True}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        as_in_eager(lambda model, run: run(batch()).backward(), "inductor", **settings)
    assert not taken
