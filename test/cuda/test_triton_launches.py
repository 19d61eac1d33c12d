"""Blocks that hold Triton kernels, against the same scripts on stock PyTorch."""

import itertools

import pytest
from uses import (
    assert_as_on_stock,
    batch,
    Block,
    blocks_of,
    each_checkpointed,
    gradients,
    in_turn,
    Narrow,
    NO_ROOM,
    Stack,
)

import torch
import torch_overlay
from torch.utils.checkpoint import checkpoint
from torch_overlay._graphs.kernels.kernel_access import access_of
from torch_overlay._patching import tensor_data
from torch_overlay._state import state


triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = [
    pytest.mark.any_device,
    pytest.mark.filterwarnings("ignore:torch_overlay"),
]
SIZE = 4096
REPLAYED = {"memory_limit": NO_ROOM, "offload": False}


def reentrant(blocks, x):
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return x


RUNS = {"off": in_turn, "on": each_checkpointed, "reentrant": reentrant}


@triton.jit
def places(count, SIZE: tl.constexpr):
    own = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    return own, own < count


@triton.jit
def with_a_bias(values, bias, own):
    if bias is not None:
        values += tl.load(bias + own)
    return values


@triton.jit
def scale(source, target, count, factor, SIZE: tl.constexpr):
    own, mask = places(count, SIZE)
    values = with_a_bias(tl.load(source + own, mask), None, own)
    tl.store(target + own, factor * values, mask)


@triton.jit
def add_up(source, target, count, factor, SIZE: tl.constexpr):
    own, mask = places(count, SIZE)
    tl.atomic_add(target + own, factor * tl.load(source + own, mask), mask)


@triton.jit
def drop_out(source, target, count, seed, SIZE: tl.constexpr):
    own, mask = places(count, SIZE)
    is_kept = tl.rand(seed, own) > 0.5
    tl.store(target + own, tl.where(is_kept, tl.load(source + own, mask), 0), mask)


@triton.jit
def by_address(address, target, count, factor, SIZE: tl.constexpr):
    own, mask = places(count, SIZE)
    source = tl.load(address).to(target.dtype)
    tl.store(target + own, factor * tl.load(source + own, mask), mask)


