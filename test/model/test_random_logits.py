"""Random chains of methods, autograd calls and lifetimes, on deferred logits."""

import copy
import pickle
import random

import pytest

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch_overlay._model.head.deferred import Deferred


pytestmark = pytest.mark.any_device
WORDS = 520


def with_other_data(x):
    x.data = x.data.flip(0)
    return x


def hooked(x):
    if x.grad_fn is not None:  # stock PyTorch can crash on a stale view without one
        x.register_hook(lambda gradient: None if gradient is None else gradient * 2)
    return x


def unrecorded(function):
    return lambda x: torch.no_grad()(function)(x)


METHODS = [
    *(torch.tanh, torch.neg, torch.abs, torch.clone, torch.detach, torch.sigmoid),
    *(with_other_data, hooked, unrecorded(torch.cos), unrecorded(torch.Tensor.neg_)),
    lambda x: x[1:],
    lambda x: x[..., -1:, :],
    lambda x: x[..., :-2],
    lambda x: x[[0, 0]],
    lambda x: x.transpose(0, -1),
    lambda x: x.mT.contiguous(),
    lambda x: x.flatten(0, -2)[None],
    lambda x: x.reshape(x.shape),
    lambda x: x.expand(2, *x.shape)[1],
    lambda x: x.narrow(-2, 0, 1).clone(),
    lambda x: x.unbind()[-1][None],
    lambda x: x.chunk(2, -2)[0],
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(0),
    lambda x: x.cumsum(-1) / WORDS,
    lambda x: x.float().type(torch.float64),
    lambda x: x.type_as(x).to("cpu"),
    lambda x: x.masked_fill(x.detach() > 0, 0.5),
    lambda x: 1 - x**2 / 3,
    lambda x: x.clone().clamp_(-0.5, 0.5),
    lambda x: (x + 0).copy_(x.flip(-1)),
    lambda x: x.data,
    lambda x: x.detach().requires_grad_(),
    lambda x: x.detach().cpu()[:1, :1].apply_(lambda number: number + 1).to(x.device),
    lambda x: x.detach().clone().share_memory_(),
    lambda x: x.new(x.shape).fill_(1) * x,
    lambda x: torch.from_numpy(x.detach().cpu().numpy()).to(x.device),
    lambda x: torch.from_dlpack(x.detach()),
    lambda x: torch.empty(0, dtype=x.dtype).set_(x.detach()),
    lambda x: nn.Parameter(x.detach()),
    lambda x: torch.as_tensor(x),
    lambda x: pickle.loads(pickle.dumps(x.detach())),
    lambda x: copy.copy(x.detach()),
    lambda x: copy.deepcopy(x.detach()),
]
# Each uses one class, or a few.
PICKS = [
    lambda x: x * x[..., 0].tanh()[..., None],
    lambda x: x + torch.logaddexp(x[..., -1], x[..., 0])[..., None],
    lambda x: x - x[..., [0, -1, 0]].sum(-1, True),
    lambda x: x * x.index_select(-1, torch.zeros(2).long()).mean(),
    lambda x: x + (x[..., :2] * 2).cumsum(0).sum(-1, True),
    lambda x: ((y := x.clone())[..., 0].mul_(2), y)[1],
    lambda x: (one := (y := x.clone())[..., 0], y.neg_(), y + one.sum())[2],
    lambda x: ((+(y := x.clone())[..., 0]).zero_(), y)[1],
    lambda x: x + hooked(x[..., 0]).sum(),
    lambda x: x[..., 0][..., None],
    lambda x: x[..., 0].unsqueeze(1).mT,
]
ENDS = [
    lambda x: x.mean(),
    lambda x: x.logsumexp(-1).mean(),
    lambda x: x.topk(1, -1).values.sum(),
    lambda x: x.var(unbiased=False),
    lambda x: F.cross_entropy(x := x.flatten(0, -2), torch.zeros(len(x)).long()),
]


@torch.no_grad()
def by_hand(head):
    head.weight.mul_(0.5)


LATER = [
    lambda head: None,
    by_hand,
    lambda head: head.weight.data.neg_(),
    lambda head: torch._foreach_neg_([each.detach() for each in head.parameters()]),
    lambda head: torch.optim.SGD(head.parameters(), 1).step(),
    lambda head: head.load_state_dict({k: v + 1 for k, v in head.state_dict().items()}),
    lambda head: setattr(head.weight, "data", head.weight.data * 2),
    lambda head: head.weight.data.resize_(2 * WORDS, 8).zero_(),
    lambda head: head.float().double(),
]


def script(seed, types, methods):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    head, kept, found = nn.Linear(8, WORDS).double(), [], []
    head.weight.requires_grad_(rng.random() < 0.7)
    for _ in range(3):
        hidden = torch.randn(80, 8, dtype=torch.float64, requires_grad=True)
        chain = [head(hidden).view(4, 20, WORDS)]
        types.add(type(chain[0]))
        for method in rng.choices(methods, k=rng.randint(0, 4)):
            chain.append(method(chain[-1] if len(chain[-1]) > 1 else chain[0]))
        found += [(t.shape, t.dtype, t.requires_grad, t.is_leaf) for t in chain]
        loss = rng.choice(ENDS)(chain[-1]) + rng.choice(ENDS)(rng.choice(chain))
        kept += rng.sample(chain, rng.randint(0, 1))
        use, wanted = rng.randrange(5), rng.choice(chain)
        del chain
        if loss.requires_grad and use == 0 and wanted.requires_grad:
            found.append(torch.autograd.grad(loss, wanted, allow_unused=True))
        elif loss.requires_grad and use:
            if use == 1:
                loss.backward(retain_graph=True)
            loss.backward(inputs=[hidden] if use == 2 else None)
        found += [loss.item(), hidden.grad, copy.deepcopy(head.weight.grad)]
        del loss, wanted
        rng.choice(LATER)(head)
    return found, [each.detach().flip(()) for each in kept]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.seeds(*range(220))
def test_nothing_can_tell_deferred_logits(seed):
    types, methods = set(), METHODS + 3 * PICKS * (seed >= 150)
    try:
        expected = script(seed, set(), methods)
    except (RuntimeError, IndexError):  # such as a write to what autograd saved
        pytest.skip("stock PyTorch refuses this chain")
    with torch_overlay.applied(memory_limit=1):
        actual = script(seed, types, methods)
    assert types == {Deferred}
    torch.testing.assert_close(
        *(
            torch.utils._pytree.tree_map_only(torch.dtype, lambda d: d.itemsize, each)
            for each in (actual, expected)
        ),
        rtol=1e-5,
        atol=1e-6,
        equal_nan=True,
    )
