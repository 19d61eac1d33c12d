"""Changes that autograd does not see, and the state that an op runs under."""

import numpy as np
import pytest
from uses import (
    array_at,
    assert_as_on_stock,
    batch,
    Block,
    blocks_of,
    each_checkpointed,
    gradients,
    in_turn,
    LINES,
    negate_unseen,
    NO_ROOM,
    Stack,
    unseen_array,
    warmed,
    WIDTH,
)

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_overlay._ways import rereads
from torch_overlay._ways.call_inputs import Input


pytestmark = [
    pytest.mark.any_device,
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]
ALL_LINES = LINES | {"ample": {"memory_limit": "1GiB"}}


def stack(forward, run=in_turn, depth=3, **buffers):
    model = Stack(type("Changing", (Block,), {"forward": forward}), depth, run=run)
    for block in model.blocks:
        for name, make in buffers.items():
            block.register_buffer(name, make())
    return model


def loss_of(model):
    return model(batch()).square().mean()


def after_steps(model, loss=loss_of, steps=4):
    return [gradients(model, loss(model)) for _ in range(steps)], [*model.buffers()]


def two_forwards(model):
    return loss_of(model) + loss_of(model)


def buffer_moved_through_data(run):
    def forward(self, x):
        self.level.data.add_(x.detach().mean(0) + 1)
        return x + self.mlp((x - self.level).tanh())

    return after_steps(
        stack(forward, run, level=lambda: torch.zeros(WIDTH)), two_forwards
    )


def buffer_given_other_data(run):
    def forward(self, x):
        result = x + self.mlp((x - self.level).tanh())
        self.level.data = self.level.data + 1
        return result

    return after_steps(stack(forward, run, level=lambda: torch.zeros(WIDTH)))


def array_refilled_within_a_block(run):
    scratch = np.zeros(WIDTH, np.float32)

    def forward(self, x):
        for number in (1, 2):
            scratch[:] = number * self.own.sum().item()
            x = (x + torch.from_numpy(scratch).to(x.device)).sin()
        return self.mlp(x)

    return after_steps(stack(forward, run, own=lambda: torch.randn(1)))


def weights_with_noise_until_the_backward(run):
    def loss(model):
        clean = [each.data.clone() for each in model.parameters()]
        for each in model.parameters():
            each.data.add_(torch.randn_like(each) * 0.05)
        found = loss_of(model)
        for each, value in zip(model.parameters(), clean):
            each.data.copy_(value)
        return found

    model = Stack(run=run)
    return after_steps(warmed(model), loss, 2)


def weights_swapped_for_a_reference_pass(run):
    def loss(model):
        found, own = loss_of(model), [each.data for each in model.parameters()]
        for each in model.parameters():
            each.data = each.data * 0.9
        reference = loss_of(model).detach()
        for each, data in zip(model.parameters(), own):
            each.data = data
        return found * reference

    return after_steps(Stack(run=run), loss)


def weights_changed_in_a_backwards_hook(run):
    def shift(gradient):
        model.blocks[0].up.bias.data.add_(1)

    def loss(model):
        (result := model(batch())).register_hook(shift)
        return result.square().mean()

    return after_steps(model := Stack(run=run), loss)


def alias_from_before_written_in_a_backwards_hook(run):
    def shrink(gradient):
        alias.mul_(0.9)

    def loss(model):
        (result := model(batch())).register_hook(shrink)
        return result.square().mean()

    alias = (model := Stack(run=run)).blocks[0].up.weight.data
    return after_steps(model, loss)


def saved_result_clamped_by_a_hook(run):
    def clamp(block, given, result):
        result.data.clamp_(-0.5, 0.5)

    model = stack(lambda self, x: (x + self.mlp(x)).tanh(), run)
    for block in model.blocks:
        block.register_forward_hook(clamp)
    return after_steps(model)


def embedding_that_renormalizes(run):
    class Looking(Block):
        def __init__(self, width):
            super().__init__(width)
            self.table = nn.Embedding(4096, width, max_norm=1)

        def forward(self, x):
            rows = torch.arange(len(x)) * 3
            return x + self.mlp(x + self.table(rows)).tanh()

    def loss(model):
        found = loss_of(model)
        with torch.no_grad():
            loss_of(model)
        return found

    return after_steps(Stack(Looking, run=run), loss)


