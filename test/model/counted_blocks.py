"""Scripts that compile nothing, with every tensor byte counted from their first step.

Each returns its highest peak over the limit. Many of the limits are the script's own
peak, which stock meets too, so a case also fails if the overlay took no part in it.
"""

import functools
import gc
import json
import math
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from unittest import mock

from benchmarks.tensor_bytes import start_afresh, take_peak
from uses import Block, blocks_of, each_checkpointed, in_turn, Narrow, Stack

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch.utils import checkpoint as stock
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch_overlay._offload import files
from torch_overlay._offload.tiers import Tiers


ROWS, WIDTH = 2048, 32
IDLE = "idle"  # instead of a backend: the overlay is not applied


def one_batch(model, step):
    return model(torch.randn(ROWS, WIDTH)).square().mean()


def peak_of(make, loss=one_batch, steps=4):
    torch.manual_seed(0)
    model = make()
    optimizer = torch.optim.AdamW(model.parameters())
    start_afresh()
    for step in range(steps):
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return take_peak()


def peak_under(limit, make, *how, is_left_alone=False, **options):
    line = torch_overlay.applied(memory_limit=limit, compile=BACKEND, **options)
    with nullcontext() if BACKEND == IDLE else line:
        peak, status = peak_of(make, *how), torch_overlay.status()
    if is_left_alone:
        has_acted = any("left as it is" in each.remark for each in blocks_of(status))
    else:
        has_acted = status.graphs or any(each.recomputed for each in blocks_of(status))
        has_acted = has_acted or (status.work and status.work.offloaded)
    return peak if has_acted else math.inf


def under(limit, make, *how, **options):
    return peak_under(limit, make, *how, **options) / limit


def stack(block=Block, run=in_turn, depth=12):
    return functools.partial(Stack, block, depth, WIDTH, run)


def at_its_own_peak(make, *how, **options):
    return under(peak_of(make, *how), make, *how, **options)


def each_block():
    return at_its_own_peak(stack(run=each_checkpointed))


