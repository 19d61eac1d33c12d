"""Early additions and the stream of an accumulation node, with stand-ins for CUDA's."""

import pytest

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch_overlay._step.gradients.accumulator import may_add


class Stream:
    def __init__(self, name, log):
        self.name, self._log = name, log

    def wait_stream(self, other):
        self._log.append(f"{self.name} waits for {other.name}")


@pytest.fixture
def cuda(monkeypatch):
    """As in the engine, a node runs on its own stream. Returns the log and streams."""
    log = []
    streams = {name: Stream(name, log) for name in ("default", "forward", "receiver")}
    streams["forward"] = streams["default"]

    def current_stream(device):
        is_receiver = hasattr(torch._C._current_autograd_node(), "variable")
        return streams["receiver" if is_receiver else "forward"]

    def record_stream(tensor, stream):
        log.append(f"{tensor.tolist()} is kept for {stream.name}")

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: streams["default"])
    return log, streams


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, log):
        context.log = log
        return weight.sum()

    @staticmethod
    def backward(context, tangent):
        receiver, gradient = context.next_functions[0][0], tangent.repeat(1)
        if not may_add(receiver, gradient):
            return gradient, None
        receiver(gradient)
        context.log.append("added")
        return None, None


def test_the_receivers_stream_waits_once_for_all_additions(cuda):
    log, _ = cuda
    weight = nn.Parameter(torch.ones(1))
    receiver = get_gradient_edge(weight).node  # kept, as DDP keeps it
    for total in (2.0, 4.0):
        log.clear()
        (Sum.apply(weight, log) + Sum.apply(weight, log)).backward()
        assert log == [
            "added",
            "added",
            "receiver waits for default",
            f"[{total}] is kept for receiver",
        ]
    # A wait for nothing would break a capture of a CUDA graph.
    log.clear()
    weight.sum().backward()
    assert not log and not receiver.metadata


def test_a_receiver_on_the_default_stream_does_not_wait(cuda):
    log, streams = cuda
    streams["receiver"] = streams["default"]
    Sum.apply(nn.Parameter(torch.ones(1)), log).backward()
    assert log == ["added"]


def test_a_backward_on_a_side_stream_leaves_its_gradients_to_autograd(cuda):
    log, streams = cuda
    streams["forward"] = Stream("side", log)
    weight = nn.Parameter(torch.ones(1))
    Sum.apply(weight, log).backward()
    assert not log and weight.grad == 1


def test_the_wait_does_not_hide_a_hook_of_the_users(cuda):
    log, _ = cuda
    weight, seen = nn.Parameter(torch.ones(1)), []
    receiver = get_gradient_edge(weight).node
    first, second = Sum.apply(weight, log), Sum.apply(weight, log)
    second.grad_fn.register_hook(
        lambda *_: receiver.register_prehook(seen.extend) and None
    )
    (first + second).backward()
    assert log.count("added") == 1 and seen == [1] and weight.grad == 2
