"""The backward must see the forward's random draws."""

import itertools

import pytest
from support import (
    chain,
    chain_inputs,
    compiled_step,
    EAGER_BACKENDS,
    held_bytes,
    last_plan,
    on_backends,
    PLANNERS,
    slow,
)

import torch
import torch.nn.functional as F
import torch_overlay
from torch._functorch import config
from torch.utils.checkpoint import checkpoint


_library = torch.library.Library("overlay_test", "FRAGMENT")
_library.define("own_noise(Tensor x) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
_own_generator = torch.Generator()
_library.impl(
    "own_noise", lambda x: torch.rand(x.shape, generator=_own_generator), "CPU"
)
_library.impl("own_noise", torch.empty_like, "Meta")


def fill(method, *arguments):
    return lambda x: x * getattr(torch.empty_like(x), method)(*arguments)


def attention_with_dropout(x):
    keys = torch.ones_like(x)[None, None]
    return F.scaled_dot_product_attention(keys, keys, x[None, None], dropout_p=0.5)[
        0, 0
    ]


NOISE = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout1d": lambda x: F.dropout1d(x, 0.1),
    "rand_like": lambda x: x * (torch.rand_like(x) > 0.3),
    "randn": lambda x: x * torch.randn(x.shape),
    "randint": lambda x: x * torch.randint(1, 4, x.shape),
    "randperm": lambda x: x[torch.randperm(len(x))],
    "bernoulli": lambda x: x * torch.bernoulli(torch.full_like(x, 0.7)),
    "bernoulli_": fill("bernoulli_", 0.7),
    "uniform_": fill("uniform_"),
    "normal_": fill("normal_"),
    "exponential_": fill("exponential_"),
    "poisson": lambda x: x * torch.poisson(torch.full_like(x, 2)),
    "multinomial": lambda x: x[torch.multinomial(torch.ones(len(x)), len(x), True)],
    "rrelu": lambda x: F.rrelu(x, training=True),
    "attention": attention_with_dropout,
    "own generator": lambda x: x * torch.ops.overlay_test.own_noise(x.detach()),
}


def noisy_chain(noise, checkpointed=()):
    def layer(x, weight):
        return noise(x @ weight)

    def loss(x, *weights):
        for index, weight in enumerate(weights):
            if index in checkpointed:
                x = checkpoint(layer, x, weight, use_reentrant=False)
            else:
                x = layer(x, weight)
        return x.abs().sum()

    return loss


def euler_ratios(function, budget, backend, rows=256, **settings):
    """The loss is homogeneous in each input, so each ratio is 1 if the draws agree."""
    inputs = chain_inputs(layers=4, rows=rows)
    loss, gradients = compiled_step(function, inputs, budget, backend, **settings)
    return [((x * g).sum() / loss).item() for x, g in zip(inputs, gradients)]


def assert_same_draws(*arguments, **settings):
    assert euler_ratios(*arguments, **settings) == pytest.approx([1] * 5, abs=1e-3)
    assert torch_overlay.status().graphs