def reentrant():
    def run(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x

    return at_its_own_peak(stack(run=run))


def part_of_a_block():
    class Tiled(Block):
        def forward(self, x):
            tiles = (checkpoint(self.mlp, t, use_reentrant=False) for t in x.chunk(8))
            return x + torch.cat(list(tiles))

    return at_its_own_peak(stack(Tiled))


def several_blocks():
    run = lambda b, x: checkpoint_sequential(b, 6, x, use_reentrant=False)  # noqa: E731
    return at_its_own_peak(stack(run=run, depth=24))


def a_block_and_other_work():
    def both(block, x):
        return block(x.repeat(1, 4).tanh()[:, :WIDTH])

    def run(blocks, x):
        for block in blocks:
            x = checkpoint(lambda x, b=block: both(b, x), x, use_reentrant=False)
        return x

    return at_its_own_peak(stack(run=run))


def nested():
    def run(blocks, x):
        for start in range(0, len(blocks), 6):
            some = functools.partial(each_checkpointed, blocks[start : start + 6])
            x = checkpoint(some, x, use_reentrant=False)
        return x

    return at_its_own_peak(stack(run=run, depth=36))


def selective():
    def run(blocks, x):
        contexts = functools.partial(stock.create_selective_checkpoint_contexts, [])
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
        return x

    return at_its_own_peak(stack(run=run), is_left_alone=True)


def hooks_inside():
    def make():
        model = stack(run=each_checkpointed)()
        for block in model.blocks:
            nn.utils.weight_norm(block.up)
        return model

    return at_its_own_peak(make)


def a_shallow_model_with_adapters():
    """A trial replay of its wide sums would not fit beside all that a call saved."""

    class Adapted(Block):
        def mlp(self, x):
            up = self.up(x) + 2 * (x[:, :4] @ self.up.weight[:, :4].T)
            return self.down(up.relu())

    return at_its_own_peak(stack(Adapted, each_checkpointed, 2))


def an_unseen_kernel():
    class Kernel(Block):
        def forward(self, x):
            (wide := self.up(x)).data_ptr()
            return x + self.down(wide.tanh())

    return at_its_own_peak(stack(Kernel, each_checkpointed))


def offloaded():
    """NumPy's memory, which is not counted, stands for the host's."""

    def run(blocks, x):
        to_host = lambda t: t.detach().numpy().copy()  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(to_host, torch.tensor):
            return each_checkpointed(blocks, x)

    return at_its_own_peak(stack(run=run), is_left_alone=True)


def gathered_weights():
    """Hooks fill each layer's weight from the host, and empty it again."""

    def make():
        model = Stack(Block, 12, 256, each_checkpointed)
        for layer in (m for m in model.blocks.modules() if isinstance(m, nn.Linear)):
            layer.shard = layer.weight.detach().numpy().copy()
            layer.weight.requires_grad_(False).data = torch.empty(0)
            layer.register_forward_pre_hook(gather)
            layer.register_forward_hook(release)
        return model

    def gather(layer, args):
        layer.weight.data = torch.tensor(layer.shard)

    def release(layer, args, result):
        layer.weight.data = torch.empty(0)

    return at_its_own_peak(make, lambda m, _: m(torch.randn(256, 256)).square().mean())


def logits_that_are_read():
    """The script's peak is in its loss, which the first pass has yet to see."""

    def make():
        return nn.Sequential(
            stack(run=each_checkpointed, depth=4)(), nn.Linear(WIDTH, 2048)
        )

    def loss(model, step):
        logits = model(torch.randn(ROWS, WIDTH)).flip(0)
        return F.cross_entropy(logits, torch.zeros(ROWS).long())

    # Deferred logits keep a copy of the head's bias.
    return under(peak_of(make, loss) + 2**14, make, loss)


def a_loss_that_no_module_shows():
    """As TRL's does, it takes nearly all of the script's peak."""

    def loss(model, step):
        total = one_batch(model, step)
        return total + torch.zeros(2**23)[0]

    return at_its_own_peak(stack(run=each_checkpointed), loss)


def after_light_steps(heavy):
    """The limit is a third of the way from checkpointing the heavy step to none."""

    def loss(model, step):
        light = lambda: model(torch.randn(ROWS // 2, WIDTH)).square().mean()  # noqa: E731
        return heavy(model) if step == 4 else light()

    low, high = (peak_of(stack(run=r), loss, 5) for r in (each_checkpointed, in_turn))
    return under((2 * low + high) // 3, stack(), loss, 6)


def a_longer_batch():
    return after_light_steps(lambda m: m(torch.randn(4 * ROWS, WIDTH)).square().mean())


def more_forwards():
    batches = lambda: torch.randn(6, ROWS // 2, WIDTH)  # noqa: E731
    return after_light_steps(lambda m: sum(m(x).square().mean() for x in batches()))


def more_forwards_after_passes_that_just_fitted():
    def loss(model, step):
        return sum(one_batch(model, step) for _ in range(3 if step == 4 else 1))

    return under(int(1.2 * peak_of(stack())), stack(), loss, 6)


def a_retained_graph():
    def twice(model):
        (loss := one_batch(model, 0)).backward(retain_graph=True)
        return loss

    return after_light_steps(twice)


def under_the_floor(run, block=Narrow, share=0.55, **options):
    """The limit is a share of the peak with each of 40 blocks checkpointed."""
    limit = int(share * peak_of(stack(Narrow, each_checkpointed, 40)))
    return under(limit, stack(block, run, 40), **options)


def spans():
    return under_the_floor(in_turn)


def spans_of_checkpointed_blocks():
    return under_the_floor(each_checkpointed)


def spans_with_code_between():
    def run(blocks, x):
        for place, block in enumerate(blocks):
            if place % 10 == 0:
                skipped = x
            x = (x + block(x)) / 2
            if place % 10 == 9:
                x = x + skipped
        return x

    return under_the_floor(run, share=0.65)


def offloading():
    with tempfile.TemporaryDirectory() as folder:
        return under_the_floor(in_turn, share=0.33, offload=folder)


class Unseen(Narrow):
    def forward(self, x):
        (wide := self.up(x)).data_ptr()
        return x + self.down(wide.tanh_() * 2)


def offloading_what_cannot_be_recomputed():
    with tempfile.TemporaryDirectory() as folder:
        return max(
            under_the_floor(run, Unseen, 0.4, offload=folder)
            for run in (in_turn, each_checkpointed)
        )


def just_over_the_floor(make, shares, *how, time_per_byte=0):
    """Only a part of what a block saved can then be fetched ahead."""

    def slowly(*args, move_all=files._move_all):
        time.sleep(0.001)
        move_all(*args)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(files, "_move_all", slowly),
        mock.patch.object(Tiers, "time_per_byte", lambda *_: time_per_byte),
    ):
        floor = peak_under(2**16, make, *how, offload=folder)
        if floor * max(shares) >= peak_of(make, *how):
            return math.inf
        return max(under(int(s * floor), make, *how, offload=folder) for s in shares)


def fetching_beside_wide_code_between():
    def run(blocks, x):
        for block in blocks:
            x = block(x).repeat(1, 8).view(len(x), 8, -1).mean(1).tanh()
        return x

    return just_over_the_floor(stack(run=run, depth=10), (1.33, 1.37))


def blocks_of_two_sizes(blocks, x):
    for place, block in enumerate(blocks):
        x = block(x) if place % 3 else block(x.repeat(2, 1))[: len(x)]
    return x


def the_trial_of_a_span_in_a_larger_block():
    make = stack(run=blocks_of_two_sizes, depth=10)
    return just_over_the_floor(make, (1.02, 1.2), time_per_byte=7)


def fetching_for_a_backward_that_comes_later():
    def loss(model, step):
        first, second = one_batch(model, step), one_batch(model, step)
        first.backward()
        return second

    make = stack(run=blocks_of_two_sizes, depth=6)
    return just_over_the_floor(make, (1.05, 1.15), loss)


def offloading_at_any_depth():
    """Ten times the blocks may take a tenth more, above their weights."""

    def lowest(depth):
        def make():
            model = stack(Narrow, depth=depth)()
            model.blocks.requires_grad_(False)
            return model

        weights = sum(each.nbytes for each in make().parameters())
        folder = tempfile.gettempdir()
        return peak_under(2**16, make, one_batch, 2, offload=folder) - weights

    return lowest(320) / lowest(32) / 1.1


CASES = [
    *(a_loss_that_no_module_shows, a_shallow_model_with_adapters),
    offloading_at_any_depth,
    *(spans, spans_of_checkpointed_blocks, spans_with_code_between, offloading),
    offloading_what_cannot_be_recomputed,
    *(each_block, reentrant, part_of_a_block, several_blocks, a_block_and_other_work),
    *(nested, selective, hooks_inside, an_unseen_kernel, offloaded, gathered_weights),
    *(logits_that_are_read, a_longer_batch, more_forwards, a_retained_graph),
]
# Compiled blocks need so much less that these would prove little.
EAGER_CASES = [
    more_forwards_after_passes_that_just_fitted,
    fetching_beside_wide_code_between,
    the_trial_of_a_span_in_a_larger_block,
    fetching_for_a_backward_that_comes_later,
]


def cases_for(backend):
    return CASES + EAGER_CASES if backend in ("off", IDLE) else CASES


if __name__ == "__main__":
    BACKEND = sys.argv[1]
    warnings.simplefilter("ignore")
    gc.collect()
    gc.freeze()  # or each census would go through all that is imported
    cases = cases_for(BACKEND)
    cases = [each for each in cases if each.__name__ in sys.argv[2:]] or cases
    print(json.dumps({case.__name__: case() for case in cases}))
