"""A warning about the limit names its cause, and advises what would help."""

import pytest
from support import live_bytes
from uses import batch, NO_ROOM, Stack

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


def advice_for(peak_is_in, **facts):
    parts = {"resting": 10, "rest": 10} | {peak_is_in: 90}
    step = words.StepRecord("cpu", 95, 100, parts["resting"], (), parts["rest"])
    usual = words.Setting(False, 4, is_one_example=False, is_update=False)
    return words.over_the_limit(step, usual._replace(**facts)).rpartition("Try ")[2]


def test_advice_is_only_what_is_not_done_yet():
    full = "a lighter optimizer, LoRA"
    assert advice_for("resting") == f"{full}, half precision or sharding."
    assert advice_for("resting", itemsize=2) == f"{full} or sharding."
    lora = advice_for("resting", is_frozen=True, itemsize=2)
    assert lora == "4-bit weights or sharding."
    assert advice_for("resting", is_frozen=True, itemsize=1) == "sharding."
    assert "smaller batch" in advice_for("rest")
    assert "batch" not in advice_for("rest", is_one_example=True)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_script_with_adapters_is_not_told_to_try_them(recwarn, is_frozen):
    stack = Stack()
    stack.blocks.requires_grad_(not is_frozen)
    torch_overlay.apply(memory_limit=NO_ROOM)
    stack(batch(2)).sum().backward()
    torch_overlay.status()
    assert ("LoRA" in only_warning(recwarn)) != is_frozen
