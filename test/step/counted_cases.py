"""Run by test_counted.py, under a counter of every tensor byte. Writes each outcome."""

import gc
import itertools
import json
import random
import re
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

from benchmarks import loops
from benchmarks.tensor_bytes import start_afresh

import torch
import torch.nn.functional as F
import torch_overlay
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch.utils.checkpoint import checkpoint
from torch_overlay._cli.models import Shape
from torch_overlay._cli.probe import observe


BACKEND = "aot_eager"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)).tanh())


class Model(nn.Module):
    """It compiles in a fraction of a transformer's time."""

    def __init__(self, layers, shape, by_hand):
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape.width) for _ in range(layers))
        self.head = nn.Linear(shape.width, shape.vocabulary)
        self.by_hand, self.reentrant, self.skipped = by_hand, False, ()

    def hidden(self, tokens):
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            if index in self.skipped:
                continue
            if self.by_hand:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
            else:
                x = block(x)
        return x

    def forward(self, tokens, targets=None):
        logits = self.head(self.hidden(tokens))
        return logits if targets is None else loss_of(logits, targets)


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Task(loops.Task):
    def __init__(
        self, by_hand=False, vocabulary=64, layers=6, shape=None, lightly=False
    ):
        shape = shape or Shape(32, 1, vocabulary, 8, 128)
        super().__init__(layers, shape, by_hand=by_hand)
        if lightly:
            self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)

    def _build(self, layers, by_hand):
        model = Model(layers, self.shape, by_hand)
        return model, model.blocks


def large_vocabulary(by_hand=False):
    return Task(by_hand, vocabulary=512)


