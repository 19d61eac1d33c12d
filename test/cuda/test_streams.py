"""Early additions to a gradient, and the stream of its accumulation node."""

import pytest

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch_overlay._gradients.accumulator import may_add


pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")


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


@pytest.fixture
def log(monkeypatch):
    """It gets our calls of both methods, which then run."""
    log = []
    for owner, name in (
        (torch.cuda.Stream, "wait_stream"),
        (torch.Tensor, "record_stream"),
    ):

        def logged(*args, name=name, stock=getattr(owner, name)):  # noqa: B008
            log.append(name)
            stock(*args)

        monkeypatch.setattr(owner, name, logged, raising=False)
    return log


def weight_and_receiver(stream):
    """The receiver is kept, as DDP keeps it."""
    weight = nn.Parameter(torch.ones(1, device="cuda"))
    with torch.cuda.stream(stream):
        return weight, get_gradient_edge(weight).node


def test_the_receivers_stream_waits_once_for_all_additions(log):
    weight, receiver = weight_and_receiver(side := torch.cuda.Stream())
    host = torch.zeros(1, pin_memory=True)
    for total in (2, 4):
        log.clear()
        (Sum.apply(weight, log) + Sum.apply(weight, log)).backward()
        assert log == ["added", "added", "wait_stream", "record_stream"]
        with torch.cuda.stream(side):  # as DDP's hook reads it
            assert host.copy_(weight.grad) == total
    # A wait for nothing would break a capture of a CUDA graph.
    log.clear()
    weight.sum().backward()
    assert not log and not receiver.metadata


def test_a_receiver_on_the_default_stream_does_not_wait(log):
    weight, _receiver = weight_and_receiver(None)
    Sum.apply(weight, log).backward()
    assert log == ["added"]


def test_a_backward_on_a_side_stream_leaves_its_gradients_to_autograd(log):
    weight, _receiver = weight_and_receiver(None)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        Sum.apply(weight, log).backward()
        assert not log and weight.grad == 1


def test_the_wait_does_not_hide_a_hook_of_the_users(log):
    (weight, receiver), seen = weight_and_receiver(torch.cuda.Stream()), []
    first, second = Sum.apply(weight, log), Sum.apply(weight, log)
    second.grad_fn.register_hook(
        lambda *_: receiver.register_prehook(seen.extend) and None
    )
    (first + second).backward()
    assert log.count("added") == 1 and seen == [1] and weight.grad == 2
