"""Plans spend their room on what takes longest to run again."""

import pytest

import torch
import torch.nn.functional as F
from torch_overlay._graphs.costs.model import CostModel
from torch_overlay._graphs.planner.liveness import simulate
from torch_overlay._graphs.policy.peak import PeakPlanning
from torch_overlay._graphs.rules.constraints import find_constraints
from torch_overlay._sizing.explain import tracing
from torch_overlay.solver import dp_knapsack_sliding_hirschberg


def planning_of(function, *shapes, backend="aot_eager", dtype=None, **costs):
    def plan(stock, joint):
        constraints, model = find_constraints(joint, True), CostModel(**costs)
        return PeakPlanning(
            joint, constraints, model, stock, dp_knapsack_sliding_hirschberg
        )

    inputs = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return tracing.study(function, inputs, {}, plan, tracing.Traced(backend=backend))


def times(*arguments, **settings):
    reader = planning_of(*arguments, **settings).reader
    ops = (op for op in reader.graph.ops if op.in_forward and op.makes)
    made = ((reader.origins.get(op.makes[0]), op.time) for op in ops)
    return {origin[0].name: time for origin, time in made if origin}


def rebuilt(planning, plan):
    ops, origins = planning.reader.graph.ops, planning.reader.origins
    rerun = (ops[i] for i in plan.backward if ops[i].in_forward and ops[i].time)
    return [origins[op.makes[0]][0].name.split("_")[0] for op in rerun]


def test_a_cheap_op_is_valued_by_the_bytes_that_it_moves():
    def function(x, row):
        return (x.sin() * x).sum() + (x[:32] * row).exp().sum()

    found = times(function, (64, 64), (64,))
    assert found["mul"] == 1.5 * found["sin"] == 3 * found["exp"]
    assert found["mul_1"] == pytest.approx(found["exp"], rel=0.02)


def test_a_lookup_does_not_read_its_whole_table():
    def function(table):
        return F.embedding(torch.arange(8), table).sin().sum()

    found = times(function, (4096, 64))
    assert found["embedding"] == pytest.approx(found["sin"], rel=0.02)


def test_what_inductor_fuses_takes_no_time_of_its_own():
    def function(x, weight):
        return ((x * 2).add(1).relu() @ weight).sum()

    shapes = (64, 64), (64, 64)
    apart = times(function, *shapes)
    fused = times(function, *shapes, backend="inductor", inductor=True)
    assert (fused["mul"], fused["add"], fused["relu"]) == (0, 0, apart["relu"])


def test_moving_bytes_weighs_more_on_a_gpu_and_most_in_half_precision():
    def share(**settings):
        found = times(lambda x, w: (x @ w).sin().sum(), *[(2048, 2048)] * 2, **settings)
        return found["sin"] / found["mm"]

    half = share(cpu_stands_for_gpu=True, dtype=torch.bfloat16)
    assert share() < share(cpu_stands_for_gpu=True) < half < 1


def test_long_causal_attention_takes_about_half_the_time():
    def time(is_causal):
        def attend(x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=is_causal).sum()

        return max(times(attend, (1, 1, 8192, 64)).values())

    assert time(True) / time(False) == pytest.approx(0.5, abs=0.05)


def gated(x, *weights):
    for weight in weights:
        y = x @ weight
        x = y.sin() * y.cos()
    return x.sum()


def test_room_that_spares_no_matmul_still_saves_time():
    planning = planning_of(gated, (512, 64), *[(64, 64)] * 6)
    planner = planning.planner
    limits = range(planner.lowest.peak, planner.default.peak, 512 * 64 * 4)
    cheap = [plan.time for plan in map(planner.within, limits) if not plan.cost]
    assert cheap == sorted(cheap, reverse=True) and cheap[-1] < cheap[0]


def test_a_narrow_matmul_is_rerun_before_a_slow_cheap_op():
    """As in an adapter, whose second matmul does little but write."""

    def adapted(x, *weights):
        for down, up in zip(weights[::2], weights[1::2]):
            chain = x.add(1).mul(2).add(1).mul(2).add(1).mul(2).add(1)
            x = chain * (x[:, :2] @ down @ up)
        return x.sum()

    planning = planning_of(adapted, (1024, 64), *[(2, 2), (2, 64)] * 6)
    planner = planning.planner
    limits = range(planner.lowest.peak, planner.default.peak, 1024 * 64 * 4)
    reruns = [rebuilt(planning, planner.within(limit)) for limit in limits]
    assert any(each.count("mm") > each.count("mul") / 3 + 1 for each in reruns)


def test_the_users_estimates_share_out_the_costly_ops_time():
    def function(x, narrow, wide):
        return (x @ narrow).sin().sum() + (x @ wide).sin().sum()

    shapes = (64, 64), (64, 64), (64, 256)
    own, alike = (
        times(function, *shapes),
        times(function, *shapes, estimator=lambda _: 1e-3),
    )
    assert alike["mm"] == alike["mm_1"] == pytest.approx((own["mm"] + own["mm_1"]) / 2)
    assert alike["sin"] == own["sin"]


def test_a_plans_time_is_that_of_the_ops_that_it_reruns():
    graph = planning_of(gated, (512, 64), (64, 64)).reader.graph
    needless = sum(op.time for op in graph.ops if op.in_forward)
    assert simulate(graph, graph.read_by_backward).time == 0
    assert 0 < simulate(graph, set()).time < needless
