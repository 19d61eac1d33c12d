"""Random changes between a forward and its backward, by every route, against stock."""

import random

import pytest
from uses import array_at, assert_as_on_stock, batch, Block, outcome, WIDTH

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


pytestmark = pytest.mark.any_device

DEPTH, ROWS = 5, 16


class Reading(Block):
    """Autograd saves some of what it reads, and not the rest."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(ROWS, WIDTH))
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x, mask):
        given = (x + self.shift + mask + self.table + torch.ones(1) / 3).sin()
        self.result = self.up(given).tanh()  # which saves it
        self.operand = self.result * 2
        return self.down(F.gelu(self.operand)).tanh()


def through_an_alias(tensor):
    alias = tensor.data.view(-1)
    return lambda: alias.mul_(-0.5)


def through_an_array(tensor):
    array = tensor.detach().numpy() if tensor.is_cpu else pointed_at(tensor)
    # A pointer does not keep its tensor alive.
    return lambda alive=tensor: array.__imul__(-0.5)


def pointed_at(tensor):
    return array_at(tensor.data_ptr(), tensor)


def by_an_optimizer(tensor):
    (own := nn.Parameter(tensor.data)).grad = torch.ones_like(tensor)
    torch.optim.Adam([own], 0.3, fused=True).step()


def with_its_version(tensor):
    with torch.no_grad():
        tensor.add_(0.25)


def swapped(tensor):
    tensor.data = tensor.data * 0.5


def later(write):
    return lambda tensor: lambda: write(tensor)


# Each takes a tensor as soon as there is one, and returns what changes it.
ROUTES = [
    *(
        through_an_alias,
        later(by_an_optimizer),
        later(with_its_version),
        later(swapped),
    ),
    later(lambda t: t.data.clamp_(-0.1, 0.1)),
    later(lambda t: torch._foreach_mul_([t.data], 1.5)),
    later(lambda t: torch.neg(t.data, out=t.data)),
    later(lambda t: t.untyped_storage().fill_(0)),
]
# A matrix or an activation that changes so raises an error instead.
RAW_ROUTES = [through_an_array, later(lambda t: pointed_at(t).__imul__(2))]
SMALL = ["shift", "up.bias", "mask"]
LARGE = ["table", "up.weight", "input", "result", "operand"]
FLAGS = [
    lambda: torch.set_default_dtype(torch.float64),
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: torch._C._set_mkldnn_enabled(False),
]


def reset_flags():
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    torch._C._set_mkldnn_enabled(True)


class Model(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.stem, self.is_checkpointed = nn.Linear(WIDTH, WIDTH), is_checkpointed
        self.blocks = nn.ModuleList(Reading() for _ in range(DEPTH))

    def forward(self, changes=()):
        """A change has a block, its tensor, a route, and the block that it follows."""
        x, mask, writes = self.stem(batch(ROWS)), torch.randn(ROWS, 1), []
        for place, block in enumerate(self.blocks):
            own = [each[1:] for each in changes if each[0] == place]
            given = dict(block.state_dict(keep_vars=True), mask=mask, input=x)
            writes += [(r(given[name]), at) for name, r, at in own if name in given]
            if self.is_checkpointed:
                x = checkpoint(block, x, mask, use_reentrant=False)
            else:
                x = block(x, mask)
            made = {n: vars(block).pop(n) for n in ("result", "operand")}
            writes += [(r(made[name]), at) for name, r, at in own if name in made]
            for write in (write for write, at in writes if at == place):
                write()
        return x.square().mean(), [write for write, at in writes if at == DEPTH]


def random_change(rng):
    name, place = rng.choice(SMALL + LARGE), rng.randrange(DEPTH)
    route = rng.choice(ROUTES + RAW_ROUTES * 2 * (name in SMALL))
    return place, name, route, rng.choice([rng.randint(place, DEPTH), DEPTH])


def check(seed, options):
    rng = random.Random(seed)
    is_checkpointed, forwards = rng.random() < 0.3, rng.randint(1, 2)
    changes = [random_change(rng) for _ in range(rng.randint(1, 3))]
    flags = [] if is_checkpointed else rng.sample(FLAGS, rng.randint(0, 1))
    first = rng.choice([0, 2])  # of the steps that change anything

    def script():
        model, found = Model(is_checkpointed), []
        for step in range(3):
            model.zero_grad()
            passes = [model(changes * (step >= first)) for _ in range(forwards)]
            try:
                for each in (*(w for _, writes in passes for w in writes), *flags):
                    each()
                sum(loss for loss, _ in passes).backward()
            finally:
                reset_flags()
            found += [each.grad for each in model.parameters()]
        return found, list(model.buffers())

    while True:
        try:
            outcome(script)
            break
        except RuntimeError as error:  # stock refuses some of the changes
            assert "modified by an inplace operation" in str(error)
            changes[:] = [random_change(rng) for _ in changes]
    print(is_checkpointed, forwards, first, changes, [*map(FLAGS.index, flags)])
    assert assert_as_on_stock(script, options, rtol=1e-4, atol=1e-6).work


@pytest.mark.seeds(*range(40))
def test_with_no_room(seed):
    check(seed, {"memory_limit": 1000, "offload": False})


@pytest.mark.seeds(*range(40, 60))
def test_with_ample_memory(seed):
    check(seed, {"memory_limit": "1GiB"})


@pytest.mark.seeds(*range(60, 100))
def test_at_random_limits(seed, drops_at_random):
    check(seed, {"memory_limit": "1GiB", "offload": False})


@pytest.mark.seeds(*range(100, 140), 1025, 2009, 2055)
def test_under_the_floor(seed, drops_at_random, place):
    check(seed, {"memory_limit": "1GiB", "offload": place if seed % 2 else False})
