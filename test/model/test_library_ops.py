"""Other libraries' ops in blocks: which run again, and what the others cost."""

import ctypes
import itertools
import os

import pytest
from support import live_bytes
from uses import (
    assert_as_on_stock,
    batch,
    Block,
    blocks_of,
    each_checkpointed,
    gradients,
    in_turn,
    LINES,
    Narrow,
    NO_ROOM,
    Stack,
    unseen_array,
    warmed,
)

import torch
import torch.nn.functional as F
import torch_overlay
from torch_overlay._cli.probe import observe
from torch_overlay._model.blocks import block
from torch_overlay._runtime import storages
from torch_overlay._ways import op_facts, tape, verdicts


pytestmark = pytest.mark.filterwarnings("ignore:torch_overlay")
REPLAYED = LINES["replayed"]
NUMBERS = itertools.count()


@pytest.fixture
def define(monkeypatch):
    """Return what makes an op of a kernel, with the identity's derivative."""

    def define(kernel, is_native=False, has_a_fake=True, schema="(Tensor x) -> Tensor"):
        name = f"_library_{next(NUMBERS):x}::op"
        op = torch.library.custom_op(
            name, kernel, mutates_args=["out"] if "!" in schema else (), schema=schema
        )
        if has_a_fake and "!" not in schema:
            op.register_fake(lambda x, *_: torch.empty_like(x))
        op = op._opoverload  # which the Dynamo of 2.6 can trace
        if is_native:
            monkeypatch.setattr(op_facts, "_has_a_python_kernel", lambda op: False)

        class Wrapping(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, *others):
                ctx.count = len(others)
                if "!" not in schema:
                    return op(x, *others)
                op(out := torch.empty_like(x), x)
                return out

            @staticmethod
            def backward(ctx, gradient):
                return gradient, *[None] * ctx.count

        return Wrapping.apply

    return define


def natively(compute):
    """Return a kernel that PyTorch sees only allocate."""

    def kernel(x, *_):
        result = torch.empty_like(x)
        unseen_array(result)[...] = compute(unseen_array(x))
        return result

    return kernel


def script_with(op, run=in_turn, before=lambda: None, after=lambda: None):
    class Calling(Block):
        def forward(self, x):
            return x + self.down(op(self.up(self.norm(x))).tanh().sin())

    def script():
        before()
        return gradients(warmed(Stack(Calling, run=run), 3)), after(), torch.rand(1)

    return script


def record_of(script, options=REPLAYED):
    (record,) = blocks_of(assert_as_on_stock(script, options))
    return record


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
@pytest.mark.parametrize("kind", ["native", "wrapping a native one", "open", "filling"])
def test_an_op_is_replayed_whatever_its_library(define, kind, run):
    def fill(out, x):
        unseen_array(out)[...] = 2 * unseen_array(x)

    if kind == "filling":
        op = define(fill, True, schema="(Tensor(a!) out, Tensor x) -> ()")
    elif kind == "open":
        op = define(
            lambda x: (
                F.linear(x, torch.cat(x.narrow(0, 0, 64).chunk(2)).T).reshape(-1, 64)
                / 8
            )
        )
    else:
        op = define(natively(lambda x: 2 * x), kind == "native")
    record = record_of(script_with(op, run))
    assert (record.recomputed, record.remark) == (1, "")


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("state", ["number", "tensor", "generator", "global draw"])
def test_the_python_of_an_op_with_state_runs_as_often_as_on_stock(define, state, line):
    calls, total, source = [], torch.zeros(()), torch.Generator()
    kernels = {
        "number": lambda x: x * (1 + len(calls) / 9),
        "tensor": lambda x: x * total.add_(0.1),
        "generator": lambda x: x * torch.rand(x.shape, generator=source),
        "global draw": F.dropout,
    }
    op = define(lambda x: calls.append(1) or kernels[state](x))
    reset = lambda: (calls.clear(), total.zero_(), source.manual_seed(0))  # noqa: E731
    record = record_of(script_with(op, in_turn, reset, calls.__len__), LINES[line])
    assert not record.is_compiled and (line == "compiled" or record.recomputed == 1)


@pytest.mark.parametrize(
    "evidence", ["no fake", "native, no fake", "a tensor of its own", "a handle"]
)
def test_a_hidden_kernel_that_may_have_state_runs_once(define, evidence):
    calls, table = [], torch.ones(())
    scaled = natively(lambda x: calls.append(1) or x * len(calls))
    if evidence == "a handle":
        own = define(scaled, True, schema="(Tensor x, int handle) -> Tensor")
        op = lambda x: own(x, id(calls))  # noqa: E731
    elif evidence.endswith("no fake"):
        op = define(scaled, evidence != "no fake", has_a_fake=False)
    else:
        op = define(lambda x: scaled(x * table))
    record = record_of(script_with(op, in_turn, calls.clear, calls.__len__))
    assert 0 < record.recomputed < 1 and "it keeps the result of _lib" in record.remark