def activation_given_other_data(run):
    def forward(self, x):
        result = self.up(x).tanh()  # which saves it
        result.data = result.data.sign()
        operand = result + 0.5
        total = operand.sin()  # which saves it too, as an object
        operand.data = operand.data * 2
        return x + self.down(total)

    return after_steps(stack(forward, run))


def default_dtype_within_a_block(run):
    def forward(self, x):
        torch.set_default_dtype(torch.float16)
        ramp = torch.full([WIDTH], 0.3, device=x.device)
        torch.set_default_dtype(torch.float32)
        return x + self.mlp((x + ramp).sin())

    return after_steps(stack(forward, run))


def extension_that_adds_nothing_at_first(run):
    def forward(self, x):
        wide = self.up(x)
        if stack.amount is not None:
            unseen_array(wide)[...] += stack.amount
        return x + self.down(wide.tanh())

    model, found = stack(forward, run), []
    for stack.amount in (0, 0, 0, 0.5):
        found += gradients(model)
    return found


@pytest.mark.parametrize("line", ALL_LINES)
@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
@pytest.mark.parametrize(
    "script",
    [
        *(buffer_moved_through_data, buffer_given_other_data),
        *(array_refilled_within_a_block, embedding_that_renormalizes),
        *(weights_with_noise_until_the_backward, weights_swapped_for_a_reference_pass),
        *(weights_changed_in_a_backwards_hook, activation_given_other_data),
        *(
            alias_from_before_written_in_a_backwards_hook,
            saved_result_clamped_by_a_hook,
        ),
        *(default_dtype_within_a_block, extension_that_adds_nothing_at_first),
    ],
)
def test_a_change_gives_stocks_results(script, run, line):
    assert assert_as_on_stock(lambda: script(run), ALL_LINES[line]).work


def test_a_block_whose_saved_result_is_changed_is_not_compiled():
    torch_overlay.apply(compile="aot_eager")
    saved_result_clamped_by_a_hook(in_turn)
    assert "changes a tensor that it saved" in str(torch_overlay.status())


def forward_mode_inside():
    def forward(self, x):
        return x + sum(torch.func.jvp(self.mlp, (x,), (x.detach().cos(),)))

    return after_steps(stack(forward), steps=2)


def complex_linear_algebra():
    def forward(self, x):
        matrices = torch.view_as_complex(self.mlp(x).cpu().view(-1, 4, 2, 2))
        inverses = torch.view_as_real(torch.linalg.pinv(matrices).contiguous())
        return x + inverses.flatten(1).to(x.device).tanh()

    return after_steps(stack(forward), steps=3)


def numpy_draws():
    np.random.seed(0)
    order = lambda x: torch.from_numpy(np.random.randint(0, len(x), len(x)))  # noqa: E731
    model = stack(lambda self, x: x + self.mlp(x[order(x)]))
    return after_steps(model), np.random.rand(), torch.rand(1)


def higher_order_op_before_the_backward():
    def loss(model):
        branches = lambda x: (x.sin(),), lambda x: (x.cos(),)
        found, x = loss_of(model), torch.ones(())
        return found * torch.ops.higher_order.cond(True, *branches, (x,))[0]

    return after_steps(Stack(), loss, 2)


def matmuls_within_ops_under_autocast():
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            mixed = F.bilinear(x, x, self.up.weight.view(4, WIDTH, WIDTH))
        with torch.autocast("cpu", torch.bfloat16):
            square = x.detach().cpu()[:4, :4]
            inverse = torch.pinverse(square) + torch.linalg.pinv(square)
        return x + self.mlp(x) * (mixed @ inverse.to(mixed)).tanh().mean()

    return after_steps(stack(forward), steps=2)


def test_autocast_reaches_within_an_op_only_where_it_would():
    status = assert_as_on_stock(matmuls_within_ops_under_autocast, LINES["replayed"])
    assert status.work.recomputed


