"""A warning about the limit names its cause, and advises what would help."""

import pytest
from support import chain, chain_inputs, live_bytes

import torch
import torch.nn.functional as F
import torch_overlay
from torch_overlay._report import step as words


def with_a_loss(x, head, labels):
    logits = x @ head
    return F.cross_entropy(logits, labels), logits


def with_a_break(x, head, labels):
    logits = x @ head
    torch._dynamo.graph_break()
    return F.cross_entropy(logits, labels), None


def only_warning(recwarn):
    (text,) = (str(w.message) for w in recwarn if "torch_overlay" in str(w.message))
    return text


@pytest.mark.parametrize(
    "model, cause", [(with_a_loss, "returns its logits"), (with_a_break, "graph break")]
)
def test_logits_are_named(recwarn, model, cause):
    head = torch.randn(16, 1024, requires_grad=True)
    inputs = torch.randn(512, 16), head, torch.randint(1024, (512,))
    torch_overlay.apply(memory_limit=live_bytes() + 2**20)
    torch.compile(model, backend="aot_eager")(*inputs)[0].backward()
    torch_overlay.status()
    text = only_warning(recwarn)
    assert cause in text and "2.00 MiB" in text and "compile=True" in text
    assert "smaller batch" not in text


def test_a_first_step_is_said_to_be_on_first_plans(recwarn):
    inputs = chain_inputs(layers=4, rows=4096)
    torch_overlay.apply(memory_limit=live_bytes() + 2**18)
    torch.compile(chain, backend="aot_eager")(*inputs).backward()
    torch_overlay.status()
    text = only_warning(recwarn)
    assert "first plans" in text and "logits" not in text


@pytest.mark.parametrize("is_set", [False, True])
def test_the_compile_option_is_advised_unless_it_is_set(is_set):
    step = words.StepRecord("cpu", 100, 200, 10, (), 190)
    facts = words.Circumstances(0, 0, words.Logits(), False, False, is_set)
    texts = [
        words.own_checkpoints(is_set),
        words.over_the_limit(step, facts),
        words.over_the_limit(step, facts._replace(logits=words.Logits(50))),
        words.over_the_limit(step, facts._replace(gradients=150, has_checkpoints=True)),
    ]
    assert ["compile=True" in each for each in texts] == [not is_set] * 4
    assert "compile=True" not in words.over_the_limit(
        step, facts._replace(gradients=150)
    )