def test_a_native_op_needs_no_fake_where_a_checkpoint_would_run_it_again(define):
    op = define(natively(lambda x: 2 * x), is_native=True, has_a_fake=False)
    record = record_of(script_with(op, each_checkpointed))
    assert (record.recomputed, record.remark) == (1, "")


@pytest.mark.parametrize("first", [0, 4], ids=["at once", "later"])
@pytest.mark.parametrize("inside", ["compiles", "differentiates"])
def test_an_op_may_run_code_that_allows_no_tape(define, inside, first):
    calls, compiled = [], torch.compile(lambda x: x.sin(), backend="eager")
    within = compiled if inside == "compiles" else torch.vmap(torch.sin)

    def kernel(x):
        calls.append(1)
        if inside == "differentiates" and len(calls) > first:
            with torch.autograd.forward_ad.dual_level():
                pass
        return len(calls) * (within(x) if len(calls) > first else x.cos())

    record_of(script_with(define(kernel), in_turn, calls.clear, calls.__len__))
    assert not torch._C._len_torch_dispatch_stack()


def test_a_native_op_that_draws_is_not_replayed_on_the_cpu(define):
    record = record_of(script_with(define(F.dropout, is_native=True)))
    assert 0 < record.recomputed < 1


@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
def test_an_op_that_does_not_repeat_its_bits_costs_only_its_result(define, run):
    """Its noise is far below what its block's results can show."""

    def noisy(x):
        x = x.copy()
        x[0, 0] = int.from_bytes(os.urandom(3), "big")
        return x

    op, erased = define(natively(noisy), is_native=True), torch.ones(64, 64)
    erased[0, 0] = 0

    class Noisy(Block):
        def forward(self, x):
            wide = op(self.up(self.norm(x)))
            return x + self.down((wide.square() * erased).tanh().sin())

    def script():
        return gradients(warmed(Stack(Noisy, run=run)))

    record = record_of(script)
    assert record.recomputed > 0.6 and "it keeps the result of _lib" in record.remark


@pytest.mark.parametrize("elements", [1, 64], ids=["seed", "mask"])
def test_a_later_result_that_does_not_repeat_is_kept(elements, monkeypatch):
    """Nothing saves the first result, so only the second can show the noise."""
    drawn = []

    def kernel(x):
        drawn.append(
            noise := torch.full([elements], 1 + os.urandom(1)[0] + len(drawn) / 9)
        )
        return x * noise, noise.clone()

    monkeypatch.setattr(op_facts, "_has_a_python_kernel", lambda op: False)
    name, schema = f"_library_{next(NUMBERS):x}::op", "(Tensor x) -> (Tensor, Tensor)"
    op = torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)
    op.register_fake(lambda x: (torch.empty_like(x), x.new_empty(elements)))
    seen = []
    op.register_autograd(
        lambda ctx, gradient, _: seen.append(ctx.saved_tensors[0]) or gradient,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
    )

    class Noisy(Block):
        def forward(self, x):
            result, noise = op(self.up(x).tanh().sin())
            own.append(noise.detach().clone())
            return x + result[:, :16] * 1e-3

    own = []
    torch_overlay.apply(**REPLAYED)
    warmed(Stack(Noisy), 1)
    torch.testing.assert_close(seen[::-1], own, rtol=0, atol=0)
    assert blocks_of(torch_overlay.status())[0].recomputed > 0.9


def test_on_several_ranks_a_native_op_might_be_a_collective(define, monkeypatch):
    calls = []
    op = define(natively(lambda x: calls.append(1) or x), is_native=True)
    for each in (tape, verdicts):
        monkeypatch.setattr(each, "has_ranks", lambda: True)
    for run in (in_turn, each_checkpointed):
        record = record_of(script_with(op, run, calls.clear, calls.__len__))
    assert "may wait for other ranks" in record.remark


def test_a_function_around_a_librarys_op_is_compiled(define):
    script = script_with(define(natively(lambda x: 2 * x)))
    assert record_of(script, LINES["compiled"]).is_compiled


def test_no_plan_reruns_an_op_that_no_tape_has_seen(define, monkeypatch):
    calls = []
    op = define(lambda x: calls.append(1) or x * len(calls))
    monkeypatch.setattr(block, "eager_cannot_fit", lambda *_: True)
    script = script_with(op, in_turn, calls.clear, calls.__len__)
    assert "no eager call" in record_of(script, LINES["compiled, no room"]).reason