def tuned(**options):
    """Each launch is timed, and the smaller size wins."""

    def time(launch, quantiles):
        launch(), launch()
        return [next(times) % 2] * 3

    times = itertools.count(1)
    configs = [triton.Config({"SIZE": each}) for each in (SIZE, SIZE // 2)]
    return triton.autotune(configs, ["count"], do_bench=time, **options)(scale)


def function_of(kernel, target_for=torch.empty_like, **options):
    """Return a linear function, which is its own derivative."""

    def run(x, number, target):
        grid = lambda meta: (triton.cdiv(x.numel(), meta["SIZE"]),)  # noqa: E731
        kernel[grid](x, target, x.numel(), number, **options)
        return target

    class Launching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, number):
            ctx.number = number
            return run(x, number, target_for(x))

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            return run(gradient, ctx.number, target_for(gradient)), None

    return Launching.apply


def itself(x):
    return x.view_as(x)


def trained(forward, run=in_turn, steps=3):
    def script():
        model = Stack(type("Launching", (Block,), {"forward": forward}), run=run)
        return [gradients(model) for _ in range(steps)], torch.rand(1)

    return script


def around(function):
    return lambda self, x: x + self.down(function(self.up(self.norm(x))).tanh().sin())


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("target_for", [torch.empty_like, torch.zeros_like, itself])
def test_a_launch_is_replayed(target_for, run):
    function = function_of(scale, target_for, SIZE=SIZE)
    script = trained(around(lambda x: function(x, 1.5)), RUNS[run])
    (kind,) = blocks_of(assert_as_on_stock(script, REPLAYED))
    assert (kind.recomputed, kind.remark) == (1, "")


@pytest.mark.parametrize("run", RUNS)
def test_a_replay_has_the_seed_of_its_launch(run):
    function = function_of(drop_out, SIZE=SIZE)
    draw = lambda x: function(x, int(torch.randint(2**30, ())))  # noqa: E731
    (kind,) = blocks_of(assert_as_on_stock(trained(around(draw), RUNS[run]), REPLAYED))
    assert (kind.recomputed, kind.remark) == (1, "")


def test_a_result_that_a_kernel_leaves_partly_unset_is_replayed():
    class Halving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            torch.full_like(x, float(next(garbage)))  # the next allocation gets this
            scale[(1,)](x, half := torch.empty_like(x), x.numel() // 2, 2.0, SIZE)
            ctx.save_for_backward(half)
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0][0]

    garbage = itertools.count()
    (kind,) = blocks_of(assert_as_on_stock(trained(around(Halving.apply)), REPLAYED))
    assert (kind.recomputed, kind.remark) == (1, "")


@pytest.mark.parametrize("run", ["off", "on"])
def test_weights_that_a_kernel_unpacks_into_one_shared_buffer(run):
    """So does Unsloth, in its forward and again in its backward."""

    class Unpacking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return x @ unpacked(weight).T

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ unpacked(ctx.weight), None

    def unpacked(weight):
        scale[(1,)](weight, buffer, weight.numel(), 2.0, SIZE)
        return buffer[: weight.numel()].view_as(weight)

    def forward(self, x):
        wide = Unpacking.apply(self.norm(x), self.up.weight).tanh()
        return x + Unpacking.apply(wide, self.down.weight).sin()

    buffer = torch.empty(2**14)
    assert_as_on_stock(trained(forward, RUNS[run]), REPLAYED)


@pytest.fixture
def launches(monkeypatch):
    """The name and the size of each."""
    found, stock = [], triton.JITFunction.run

    def run(kernel, *args, **kwargs):
        found.append((kernel.fn.__name__, kwargs.get("SIZE")))
        return stock(kernel, *args, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", run)
    yield found
    torch_overlay.revert()


@pytest.mark.parametrize(
    "target_for, options",
    [(torch.empty_like, {}), (itself, {"restore_value": ["target"]}), (itself, {})],
    ids=["plain", "restored", "written again and again"],
)
def test_a_replay_has_the_autotuners_choice(target_for, options, launches):
    def script():
        function = function_of(tuned(**options), target_for)
        launches.clear()
        return trained(around(lambda x: function(x, 1.1)))()

    (kind,) = blocks_of(assert_as_on_stock(script, REPLAYED))
    assert (kind.recomputed, kind.remark) == (1, "")
    assert set(launches[4:]) == {("scale", SIZE // 2)} and len(launches) > 4 + 18


@pytest.mark.parametrize("run", ["off", "on"])
def test_a_kernel_with_atomics_costs_only_its_result(run, launches):
    function = function_of(add_up, torch.zeros_like, SIZE=SIZE)

    def forward(self, x):
        launches.clear()
        return x + self.mlp(function(x.tanh(), 1.5) * x.sum(1, True).detach()).sin()

    limit = NO_ROOM if run == "off" else torch.cuda.memory_allocated() + 10**6
    options = REPLAYED | {"memory_limit": limit}
    (kind,) = blocks_of(assert_as_on_stock(trained(forward, RUNS[run]), options))
    assert kind.remark == "it keeps the result of add_up" and kind.recomputed > 0.85
    assert run == "on" or len(launches) == 1 + 3  # the last forward's, and backwards'


@pytest.mark.parametrize("run", RUNS)
def test_a_kernel_that_writes_to_its_blocks_input_runs_once(run):
    def forward(self, x):
        before = x.detach().sin()
        scale[(1,)](x, x, x.numel(), 0.5, SIZE)
        return x + self.mlp(x + before).tanh()

    assert_as_on_stock(trained(forward, RUNS[run]), REPLAYED)


def test_a_kernel_that_follows_an_address_is_not_replayed():
    def scaled(x):
        source, target = x.detach().cos(), torch.empty_like(x)
        by_address[(1,)](
            torch.tensor([source.data_ptr()]), target, x.numel(), 2.0, SIZE
        )
        return x * target

    (kind,) = blocks_of(assert_as_on_stock(trained(around(scaled)), REPLAYED))
    assert 0 < kind.recomputed < 1 and "it keeps the result of a kernel" in kind.remark


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("run", ["off", "on"])
def test_a_launch_that_changes_a_weight_before_the_backward(name, run):
    def script():
        model = Stack(run=RUNS[run])
        for _ in range(3):
            loss = model(batch()).square().mean()
            own = getattr(model.blocks[1].up, name)
            scale[(1,)](own, own, own.numel(), -1.0, SIZE)
            found = gradients(model, loss)
        return found

    assert assert_as_on_stock(script, REPLAYED).work.recomputed


def test_a_backward_that_overwrites_what_was_saved_shows_in_a_second_one():
    class Spoiling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            scale[(1,)](x, x, x.numel(), 2.0, SIZE)
            return gradient * x

    def script():
        model = Stack(type("Spoiled", (Block,), {"forward": around(Spoiling.apply)}))
        for _ in range(3):
            (loss := model(batch()).square().mean()).backward(retain_graph=True)
            found = gradients(model, loss)
        return found

    assert assert_as_on_stock(script, REPLAYED).work.recomputed


def test_spans_cross_blocks_whose_results_are_a_kernels():
    function = function_of(scale, SIZE=2**16)

    def script():
        forward = lambda self, x: function(Narrow.forward(self, x), 0.9)  # noqa: E731
        model = Stack(type("Launching", (Narrow,), {"forward": forward}), 24)
        return [gradients(model, model(x).square().mean()) for _ in range(3)][-1]

    gradients(Stack())  # cuBLAS takes its workspaces
    x = batch(4096)
    options = REPLAYED | {"memory_limit": torch.cuda.memory_allocated() + 22 * x.nbytes}
    assert assert_as_on_stock(script, options).work.reruns


def test_a_triton_op_is_opened():
    @torch.library.triton_op("_launching::scale", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(x)
        torch.library.wrap_triton(scale)[(1,)](x, result, x.numel(), 1.5, SIZE)
        return result

    scaled.register_autograd(lambda _, gradient: 1.5 * gradient)
    (kind,) = blocks_of(assert_as_on_stock(trained(around(scaled)), REPLAYED))
    assert (kind.recomputed, kind.remark) == (1, "")


def test_no_launch_is_looked_at_where_dynamo_would_trace_that(monkeypatch):
    @torch.compiler.disable(recursive=False)
    def launch():
        return tensor_data.launch(max, 1, 2)

    monkeypatch.setattr(tensor_data, "launches", None)
    assert torch.compile(lambda: launch() + 1, backend="eager")() == 3


@pytest.mark.parametrize("run", ["off", "on"])
def test_an_moes_sums_by_atomics_leave_the_rest_to_replays(run):
    class Routed(Block):
        def forward(self, x):
            total, choices = torch.zeros_like(x), x[:, :4].argmax(1)
            for expert in range(4):
                (rows,) = torch.where(choices == expert)
                total.index_add_(0, rows, self.mlp(x[rows]))
            return x + self.mlp(total.tanh())

    def script():
        model = Stack(Routed, 8, run=RUNS[run])
        return [gradients(model, model(x).square().mean()) for _ in range(4)][-1]

    gradients(Stack())
    x = batch(2048)
    options = REPLAYED | {"memory_limit": torch.cuda.memory_allocated() + 70 * x.nbytes}
    status = assert_as_on_stock(script, options)
    assert 0.1 < status.work.recomputed < 0.9 and status.step.peak <= status.step.limit
    assert blocks_of(status)[0].remark == "it keeps the result of index_add_"


def test_a_launch_outside_the_blocks_makes_nothing_volatile():
    torch_overlay.apply(**REPLAYED)
    table = torch.ones(8)
    scale[(1,)](table, torch.empty(8), 8, 2.0, 8)
    assert table.untyped_storage() not in state.handed_out


@pytest.mark.parametrize("is_tried", [False, True], ids=["at once", "after a trial"])
@pytest.mark.parametrize("kernel", [scale, add_up], ids=["plain", "atomics"])
def test_a_kernel_is_compiled_unless_it_has_atomics(kernel, is_tried, monkeypatch):
    class Launching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            kernel[(1,)](x, result := torch.zeros_like(x), x.numel(), 1.5, SIZE)
            return result

        @staticmethod
        def backward(ctx, gradient):
            result = torch.zeros_like(gradient)
            add_up[(1,)](gradient, result, gradient.numel(), 1.5, SIZE)
            return result

    guess = "torch_overlay._model.blocks.block.eager_cannot_fit"
    monkeypatch.setattr(guess, lambda *_: not is_tried)
    script = trained(around(lambda x: Launching.apply(x)))
    (kind,) = blocks_of(assert_as_on_stock(script, {"compile": "aot_eager"}))
    assert (
        kind.is_compiled if kernel is scale else "second run of add_up" in kind.reason
    )


@triton.jit
def put(pointer, value):
    tl.store(pointer, value)


@triton.jit
def roundabout(a, b, c, d, e, count, FLAG: tl.constexpr):
    pointer = a + tl.load(d)
    value = tl.load(pointer).to(e.dtype.element_ty)
    pointer, later = b + 1, e
    if FLAG:
        pointer = tl.make_block_ptr(c, (count,), (1,), (0,), (8,), (0,))
    for _ in range(count):
        put(value=value, pointer=pointer)
        pointer = later


@triton.jit
def waiting(flag):
    while tl.load(flag, volatile=True) == 0:
        pass


@triton.jit
def in_assembly(x, y):
    tl.inline_asm_elementwise("", "=r,l", [x], tl.int32, is_pure=True, pack=1)
    tl.store(y, tl.dot(tl.load(y), tl.load(y)))


@triton.jit
def clocked(x):
    tl.store(x, tl.extra.cuda.globaltimer())


def test_what_a_kernels_source_shows():
    assert access_of(roundabout).written == {"b", "c", "e", "count"}
    assert access_of(roundabout).is_known and not access_of(roundabout).has_atomics
    assert access_of(in_assembly).escaped == {"x"} and access_of(in_assembly).multiplies
    assert not (access_of(waiting).is_known or access_of(clocked).is_known)


def test_a_launch_of_a_kernel_with_a_hook_is_no_step(monkeypatch):
    """A replay would run the hook again."""
    monkeypatch.setattr(scale, "pre_run_hooks", [lambda *_, **__: None])
    function = function_of(scale, SIZE=SIZE)
    script = trained(around(lambda x: function(x, 1.5)))
    (kind,) = blocks_of(assert_as_on_stock(script, REPLAYED))
    assert 0 < kind.recomputed < 1 and "dispatcher" in kind.remark


def test_a_launch_that_is_given_a_wrapped_tensor_is_no_step():
    """A replay would read the wrapper's own tensor, which the script has changed."""

    class Wrapping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            source, target = x.view(torch.int32).clone(), torch.empty_like(x)
            wrapped = triton.reinterpret(source, tl.float32)
            scale[(triton.cdiv(x.numel(), SIZE),)](
                wrapped, target, x.numel(), 2.0, SIZE
            )
            source.zero_()
            return target

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    (kind,) = blocks_of(assert_as_on_stock(trained(around(Wrapping.apply)), REPLAYED))
    assert 0 < kind.recomputed < 1 and "dispatcher" in kind.remark


@triton.jit
def multiplies_by_address(addresses):
    block = tl.load(tl.load(addresses).to(tl.pointer_type(tl.float16)))
    tl.dot(block, block)


def test_a_kernel_that_is_not_fully_known_still_shows_its_product():
    access = access_of(multiplies_by_address)
    assert access.multiplies and not access.is_known