def holds(loop, task=Task, most_recomputed=0.6, warning=None, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trial = loops.trial(loop, task, BACKEND, **settings)
    said = [str(w.message) for w in caught if "torch_overlay" in str(w.message)]
    shown = (
        f"{[round(p / trial.limit, 3) for p in trial.peaks]}\n{trial.status}\n{said}"
    )
    assert max(trial.peaks) <= trial.limit, shown
    assert trial.recomputed <= most_recomputed, f"{trial.recomputed}, {shown}"
    assert trial.error < 1e-5
    assert [warning in each for each in said] == [True] * bool(warning), said
    assert trial.status.step.peak <= trial.limit
    return trial


def most_compiles(status):
    """A first plan that Inductor goes on to compile counts once."""
    plans = {
        (g.name.partition(".")[0], "first" if "save little" in g.reason else g.name)
        for g in status.graphs
    }
    return max(Counter(graph for graph, _ in plans).values())


def settles(loop, most_plans=2):
    trial = holds(loop)
    assert trial.recomputed > 0
    assert 2 <= most_compiles(trial.status) <= most_plans
    assert abs(trial.status.step.peak / max(trial.peaks) - 1) < 0.005
    return trial.status.step


def check_whole():
    step = settles(loops.whole)
    task = Task()
    weights = sum(w.nbytes for w in task.model.parameters())
    assert 3 * weights <= step.resting < 3.1 * weights
    assert step.resting + step.graphs[0].bytes + step.rest == step.peak


def check_blocks():
    assert [graph.runs for graph in settles(loops.blocks, 3).graphs] == [6]


def check_breaks():
    settles(loops.breaks, 3)


def check_accumulation():
    settles(loops.accumulation)


def heavy_weights(by_hand=False):
    return Task(by_hand, shape=Shape(256, 1, 64, 2, 64), lightly=True)


def holds_gradients_once(loop, make_task=heavy_weights):
    """The limit is 1.15 times what eager checkpointing takes above the weights."""
    by_hand = loops.train(loop, make_task(by_hand=True), lambda f: f, 5)
    weights = sum(w.nbytes for w in make_task().model.parameters())
    limit = weights + int(1.15 * (max(by_hand.peaks) - weights))
    assert limit < 2.6 * weights
    with warnings.catch_warnings(), torch_overlay.applied(memory_limit=limit):
        warnings.filterwarnings("error", "torch_overlay")
        ours = loops.train(loop, make_task(), compiled, 5)
        status = torch_overlay.status()
    assert max(ours.peaks) <= limit, ([p / limit for p in ours.peaks], status)
    assert max(abs(a - b) for a, b in zip(ours.weights, by_hand.weights)) < 1e-6
    assert "adding gradients in place" in status.graphs[-1].reason
    assert ours.flops < by_hand.flops
    return status


def check_accumulated_gradients_are_held_once():
    assert most_compiles(holds_gradients_once(loops.accumulation)) == 2


def check_hooked_gradients_are_given_room():
    def hooked(task, compile):
        for weight in task.layers[-2:].parameters():
            weight.register_hook(lambda gradient: gradient.clamp_(-1, 1))
        return loops.accumulation(task, compile)

    def task(by_hand=False):
        return Task(by_hand, shape=Shape(128, 1, 64, 4, 128), lightly=True)

    holds(hooked, task, most_recomputed=0.8, steps=4, room=0.5)


def check_two_passes():
    """A third plan may be tried, for the second run alone."""
    assert sum(graph.runs for graph in settles(loops.two_passes, 3).graphs) == 2


def check_lengths():
    graphs = holds(loops.lengths).status.graphs
    # The first size, then any size on a frugal plan, small ones, and large ones.
    assert ["default plan" in g.reason for g in graphs] == [False, False, True, False]


def check_nothing_is_recomputed_where_the_default_plan_fits():
    for loop in (loops.whole, loops.blocks, loops.two_passes):
        assert holds(loop, steps=5, room=1.05).recomputed == 0


def check_a_default_plan_that_barely_fits_is_compiled_once():
    """Only its share shows that it fits. Then measuring it shows that too."""
    trial = holds(loops.whole, room=1.2)
    assert (trial.recomputed, most_compiles(trial.status)) == (0, 2)


def check_two_different_graphs_share_the_room():
    def halves(task, compile):
        model = task.model

        def through(blocks, x):
            for block in blocks:
                x = (
                    checkpoint(block, x, use_reentrant=False)
                    if model.by_hand
                    else block(x)
                )
            return x

        first = compile(lambda tokens: through(model.blocks[:4], model.embed(tokens)))
        second = compile(lambda x: model.head(through(model.blocks[4:], x)))
        while True:
            loss_of(second(first(task.tokens())), task.tokens()).backward()
            yield task.update()

    trial = holds(halves)
    further = {each.name[0] for each in trial.status.graphs if "." in each.name}
    assert trial.recomputed > 0 and len(further) == 2


def random_shares():
    choices = random.Random(0)
    shares = [choices.uniform(0.1, 1) for _ in range(22)]
    return itertools.chain(shares, itertools.repeat(1))


def check_many_lengths_are_traced_twice_and_get_at_most_four_plans():
    choices, traces = random.Random(1), []
    shares = [choices.uniform(0.1, 1) for _ in range(200)]

    def uncompiled(task, compile):
        traces.clear()
        for share in itertools.chain(shares, itertools.repeat(1)):
            task.loss(task.model, share).backward()
            traces.append(counters["stats"]["unique_graphs"])
            yield task.update()
            if len(traces) == len(shares):
                short = observe(lambda: task.loss(task.model, 0.2).backward())
                recomputed.append(short[1])
                task.optimizer.zero_grad()

    recomputed = []
    trial = holds(uncompiled, large_vocabulary, 0.8, steps=200, compile=BACKEND)
    assert traces[-1] - traces[0] == 2 and 2 <= most_compiles(trial.status) <= 4
    eager, by_hand, ours = recomputed
    assert eager == ours < by_hand


def check_logits_that_are_kept_until_the_next_forward():
    def kept(task, compile):
        model = compile(task.model)
        for share in random_shares():
            tokens = task.tokens(share)
            logits = model(tokens)
            loss = loss_of(logits, tokens)
            task.optimizer.zero_grad()
            loss.backward()
            yield task.optimizer.step()

    holds(kept, large_vocabulary, 0.8, steps=24)


def check_our_compiles_never_reach_the_recompile_limit():
    def growing(task, compile):
        model = compile(task.model)
        shares = [share / 8 for share in (2, 3, 3, 3, 5, 5, 6, 6, 8)]
        for share in itertools.chain(shares, itertools.repeat(1)):
            task.loss(model, share).backward()
            yield task.update()

    # The script itself needs two: one for its first size, and one for any.
    with torch._dynamo.config.patch(cache_size_limit=2):
        graphs = holds(growing, steps=11).status.graphs
    assert len(graphs) > 3


def check_batches_of_equal_volume_and_changing_shape():
    def token_budget(task, compile):
        model = compile(task.model)
        for rows in itertools.cycle([8, 32, 2, 16]):
            tokens = task.tokens().view(rows, -1).clone()
            model(tokens, tokens.clone()).backward()
            yield task.update()

    assert len(holds(token_budget, steps=12).status.graphs) <= 4


def check_retain_graph():
    def twice(task, compile):
        model = compile(task.model)
        while True:
            loss = task.loss(model)
            loss.backward(retain_graph=True)
            loss.backward()
            yield task.update()

    def always(task, compile):
        """The last step's graph is still held during the next forward."""
        model = compile(task.model)
        while True:
            loss = task.loss(model)
            loss.backward(retain_graph=True)
            yield task.update()

    for loop, most in ((twice, 2), (always, 3)):
        assert most_compiles(holds(loop, most_recomputed=0.8).status) <= most


def check_evaluation_between_steps():
    def evaluating(task, compile):
        model = compile(task.model)
        for step in itertools.count():
            task.loss(model).backward()
            task.update()
            if step % 2:
                with torch.no_grad():
                    task.loss(model)
            if step == 3:
                task.loss(model)  # as if no_grad() had been forgotten
            yield

    assert most_compiles(holds(evaluating).status) == 2


def check_a_step_that_is_compiled_with_its_backward_and_optimizer():
    def all_in_one(task, compile):
        task.optimizer = torch.optim.SGD(task.model.parameters(), 1e-3, momentum=0.9)

        @compile
        def step(tokens, targets):
            task.model(tokens, targets).backward()
            task.update()

        while True:
            yield step(task.tokens(), task.tokens())

    holds(all_in_one)


def check_what_begins_only_after_the_plans_have_settled():
    def accumulating_late(task, compile):
        model = compile(task.model)
        for step in itertools.count():
            for _ in range(1 if step < 5 else 2):
                task.loss(model).backward()
            yield task.update()

    def keeping_an_average_late(task, compile):
        kept = []
        for step, _ in enumerate(loops.whole(task, compile)):
            if step == 4:
                kept.append(torch.ones(2**18))
            yield

    for loop in (accumulating_late, keeping_an_average_late):
        holds(loop, most_recomputed=0.8)


def check_two_models_that_take_turns():
    def adversaries(task, compile):
        critic = Model(2, task.shape, task.model.by_hand)
        other = torch.optim.Adam(critic.parameters(), 1e-4, eps=1e-4)
        hidden = compile(task.model.hidden)
        score = compile(lambda x: critic.blocks[1](critic.blocks[0](x)).square().mean())
        while True:
            made = hidden(task.tokens())
            score(made.detach()).backward()
            other.step()
            (-score(made)).backward()
            del made
            other.zero_grad()
            yield task.update()

    holds(adversaries, most_recomputed=0.85)


def check_the_users_own_checkpoints():
    def around_compiled_blocks(task, compile):
        task.model.by_hand = True
        return loops.blocks(task, compile)

    def reentrant(task, compile):
        task.model.reentrant = True
        return around_compiled_blocks(task, compile)

    def inside_the_graph(task, compile):
        task.model.by_hand = True
        return loops.whole(task, compile)

    for loop in (around_compiled_blocks, reentrant, inside_the_graph):
        eager = loops.train(loop, Task(), lambda f: f, 3)
        limit = int(1.2 * max(eager.peaks))
        with (
            warnings.catch_warnings(record=True) as caught,
            torch_overlay.applied(memory_limit=limit),
        ):
            warnings.simplefilter("always")
            ours = loops.train(loop, Task(), compiled, 6)
            status = torch_overlay.status()
        assert max(ours.peaks) <= limit
        # Checkpoints within a graph are that graph's, and others run again as written.
        assert status.work.recomputed if status.work else loop is reentrant
        assert ours.flops <= eager.flops * 1.001
        assert not [w for w in caught if "torch_overlay" in str(w.message)]


def compiled(function):
    return torch.compile(function, backend=BACKEND)


def check_a_limit_below_the_logits_is_met_from_the_first_step():
    def task(by_hand=False):
        return Task(by_hand, vocabulary=2048)

    for loop in (loops.whole, loops.lengths):
        trial = holds(loop, task, most_recomputed=1, room=-2.5)
        assert trial.limit < 0.55 * trial.by_hand_peak
        assert "runs in tiles" in trial.status.graphs[-1].tiling
    trial = holds(loops.whole, task, steps=4, room=1.1)
    assert (trial.recomputed, trial.status.graphs[-1].tiling) == (0, "")


def check_a_head_that_tiles_leaves_the_room_to_the_layers():
    def apart(task, compile):
        hidden = compile(task.model.hidden)
        loss = compile(lambda x, targets: loss_of(task.model.head(x), targets))
        while True:
            loss(hidden(task.tokens()), task.tokens()).backward()
            yield task.update()

    trial = holds(apart, lambda by_hand=False: Task(by_hand, 2048), steps=5, room=-2)
    assert trial.recomputed == 0


def check_a_script_with_no_optimizer():
    def by_hand(task, compile):
        model, task.optimizer = compile(task.model), None
        while True:
            task.loss(model).backward()
            for weight in task.model.parameters():
                weight.data -= 1e-3 * weight.grad
                weight.grad.zero_()
            yield

    settles(by_hand)


def check_both_limits_hold():
    trial = holds(loops.whole, most_recomputed=1, room=2, peak_limit="4MiB")
    assert max(trial.peaks) - trial.status.step.resting <= 1.01 * 4 * 2**20
    assert trial.recomputed > 0


def check_a_limit_out_of_reach_warns_with_each_higher_peak():
    with (
        warnings.catch_warnings(record=True) as caught,
        torch_overlay.applied(memory_limit="896KiB"),
    ):
        warnings.simplefilter("always")
        peaks = loops.train(loops.whole, Task(), compiled, 8).peaks
        status = torch_overlay.status()
    message, again = (
        str(w.message) for w in caught if "torch_overlay" in str(w.message)
    )
    assert f"({peaks[0]} bytes)" in message and "896.00 KiB" in message, message
    assert f"({peaks[1]} bytes)" in again  # with the optimizer's state
    assert (
        re.search(r"graph 0/0\S* \(1 run\)", message)
        and "Try a smaller batch" in message
    )
    assert peaks[-1] <= peaks[1] == status.step.peak
    assert most_compiles(status) == 2


def check_a_kernel_that_takes_more_than_predicted_is_corrected():
    """A GPU's kernels may differ from the rules in this way."""

    @torch.library.custom_op("counted::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        return x + torch.zeros(2**19)[0]

    hungry.register_fake(torch.empty_like)
    hungry.register_autograd(lambda context, gradient: gradient)

    def loop(task, compile):
        model = task.model
        loss = compile(lambda t: loss_of(model.head(hungry(model.hidden(t))), t))
        while True:
            loss(task.tokens()).backward()
            yield task.update()

    # With its MLPs in tiles, the frugal plan would show all of the surprise at once.
    untiled = mock.patch(
        "torch_overlay._graphs.policy.variants.mlps_in", lambda joint: []
    )
    # Its time depends on the machine, and would change the plans.
    untimed = mock.patch(
        "torch_overlay._graphs.rewrites.custom_costs._timed", lambda *_: 0
    )
    with warnings.catch_warnings(), untiled, untimed:
        warnings.simplefilter("ignore")
        trial = loops.trial(loop, Task, BACKEND)
    assert trial.peaks[-1] <= trial.limit
    assert trial.recomputed < 0.6
    # Inductor's plan leaves room enough for the surprise.
    if BACKEND != "inductor":
        assert trial.limit < 1.01 * max(trial.peaks)
        assert len(trial.status.graphs) == 3


def check_the_peak_planner_at_budget_0_is_no_higher_than_stock():
    def listed(task, compile):
        """No module holds these, so their runs have to be counted."""
        blocks = [compile(block) for block in task.layers]
        while True:
            x = task.model.embed(task.tokens())
            for block in blocks:
                x = block(x)
            x.sum().backward()
            del x
            yield task.update()

    for loop, first in [(loops.blocks, 0), (listed, 1)]:
        with config.patch(activation_memory_budget=0):
            stock = loops.train(loop, Task(layers=12), compiled, 3).peaks
            torch.compiler.reset()
            with torch_overlay.applied(planner="peak"):
                ours = loops.train(loop, Task(layers=12), compiled, 3).peaks
                assert "of 12 runs" in torch_overlay.status().graphs[-1].reason
        assert all(a <= 1.01 * b for a, b in zip(ours[first:], stock[first:])), (
            ours,
            stock,
        )


if __name__ == "__main__":
    out, BACKEND, *names = sys.argv[1:]
    torch.set_num_threads(1)
    outcomes = {}
    gc.collect()
    gc.freeze()  # or each census would go through all that is imported
    for name in names:
        torch.compiler.reset()
        start_afresh()
        try:
            outcomes[name] = globals()[name]()
        except Exception:
            outcomes[name] = traceback.format_exc()
        torch_overlay.revert()
    Path(out).write_text(json.dumps(outcomes))