def test_an_ops_own_rule_for_autocast_holds_on_a_tape():
    if not hasattr(torch.library, "register_autocast"):
        pytest.skip("needs PyTorch 2.7")

    @torch.library.custom_op("_library_exact::op", mutates_args=())
    def exact(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T / 9

    exact.register_autograd(lambda context, gradient: gradient)
    exact.register_autocast("cpu", torch.float32)

    def script():
        with torch.autocast("cpu"):
            return script_with(exact)()

    assert record_of(script).recomputed


def once(x):
    """Return a copy that only a kernel outside the dispatcher has filled."""
    result, source = torch.empty_like(x), x.detach().contiguous()
    address_of = torch._C.TensorBase.data_ptr
    ctypes.memmove(address_of(result), address_of(source), x.nbytes)
    return result


class Gated(Narrow):
    """Autograd saves nothing of the small result that cannot be made again."""

    def forward(self, x):
        wide = (self.up(x) + once(x.mean(1, True))).repeat(1, 8).sin().cos()
        return x + self.down(wide.view(len(x), 8, -1).mean(1))


def test_a_small_result_that_runs_once_is_kept_for_what_follows_it():
    record = record_of(lambda: gradients(warmed(Stack(Gated))))
    assert 0.99 < record.recomputed < 1


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("run", [in_turn, each_checkpointed])
@pytest.mark.slow
def test_such_blocks_go_under_their_checkpoints_peak(run, offloads, tmp_path):
    def peak_of(model):
        step = lambda: gradients(model, model(x).square().mean())  # noqa: E731
        step(), step()
        return observe(step)[0], step()

    def build(run):
        torch.manual_seed(0)
        return Stack(Gated, 48, run=run)

    x = batch(2048)
    own, expected = peak_of(build(each_checkpointed))
    limit = live_bytes() + int(0.8 * own)
    torch_overlay.apply(memory_limit=limit, offload=tmp_path if offloads else False)
    peak, actual = peak_of(build(run))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    work = torch_overlay.status().work
    assert peak < 0.85 * own and (work.offloaded if offloads else work.reruns)


def test_a_checkpoint_takes_what_replays_must_keep():
    class Opaque(Block):
        def forward(self, x):
            return x + self.down(self.up(x) * once(self.up(x)))

    model, x = Stack(Opaque, 12, run=each_checkpointed), batch(2048)
    step = lambda: gradients(model, model(x).sum())  # noqa: E731
    own = observe(step)[0]
    torch_overlay.apply(memory_limit=NO_ROOM, offload=False)
    step(), step()
    assert observe(step)[0] <= 1.02 * own


@pytest.fixture
def taped_natively(monkeypatch):
    """Return what runs a kernel once as a native op, and gives its tape too."""
    monkeypatch.setattr(op_facts, "_has_a_python_kernel", lambda op: False)
    library = torch.library.Library(f"_library_{next(NUMBERS):x}", "DEF")

    def run(kernel, returns, x):
        library.define(f"op(Tensor x) -> {returns}")
        library.impl("op", kernel, "CompositeExplicitAutograd")
        (own := tape.Tape()).start()
        own.is_checkpointed = True
        try:
            return getattr(torch.ops, library.ns).op(x), own
        finally:
            own.stop()

    return run


def test_an_input_that_a_native_op_returns_is_still_an_input(taped_natively):
    result, own = taped_natively(lambda x: x, "Tensor", torch.ones(8))
    assert len(own.steps) == 1 and own.value_in(result) is None


@pytest.mark.parametrize("numbers, is_kept", [(2, True), (3, False)])
def test_a_seed_and_its_offset_are_kept(taped_natively, numbers, is_kept):
    kernel = lambda x: (x + 1, x.new_zeros(numbers, dtype=torch.int64))  # noqa: E731
    (result, seed), own = taped_natively(kernel, "(Tensor, Tensor)", torch.ones(8))
    assert own.value_in(result).step and (own.value_in(seed).step is None) == is_kept


def test_a_tape_retains_few_of_the_results_that_run_once():
    x = torch.ones(64)
    (own := tape.Tape(elements=x.numel())).start()
    try:
        for _ in range(8):
            once(x).sin()
    finally:
        own.stop()
    assert len(own.retained) == 2


@pytest.mark.skipif(
    not storages._objects_count(), reason="such an object holds nothing"
)
def test_a_watched_write_gives_its_storage_no_further_holder():
    """Autograd would then copy a gradient that it adds to in place."""
    torch_overlay.apply(**REPLAYED)
    loss = warmed(Stack(Block), 3)(batch(64)).sum()
    with torch.no_grad():
        written = torch.empty(8).fill_(1)
    assert storages.is_unknown_to_python(written)
    loss.backward()
