"""Run by test_counted.py under torchrun. Ranks get different batches and limits."""

import functools
import itertools
import json
import sys
import warnings
from pathlib import Path

from benchmarks import loops
from counted_cases import Task
from support import avoid_gloos_deadlock

import torch
import torch.distributed as dist
import torch_overlay
from torch._functorch import config
from torch.distributed import _functional_collectives as collectives
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def steps_of(task, model):
    """Each rank meets its longest batch, and so compiles, at another step."""
    shares = [(0.5, 0.75, 0.75, 1, 0.5), (1, 1, 0.5, 0.5, 0.75)][dist.get_rank()]
    for share in itertools.chain(shares, itertools.repeat(1)):
        task.loss(model, share).backward()
        yield task.update()


def ddp(task, compile):
    return steps_of(task, DistributedDataParallel(compile(task.model)))


def ddp_in_buckets(task, compile):
    """Compiling the wrapper splits the graph, a piece for each bucket."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2**16
    model = DistributedDataParallel(task.model, bucket_cap_mb=0.08)
    model = compile(model)
    while True:
        task.loss(model).backward()
        yield task.update()


def no_sync(task, compile, wraps_compiled=True):
    if wraps_compiled:
        model = replica = DistributedDataParallel(compile(task.model))
    else:
        replica = DistributedDataParallel(task.model, gradient_as_bucket_view=True)
        model = compile(replica)
    torch.manual_seed(dist.get_rank())
    while True:
        with replica.no_sync():
            task.loss(model).backward()
        task.loss(model).backward()
        yield task.update()


def no_sync_in_buckets(task, compile):
    return no_sync(task, compile, wraps_compiled=False)


def fsdp(task, compile):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for block in task.layers:
        block.forward = compile(block.forward)
        fully_shard(block, mesh=mesh)
    fully_shard(task.model, mesh=mesh)
    task.optimizer = torch.optim.AdamW(task.model.parameters(), lr=1e-4, eps=1e-4)
    return steps_of(task, task.model)


def collective_in_the_graph(task, compile):
    def loss(tokens, targets):
        hidden = task.model.hidden(tokens)
        mean = hidden.detach().abs().mean((0, 1))
        scale = collectives.all_reduce(mean, "sum", dist.group.WORLD)
        return task.model.head(hidden * scale).square().mean()

    return steps_of(task, compile(loss))


def agreeing_on_plans(task, compile):
    with config.patch(_sync_decision_cross_ranks=True):
        model = compile(task.model)
        while True:
            task.loss(model).backward()
            yield task.update()


def tiled_ddp(task, compile):
    return ddp(task, compile)


def tiled_fsdp(task, compile):
    task.model.forward = compile(task.model.forward)
    fully_shard(task.model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    task.optimizer = torch.optim.AdamW(task.model.parameters(), lr=1e-4, eps=1e-4)
    return steps_of(task, task.model)


LOOPS = [
    ddp,
    ddp_in_buckets,
    collective_in_the_graph,
    tiled_ddp,
    no_sync,
    no_sync_in_buckets,
]
if hasattr(torch.cpu.Stream, "record_event"):
    LOOPS += [fsdp, tiled_fsdp]
if hasattr(config, "_sync_decision_cross_ranks"):
    avoid_gloos_deadlock()
    LOOPS.append(agreeing_on_plans)

if __name__ == "__main__":
    out, backend, *names = sys.argv[1:]
    dist.init_process_group("gloo")
    found = {}
    for loop in (each for each in LOOPS if each.__name__ in names):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            task, rooms = Task, [0.3, 0.8]
            if loop.__name__.startswith("tiled"):
                task, rooms = (
                    functools.partial(Task, vocabulary=2048, layers=2),
                    [-6, 1.3],
                )
            # Under FSDP a short batch's bound is too low, which takes passes to show.
            steps = 11 if "fsdp" in loop.__name__ else 8
            trial = loops.trial(loop, task, backend, steps, rooms[dist.get_rank()])
        torch_overlay.revert()
        found[loop.__name__] = {
            "peaks": [peak / trial.limit for peak in trial.peaks],
            "measured": trial.status.step.peak / max(trial.peaks),
            "recomputed": trial.recomputed,
            "error": trial.error,
            "tiling": trial.status.graphs[-1].tiling,
            "reasons": [graph.reason for graph in trial.status.graphs],
            "warnings": [str(w.message) for w in caught if "overlay" in str(w.message)],
        }
    Path(out, f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
