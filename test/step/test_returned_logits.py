"""Logits that are returned beside the loss, and what their gradient costs."""

import pytest
from support import INDUCTOR, last_plan, live_bytes

import torch
import torch.nn.functional as F
import torch_overlay
from torch._dynamo import compiled_autograd
from torch_overlay._cli.probe import observe
from torch_overlay._patching import partitioner, peak_choice


BACKENDS = ["aot_eager", INDUCTOR]
CLASSES, ROWS = 1024, 512
LOGITS_BYTES = 4 * CLASSES * ROWS


def model(x, body, head, labels):
    logits = (x @ body).tanh() @ head
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def capped(x, body, head, labels):
    logits = ((x @ body).tanh() @ head / 3).tanh() * 3
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def padded(x, body, head, labels):
    logits = ((x @ body).tanh() @ F.pad(head, (0, 8)))[..., :-8].contiguous()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def loss_alone(loss, logits):
    return loss


class CompiledHead:
    def __init__(self, backend="aot_eager", function=model, width=16, **settings):
        self.weights = [
            (torch.randn(width, n) / width**0.5).requires_grad_()
            for n in (width, CLASSES)
        ]
        labels = torch.randint(CLASSES, (4, ROWS // 4))
        self.inputs = torch.randn(4, ROWS // 4, width), *self.weights, labels
        self.optimizer, self.function = torch.optim.SGD(self.weights, 0), function
        self.compiled = torch.compile(function, backend=backend, **settings)

    def train(self, total=loss_alone):
        self.optimizer.zero_grad()
        loss, logits = self.compiled(*self.inputs)
        total(loss, logits).backward()
        self.optimizer.step()

    def step(self, total=loss_alone):
        """Return the peak, in copies of the logits. The gradients must be eager's."""
        self.optimizer.zero_grad()
        peak = observe(lambda: self.train(total))[0]
        expected = torch.autograd.grad(
            total(*self.function(*self.inputs)), self.weights
        )
        actual = tuple(weight.grad for weight in self.weights)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        return peak / LOGITS_BYTES


def both(loss, logits):
    return loss + logits[1, 2].sum()


@pytest.mark.parametrize(
    "backend, function, is_tiled",
    [
        ("aot_eager", model, True),
        ("aot_eager", model, False),
        ("aot_eager", padded, False),
        pytest.param("inductor", model, True, marks=pytest.mark.slow),
        pytest.param("inductor", model, False, marks=pytest.mark.slow),
    ],
)
def test_no_zeros_are_allocated(backend, function, is_tiled, monkeypatch):
    monkeypatch.setattr(peak_choice, "may_tile", lambda: is_tiled)
    peaks = []
    # Each compile has a limit of its own, so that none is served from the cache.
    for limit in ("1TiB", "2TiB") if is_tiled else ("4TiB", "8TiB"):
        torch.compiler.reset()
        torch_overlay.apply(memory_limit=limit)
        script = CompiledHead(backend, function)
        script.train()
        peaks.append(script.step())
        assert ("runs in tiles" in last_plan().tiling) == is_tiled
        monkeypatch.setattr(partitioner, "without_logits_tangent", lambda joint: joint)
    assert peaks[0] < peaks[1] - 0.8


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_share_does_not_count_a_gradient_that_the_logits_never_get(backend, recwarn):
    script = CompiledHead(backend)
    torch_overlay.apply(memory_limit=live_bytes() + int(1.8 * LOGITS_BYTES))
    for _ in range(4):
        script.train()
    assert script.step() <= 1.8
    graphs = torch_overlay.status().graphs
    assert "its share" in graphs[-1].reason
    assert all(each.predicted_peak < 1.8 * LOGITS_BYTES for each in graphs)
    assert not [w for w in recwarn if "torch_overlay" in str(w.message)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_that_begin_to_get_a_gradient_are_given_room(backend):
    script = CompiledHead(backend)
    torch_overlay.apply(memory_limit=live_bytes() + int(3.2 * LOGITS_BYTES))
    for total in [loss_alone] * 4 + [both] * 4:
        script.train(total)
    assert 2 < script.step(both) <= 3.2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"width": 16},
        {"width": 256, "function": capped},
        pytest.param({"width": 16, "dynamic": True}, marks=pytest.mark.slow),
        pytest.param({"width": 256, "dynamic": True}, marks=pytest.mark.slow),
    ],
    ids=["tiled", "capped", "tiled-dynamic", "whole-dynamic"],
)
def test_gradients_are_right_whichever_output_gets_one(backend, settings):
    def scaled_in_place(loss, logits):
        loss /= 4
        return loss

    torch_overlay.apply(memory_limit="1TiB")
    script = CompiledHead(backend, **settings)
    script.train()
    script.step(scaled_in_place)
    script.step(both)
    script.step(lambda loss, logits: logits.square().mean())
    script.step()
    torch_overlay.revert()
    script.step()


@pytest.mark.parametrize("width", [16, 256], ids=["tiled", "whole"])
def test_other_kinds_of_backward(width):
    torch_overlay.apply(memory_limit="1TiB")
    script, scales = CompiledHead(width=width), torch.tensor([1.0, 2.0])

    def gradients(function):
        loss = function(*script.inputs)[0]
        settings = {"inputs": script.weights, "retain_graph": True}
        batched = torch.autograd.grad(
            loss, grad_outputs=scales, is_grads_batched=True, **settings
        )
        with torch.autograd.set_detect_anomaly(True):
            return batched, torch.autograd.grad(loss, **settings)

    with torch._functorch.config.patch(donated_buffer=False):
        torch.testing.assert_close(gradients(script.compiled), gradients(model))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_autograd(backend):
    torch_overlay.apply(memory_limit="1TiB")
    script = CompiledHead(backend, width=256)
    expected = torch.autograd.grad(model(*script.inputs)[0], script.weights)
    loss = script.compiled(*script.inputs)[0]
    with compiled_autograd._enable(torch.compile(backend=backend)):
        loss.backward()
    torch.testing.assert_close([w.grad for w in script.weights], list(expected))