def gradient_in_inference_mode():
    loss = loss_of(model := warmed(Stack()))
    with torch.inference_mode():
        return torch.autograd.grad(loss, list(model.parameters()))


def inference_mode_inside():
    def forward(self, x):
        with torch.inference_mode():
            level = F.dropout(x.detach().reshape(-1, 4), 0.1, False).type_as(x).mean()
        return x + self.mlp(x - level.clone())

    return after_steps(stack(forward))


def backward_alone_under_autocast():
    loss = loss_of(model := warmed(Stack()))
    with torch.autocast(loss.device.type, torch.bfloat16):
        return gradients(model, loss)


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize(
    "script",
    [
        *(forward_mode_inside, complex_linear_algebra, numpy_draws),
        *(gradient_in_inference_mode, inference_mode_inside),
        *(backward_alone_under_autocast, higher_order_op_before_the_backward),
    ],
)
def test_an_op_runs_as_on_stock(script, line):
    assert assert_as_on_stock(script, LINES[line]).work


@pytest.mark.skipif(torch.__version__ < "2.7", reason="there it makes no span")
def test_unset_bytes_are_not_compared_under_the_floor(drops_at_random, reruns):
    def forward(self, x):
        padded = torch.empty(len(x), WIDTH + 4)
        padded[:, :WIDTH] = x + self.mlp(x)
        return padded[:, :WIDTH]

    options = {"memory_limit": "1GiB", "offload": False, "compile": "aot_eager"}
    assert_as_on_stock(lambda: after_steps(stack(forward, depth=6)), options)
    assert reruns


@pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="needs a newer release"
)
@pytest.mark.parametrize("line", ["replayed", "ample"])
def test_a_custom_function_gets_its_own_objects_and_their_attributes(line):
    seen = []

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            ctx.weight = weight
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            seen.append(weight is ctx.weight and x.scale == 2)
            return gradient * weight, (gradient * x).sum(0)

    def forward(self, x):
        (inner := self.mlp(x)).scale = 2
        return x + Scaled.apply(inner, self.norm.weight)

    status = assert_as_on_stock(lambda: after_steps(stack(forward)), ALL_LINES[line])
    assert len(seen) == 24 and all(seen)
    assert bool(blocks_of(status)[0].recomputed) == (line == "replayed")


def language_model():
    return nn.Sequential(nn.Embedding(512, WIDTH), nn.Linear(WIDTH, 512))


def test_frozen_logits_may_be_given_a_gradient():
    def script():
        tokens = torch.randint(512, (128,))
        logits = language_model().requires_grad_(False)(tokens).requires_grad_()
        F.cross_entropy(logits, tokens).backward()
        return logits.grad

    assert_as_on_stock(script, LINES["replayed"], rtol=1e-5, atol=1e-7)


