"""Run by test_ranks.py under torchrun. Writes what each scenario found, per rank."""

import copy
import json
import sys
from pathlib import Path

from support import avoid_gloos_deadlock

import torch
import torch.distributed as dist
import torch_overlay
from torch._functorch import config
from torch.distributed import _functional_collectives as collectives
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_overlay._cli.models import build


def recording_backend(plans):
    """aot_eager, listing the names of each forward graph's outputs."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def forward(module, inputs):
        plans.append(str(module.graph.find_nodes(op="output")[0].args))
        return boxed_nop(module, inputs)

    return aot_autograd(
        fw_compiler=forward,
        bw_compiler=boxed_nop,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )


def relative_error(actual, expected):
    return max(
        ((a - e).abs().max() / e.abs().max()).item() for a, e in zip(actual, expected)
    )


def data_parallel(wrap, backend):
    model, batch = build("llama", 3)
    reference = copy.deepcopy(model)
    reference(*batch).backward()
    wrapped = wrap(model, backend)
    wrapped(*(part.chunk(2)[dist.get_rank()] for part in batch)).backward()
    gradients = [w.grad for w in model.parameters()]
    whole = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]
    return relative_error(whole, [w.grad for w in reference.parameters()])


def ddp(model, backend):
    return torch.compile(DistributedDataParallel(model), backend=backend)


def fsdp(model, backend):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for block in model.blocks:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_collective(backend, rows, budget, **settings):
    """Returns the error in Euler's identity, which needs the same draws both ways."""

    def loss(x, weights):
        scale = collectives.all_reduce(
            x.detach().abs().mean(0), "sum", dist.group.WORLD
        )
        for weight in weights:
            x = torch.dropout(x @ weight, 0.2, True).relu()
        return (x * scale).sum()

    torch.manual_seed(0)
    widths = [16, 48, 16, 32, 16, 64, 16]
    weights = [
        torch.randn(shape, requires_grad=True) for shape in zip(widths, widths[1:])
    ]
    with config.patch(activation_memory_budget=budget, **settings):
        result = torch.compile(loss, backend=backend, dynamic=True)(
            torch.randn(rows, 16), weights
        )
    with torch.profiler.profile() as profiler:
        result.backward()
    assert not [event for event in profiler.events() if "all_reduce" in event.name]
    return abs(((weights[0] * weights[0].grad).sum() / result).item() - 1)


SCENARIOS = {
    "ddp": lambda backend: data_parallel(ddp, backend),
    "collective": lambda backend: with_collective(backend, 512, 0),
}
# Before this method, FSDP2 does not run on the CPU.
if hasattr(torch.cpu.Stream, "record_event"):
    SCENARIOS["fsdp"] = lambda backend: data_parallel(fsdp, backend)
if hasattr(config, "_sync_decision_cross_ranks"):
    avoid_gloos_deadlock()
    SCENARIOS["sync"] = lambda backend: with_collective(
        backend, [20, 4096][dist.get_rank()], 0.4, _sync_decision_cross_ranks=True
    )

if __name__ == "__main__":
    dist.init_process_group("gloo")
    config.activation_memory_budget = 0.2
    found = {"hash": hash("seed")}
    for name, scenario in SCENARIOS.items():
        torch.compiler.reset()
        plans, before = [], torch_overlay.status()
        error = scenario(recording_backend(plans))
        after = torch_overlay.status()
        found[name] = {
            "error": error,
            "plans": plans,
            "graphs": len(after.graphs) - len(before.graphs),
            "solver_calls": after.solver_calls - before.solver_calls,
        }
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