def test_the_check_catches_a_backward_that_draws_again():
    class Redraws(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return F.dropout(x, 0.3)

        @staticmethod
        def backward(context, gradient):
            return F.dropout(gradient, 0.3)

    ratios = euler_ratios(noisy_chain(Redraws.apply), 1, "eager")
    assert ratios != pytest.approx([1] * 5, abs=1e-2)


@pytest.mark.parametrize(
    "planner, budget, backend", on_backends(PLANNERS, [0, 0.1, 0.5, 0.9, 1])
)
def test_dropout_at_every_budget(planner, backend, budget):
    torch_overlay.apply(planner=planner)
    assert_same_draws(noisy_chain(NOISE["dropout"]), budget, backend)


@pytest.mark.parametrize(
    "kind, backend",
    [
        *itertools.product(NOISE, EAGER_BACKENDS),
        *(slow(each, "inductor") for each in ["attention"]),
    ],
)
@pytest.mark.slow
def test_every_kind_of_draw(planner, kind, backend):
    torch_overlay.apply(planner=planner)
    for budget, rows in [(0, 256), (0.3, 8)]:
        assert_same_draws(noisy_chain(NOISE[kind]), budget, backend, rows)


@pytest.mark.parametrize("planner, budget, backend", on_backends(PLANNERS, [0, 0.4, 1]))
def test_inside_and_outside_the_users_checkpoint(planner, backend, budget):
    torch_overlay.apply(planner=planner)
    assert_same_draws(noisy_chain(NOISE["dropout"], {1, 2}), budget, backend)


@pytest.mark.parametrize("kind", ["dropout", "bernoulli_"])
def test_inductor_with_eager_random_ops(kind):
    torch_overlay.apply()
    with torch._inductor.config.patch(fallback_random=True):
        assert_same_draws(noisy_chain(NOISE[kind]), 0, "inductor")


@pytest.mark.parametrize("solver", ["greedy", "dp", "dp_knapsack_sliding_hirschberg"])
def test_every_solver(solver):
    torch_overlay.apply(replace_dp=False)
    function = noisy_chain(NOISE["dropout"])
    assert_same_draws(
        function, 0.4, "aot_eager", activation_memory_budget_solver=solver
    )


def test_replay_leaves_the_generator_where_eager_does():
    torch_overlay.apply()
    function, inputs = noisy_chain(NOISE["dropout"]), chain_inputs()
    states = []
    for step in (lambda: function(*inputs), lambda: compiled_step(function, inputs, 0)):
        torch.manual_seed(1)
        step()
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


@pytest.mark.parametrize(
    "kind, backend, rows, bytes_per_op",
    [
        ("dropout", "inductor", 256, 8),  # a seed
        ("dropout", "aot_eager", 256, torch.get_rng_state().numel()),
        ("rand_like", "aot_eager", 128, 128 * 16),  # a bool mask
    ],
)
def test_budget_0_keeps_the_cheapest_record_and_says_so(
    kind, backend, rows, bytes_per_op
):
    torch_overlay.apply()
    with config.patch(activation_memory_budget=0):
        compiled = torch.compile(noisy_chain(NOISE[kind]), backend=backend)
        held = held_bytes(compiled, chain_inputs(4, rows))
    assert held == last_plan().saved_bytes == 4 * bytes_per_op
    assert "correctness needs the random draws" in last_plan().reason


@pytest.mark.parametrize("budget", [0.3, 0.45, 0.6])
def test_the_draws_count_against_the_budget(budget):
    torch_overlay.apply()
    function, inputs = noisy_chain(NOISE["dropout"]), chain_inputs()
    compiled_step(function, inputs, 1)
    whole = last_plan().saved_bytes
    compiled_step(function, inputs, budget)
    assert last_plan().saved_bytes <= last_plan().budget_bytes <= budget * whole


@pytest.mark.parametrize("budget", [0, 0.3, 1])
def test_a_graph_with_no_draws_keeps_stocks_plan(budget):
    def held():
        torch.compiler.reset()
        with config.patch(activation_memory_budget=budget):
            return held_bytes(torch.compile(chain, backend="aot_eager"), chain_inputs())

    stock = held()
    torch.compiler.reset()
    torch_overlay.apply(replace_dp=False)
    assert held() == stock == last_plan().saved_bytes


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_in_an_eager_checkpoint(planner, reentrant):
    torch_overlay.apply(planner=planner)
    inputs = chain_inputs(4)
    block = torch.compile(noisy_chain(NOISE["dropout"]), backend="aot_eager")
    with config.patch(activation_memory_budget=0):
        loss = checkpoint(block, *inputs, use_reentrant=reentrant)
        loss.backward()
    torch.testing.assert_close((inputs[0] * inputs[0].grad).sum(), loss)
    assert last_plan().saved_bytes >= torch.get_rng_state().numel()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="hooks are traced from 2.8")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_traced_hooks_get_the_activations_and_not_the_generators_state(backend):
    # It would halve and then double the state's bytes, which loses their last bit.
    pack = torch.fx.symbolic_trace(lambda t: (t / 2).to(t.dtype))
    unpack = torch.fx.symbolic_trace(lambda t: t * 2)
    torch_overlay.apply()
    with (
        torch.autograd.graph.saved_tensors_hooks(pack, unpack),
        torch._inductor.config.patch(fallback_random=True),
    ):
        assert_same_draws(noisy_chain(NOISE["uniform_"]), 0.25, backend)
    assert last_plan().saved_bytes % (256 * 16 * 4) > 0
