"""Random losses of a head, built from ops that keep rows apart."""

import random

import torch
import torch.nn.functional as F


BATCH, TOKENS, WIDTH, CLASSES = 4, 36, 8, 160


def make_inputs(tokens=TOKENS):
    shapes = (BATCH, tokens, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    leaves = (
        torch.randn(s, dtype=torch.float64).mul(0.5).requires_grad_() for s in shapes
    )
    return *leaves, torch.randint(CLASSES // 2, (BATCH, tokens))


def _written(logits):
    logits = logits.clone()
    logits[..., -3:] = -4
    return logits


def _scaled_in_part(logits):
    logits = logits.clone()
    logits[..., 1:, :] *= 2
    return logits


# Each is applied to the logits and, given a last dimension of 1, to the labels.
MOVES = [
    lambda x: x[..., 1:, :],
    lambda x: x[..., :-2, :],
    lambda x: x[..., -11:, :],
    lambda x: x[..., ::2, :],
    lambda x: x[1] if x.dim() > 2 and len(x) > 1 else x,
    lambda x: x[None],
    lambda x: x.transpose(0, -2),
    lambda x: x.flatten(0, -2),
    lambda x: x.contiguous(),
    lambda x: x.chunk(2, -2)[-1],
    lambda x: torch.cat(x.chunk(2, -2)[::-1], -2),
    lambda x: torch.stack([x[..., 0:-1:2, :], x[..., 1::2, :]]),
]
WITHIN_ROWS = [
    lambda x: (x / 3).tanh() * 3,
    lambda x: x.log_softmax(-1),
    lambda x: x - x.amax(-1, keepdim=True),
    lambda x: x * torch.arange(x.shape[-1]).cos(),
    lambda x: x[..., :-5],
    lambda x: x.flip(-1),
    lambda x: x.cumsum(-1) / 9,
    lambda x: x.sort(-1).values,
    lambda x: x.movedim(-1, 0).softmax(0).movedim(0, -1),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: x + x.detach().cos(),
    lambda x: F.pad(x, (1, 2), value=-1.0),
    _written,
    _scaled_in_part,
]


def _entropy(logits, labels, **options):
    labels = labels.where(labels % 5 > 0, -100).flatten()
    return F.cross_entropy(logits.flatten(0, -2), labels, **options)


def _picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels)


ENDS = [
    _entropy,
    lambda x, y: _entropy(x, y, reduction="sum", label_smoothing=0.1),
    lambda x, y: _entropy(x, y, reduction="none"),
    lambda x, y: F.cross_entropy(x.movedim(-1, 1), y[..., 0]),
    lambda x, y: (_picked(x, y) * (y % 3 > 0)).sum(),
    lambda x, y: _picked(x, y).flatten().cumsum(0).sin().mean(),
    lambda x, y: x.square().mean() + x.logsumexp(-1).mean(),
    lambda x, y: sum(map(_entropy, x.chunk(2, -2), y.chunk(2, -2))),
    lambda x, y: x.flatten(0, -2)[torch.arange(y.numel()), y.flatten() - 9].exp().sum(),
]


def random_loss(seed):
    choices = random.Random(seed)
    labels, steps = torch.empty(BATCH, TOKENS, 1), []
    while len(steps) < 1 + seed % 5:
        step = choices.choice(choices.choice([MOVES, WITHIN_ROWS]))
        moved = step(labels) if step in MOVES else labels
        if moved.shape[-2] >= 4:  # so that no later piece is a single row
            labels = moved
            steps.append((step, step in MOVES))
    end = choices.choice(ENDS)

    def loss(x, weight, bias, labels):
        logits, labels = F.linear(x, weight, bias), labels[..., None]
        for step, moves in steps:
            logits, labels = step(logits), step(labels) if moves else labels
        return end(logits, labels)

    return loss