def test_logits_may_be_read_after_a_checkpointed_loss():
    def script():
        tokens, model = torch.randint(512, (128,)), language_model()
        squared = lambda each: F.cross_entropy(each.tanh(), tokens) ** 2  # noqa: E731
        loss = checkpoint(squared, logits := model(tokens), use_reentrant=False)
        return logits.std(), gradients(model, loss)

    assert_as_on_stock(script, LINES["replayed"], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("write", ["negated", "rows swapped", "columns swapped"])
def test_a_write_through_a_pointer_to_a_matrix_is_an_error(write):
    torch_overlay.apply(memory_limit=NO_ROOM, offload=False)
    model = warmed(Stack())
    loss = loss_of(model)
    model.blocks[1].up.weight.data_ptr()
    weight = unseen_array(model.blocks[1].up.weight)
    flipped = {"rows swapped": weight[::-1], "columns swapped": weight[:, ::-1]}
    weight[...] = flipped.get(write, -weight).copy()
    with pytest.raises(RuntimeError, match="up.weight of Block changed"):
        loss.backward()


@pytest.mark.parametrize("name", ["bias", "weight"])
def test_a_write_by_a_triton_kernel_between_audits_is_noticed(name):
    launcher = {"__name__": "triton.runtime"}
    exec("def pointer_to(tensor): return tensor.data_ptr()", launcher)

    def script():
        loss = loss_of(model := warmed(Stack()))
        weight = getattr(model.blocks[1].up, name)
        array_at(launcher["pointer_to"](weight), weight)[...] *= -1
        return gradients(model, loss)

    if name == "bias":
        assert assert_as_on_stock(script, LINES["replayed"]).work.recomputed
    else:
        with pytest.raises(RuntimeError, match="up.weight of Block changed"):
            assert_as_on_stock(script, LINES["replayed"])


def test_a_small_buffer_is_copied_even_for_a_smaller_batch():
    def script():
        forward = lambda self, x: x + self.mlp((x + self.table.sum(0)).sin())  # noqa: E731
        model = stack(forward, table=lambda: torch.randn(64, WIDTH))
        loss = warmed(model)(batch(2)).sum()
        negate_unseen(model.blocks[1].table)
        return gradients(model, loss)

    assert assert_as_on_stock(script, LINES["replayed"]).work.recomputed


@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_checkpoint_that_clamps_a_weight_stays_if_that_shows(is_read_first):
    def forward(self, x):
        x = x + self.mlp(x) if is_read_first else x
        self.up.weight.data.clamp_(-0.1, 0.1)
        return x + self.mlp(x)

    script = lambda: after_steps(stack(forward, each_checkpointed))  # noqa: E731
    (kind,) = blocks_of(assert_as_on_stock(script, ALL_LINES["ample"]))
    assert ("stays" in kind.remark) == is_read_first


@pytest.mark.parametrize("caller", ["accelerate.utils", "mine"])
def test_a_pointer_that_is_only_compared_bars_no_compile(caller):
    exec("def pointer_to(t): return t.data_ptr()", loader := {"__name__": caller})
    torch_overlay.apply(compile="aot_eager")
    for each in (model := Stack(depth=2)).parameters():
        loader["pointer_to"](each)
    warmed(model)
    assert blocks_of(torch_overlay.status())[0].is_compiled == (caller != "mine")


def test_an_audit_finds_writes_that_nothing_shows():
    torch_overlay.apply(memory_limit=NO_ROOM, offload=False)
    model = warmed(Stack())
    with pytest.raises(RuntimeError, match="up.weight of Block changed"):
        for _ in range(rereads._CALLS_FOR_AN_AUDIT):
            loss = loss_of(model)
            negate_unseen(model.blocks[1].up.weight)
            loss.backward()


def test_a_steady_step_takes_no_checksum_and_copies_no_large_table(monkeypatch):
    def forward(self, x):
        return x + self.mlp(x + self.table[:: 2**10])

    model = stack(forward, table=lambda: torch.randn(2**16, WIDTH))
    copied, summed, stock = [], [], Input.keep_a_copy
    monkeypatch.setattr(
        Input, "keep_a_copy", lambda *a: stock(*a) or copied.append(a[0].tensor.nbytes)
    )
    torch_overlay.apply(memory_limit=NO_ROOM, offload=False)
    warmed(model)
    monkeypatch.setattr(rereads, "checksum", summed.append)
    warmed(model)
    assert torch_overlay.status().work.recomputed
    assert not summed and max(copied) <= batch().nbytes


@pytest.mark.parametrize("fused", [False, True])
def test_an_update_adds_nothing_to_a_retained_graph(fused):
    def held_after_a_step():
        model = Stack(depth=6)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
        (_alive := loss_of(model)).backward(retain_graph=True)
        before = copied.copy()
        optimizer.step()
        return copied[len(before) :]

    copied, stock = [], Input.keep_a_copy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Input, "keep_a_copy", lambda *a: copied.append(a[0]) or stock(*a))
        torch_overlay.apply(memory_limit="1GiB")
        assert not held_after_a_step()
    assert torch_overlay.status().work


def test_a_batch_from_numpy_does_not_keep_a_model_eager():
    def script():
        model, array = Stack(depth=2).cpu().blocks, np.ones((64, WIDTH), np.float32)
        return after_steps(model, lambda _: model(torch.from_numpy(array)).sum())

    assert assert_as_on_stock(script, LINES["compiled"]).graphs
