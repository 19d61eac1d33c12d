"""Each hook into Inductor, on a model whose peak passes the limit without it."""

import pytest
from benchmarks.probe import Probe
from support import chain, chain_inputs, compiled_step, last_plan

import torch
import torch_overlay
from torch import nn
from torch._functorch import config
from torch_overlay._cli.models import build
from torch_overlay._graphs.inductor import barrier
from torch_overlay._graphs.policy import setting
from torch_overlay._graphs.policy.limits import Limiter
from torch_overlay._measure import allocator


class Branches(nn.Module):
    """Every branch starts from one input, so their recomputation is easy to fuse."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(8))
        self.gains = nn.Parameter(torch.randn(8, 64))

    def forward(self, x):
        branches = zip(self.heads, self.gains)
        return sum(head((x * gain).sin()).square().sum() for head, gain in branches)


def lowest_peak(model, batch):
    torch_overlay.apply(planner="peak")
    with config.patch(activation_memory_budget=0):
        step = Probe(model, batch).measure(torch.compile(model))
    assert step.gradient_error < 1e-5
    assert "default plan" not in last_plan().reason
    return step.peak


@pytest.mark.slow
def test_bursts_of_recomputation_are_not_fused():
    assert lowest_peak(Branches(), [torch.randn(2048, 64)]) <= 5_000_000


@pytest.mark.slow
def test_dead_buffers_are_not_kept_for_reuse():
    assert lowest_peak(*build("llama", 6)) <= 9_000_000


def test_a_marked_graph_has_a_cache_key_of_its_own():
    from torch._inductor.codecache import compiled_fx_graph_hash

    def key(module):
        return compiled_fx_graph_hash(module, [], {}, [])[0]

    module = torch.fx.symbolic_trace(lambda x: x + 1)
    stock = key(module)
    torch_overlay.apply(peak_limit="1G")
    assert key(module) == stock
    barrier.protect(module)
    assert key(module) != stock


def test_a_dry_run_leaves_the_joint_graph_as_it_was(monkeypatch):
    dry_run, changed = Limiter.dry_run, []

    def watched(limiter, joint, *arguments):
        def metadata():
            return [{k: id(v) for k, v in n.meta.items()} for n in joint.graph.nodes]

        before = metadata()
        peak = dry_run(limiter, joint, *arguments)
        changed.append(metadata() != before)
        return peak

    monkeypatch.setattr(Limiter, "dry_run", watched)
    torch_overlay.apply(planner="peak")
    compiled_step(chain, chain_inputs(3), 0, "inductor", enable_autograd_cache=False)
    assert changed == [False]


@pytest.mark.filterwarnings("ignore:torch_overlay")
def test_a_plan_under_cuda_graphs_counts_the_workspace_of_cublas(monkeypatch):
    def predicted(is_recorded):
        monkeypatch.setattr(setting, "uses_cuda_graphs", lambda: is_recorded)
        with torch_overlay.applied(peak_limit=1):
            inputs = chain_inputs(2)
            compiled_step(chain, inputs, 1, "inductor", enable_autograd_cache=False)
            return torch_overlay.status().graphs[-1].predicted_peak

    monkeypatch.setattr(allocator, "workspace_bytes", lambda _: 2**15)
    assert predicted(True) - predicted(False) == 2**15
