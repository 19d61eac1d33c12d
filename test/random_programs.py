"""Seeded small training programs, made of the things that real ones do."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


# Each step maps (batch, rows, width) to the same shape, given its own layer ``p``.
def matmul(p, x):
    return x @ p.weight


def linear(p, x):
    return F.linear(x, p.weight, p.bias)


def mlp(p, x):
    return x + F.gelu(x @ p.wide) @ p.wide.T


def gated(p, x):
    gate, up = (x @ p.wide).chunk(2, -1)
    return (F.silu(gate) * up) @ p.wide.T[: gate.shape[-1]]


def pointwise(p, x):
    return (
        torch.where(x > 0, x.tanh(), x.sigmoid() * p.bias) + x.abs().clamp(max=1) ** 2
    )


def transposed(p, x):
    return (p.weight @ x.transpose(1, 2)).sin().transpose(1, 2)


def sliced(p, x):
    return torch.cat([x[..., 1::2].cos(), x[..., ::2] * p.bias[::2]], -1).flip(1)


def reshaped(p, x):
    return x.transpose(0, 1).reshape(x.shape) + x[:, :1].expand_as(x)


def updated_in_place(p, x):
    y = x * 2
    y[:, 0] = 0
    y[..., :4].mul_(0.5)
    return y.add_(p.bias).relu_()


def running_mean(p, x):
    y = (x - p.mean).tanh()
    p.mean.lerp_(x.detach().mean((0, 1)).float(), 0.1)
    return y


def queue(p, x):
    y = x @ p.queue.clone()
    p.queue.mul_(0.9)
    return y


def batch_norm(p, x):
    rows = x.flatten(0, 1).float().contiguous()
    return F.batch_norm(rows, p.mean, p.variance, p.bias, p.bias, True).view(x.shape)


def layer_norm(p, x):
    return F.layer_norm(x, x.shape[-1:], p.bias + 1, p.bias)


def group_norm(p, x):
    return F.group_norm(x.transpose(1, 2), 4).transpose(1, 2)


def rms_norm(p, x):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-3)


def dropout(p, x):
    return F.dropout(x, 0.2)


def noise(p, x):
    return x * (torch.rand_like(x) + 0.5)


def convolution_1d(p, x):
    return F.conv1d(x.transpose(1, 2), p.kernel[..., 0], p.bias, padding=1).transpose(
        1, 2
    )


def _on_image(function, x):
    image = x.unflatten(1, (8, -1)).permute(0, 3, 1, 2)
    return function(image).permute(0, 2, 3, 1).flatten(1, 2)


def convolution_2d(p, x):
    return _on_image(lambda i: F.conv2d(i.contiguous(), p.kernel, padding=1), x)


def convolution_channels_last(p, x):
    return _on_image(lambda i: F.conv2d(i, p.kernel, padding=1), x)


def depthwise(p, x):
    kernel, groups = p.kernel[:, :1], x.shape[-1]
    return _on_image(lambda i: F.conv2d(i, kernel, padding=1, groups=groups), x)


def down_and_up(p, x):
    def both(image):
        small = F.conv2d(image, p.kernel, stride=2, padding=1)
        return F.conv_transpose2d(small, p.kernel, None, 2, 1, 1)

    return _on_image(both, x)


def pooled(p, x):
    return _on_image(lambda i: F.interpolate(F.max_pool2d(i, 2), scale_factor=2), x)


def _attend(p, x, **options):
    q, k = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in (x @ p.weight, x))
    q = q.to(k.dtype)
    return F.scaled_dot_product_attention(q, k, k, **options).transpose(1, 2).flatten(2)


def attention(p, x):
    return x + _attend(p, x, is_causal=True)


def masked_attention(p, x):
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
    return _attend(p, x, attn_mask=mask)


def attention_with_dropout(p, x):
    return _attend(p, x, dropout_p=0.1)


def softmax(p, x):
    return (x @ p.wide).softmax(-1) @ p.wide.T + x.log_softmax(1) / 8


def logsumexp(p, x):
    return x - (x @ p.wide).logsumexp(-1, keepdim=True) / 4


def statistics(p, x):
    spread = x.var(1, keepdim=True) + x.norm(dim=-1, keepdim=True)
    return (x - x.mean(1, keepdim=True)) / (spread + 1) + x.sum(0) / 8


def cumulative(p, x):
    return x.cumsum(1) / x.shape[1] + x


def indexed(p, x):
    order = torch.arange(x.shape[1]) * 7 % x.shape[1]
    return x[:, order] + F.embedding(order % len(p.weight), p.weight)


def cross_entropy(p, x):
    logits = (x @ p.wide).flatten(0, 1)
    return x * F.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1]) / 4


RANDOM_STEPS = [dropout, noise, attention_with_dropout]
STEPS_THAT_UPDATE = [running_mean, queue, batch_norm]
STEPS = [
    *(matmul, linear, mlp, gated, pointwise, transposed, sliced, reshaped),
    *(updated_in_place, layer_norm, group_norm, rms_norm, convolution_1d),
    *(convolution_2d, convolution_channels_last, depthwise, down_and_up, pooled),
    *(attention, masked_attention, softmax, logsumexp, statistics, cumulative),
    *(indexed, cross_entropy, *RANDOM_STEPS, *STEPS_THAT_UPDATE),
]


class Layer(nn.Module):
    def __init__(self, step, width, checkpointed, autocast):
        super().__init__()
        self.step, self.checkpointed, self.autocast = step, checkpointed, autocast
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.wide = nn.Parameter(torch.randn(width, 4 * width) / (2 * width**0.5))
        self.kernel = nn.Parameter(torch.randn(width, width, 3, 3) / (3 * width**0.5))
        self.bias = nn.Parameter(torch.randn(width) / 2)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("queue", torch.randn(width, width) / width**0.5)

    def compute(self, x):
        if not self.autocast:
            return self.step(self, x)
        with torch.autocast("cpu", torch.bfloat16):
            return self.step(self, x).float()

    def forward(self, x):
        if self.checkpointed:
            return checkpoint(self.compute, x, use_reentrant=False)
        return self.compute(x)


class Program(nn.Module):
    def __init__(self, seed, draws=True):
        """With ``draws`` off, the same seed gives the program less its random steps."""
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        width = choose.choice([16, 24, 32, 64])
        self.shape = choose.choice([1, 2, 8]), choose.choice([64, 128, 256]), width
        self.autocast = choose.random() < 0.25
        self.layers = nn.Sequential()
        for step in [linear, *choose.choices(STEPS, k=choose.randint(3, 8))]:
            checkpointed = choose.random() < 0.15 and step not in STEPS_THAT_UPDATE
            if draws or step not in RANDOM_STEPS:
                self.layers.append(Layer(step, width, checkpointed, self.autocast))

    def forward(self, x):
        return self.layers(x).sin().mean()

    def __str__(self):
        names = (x.step.__name__ + "*" * x.checkpointed for x in self.layers)
        return f"{self.shape}{' autocast' * self.autocast}: {' '.join(names)}"
