"""Choosing cuts, against brute force and as graphs grow."""

import itertools
import math
import sys

from hypothesis import given, strategies as st
from test_planner import planner_for, random_step, seeded

from torch_overlay._graphs.planner.cuts import Segments
from torch_overlay._graphs.planner.op_graph import Op, OpGraph
from torch_overlay._graphs.planner.range_minimum import RangeMinimum
from torch_overlay._graphs.planner.sweeps import plan_for_budget


@seeded
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8), st.integers(-9, 9))))
def test_the_range_minimum_matches_a_list(changes):
    tree, numbers = RangeMinimum(9), [math.inf] * 9
    for is_put, slot, number in [(True, 0, 0), *changes]:
        if is_put:
            tree.put(slot, number)
            numbers[slot] = number
        else:
            tree.add_before(slot, number)
            numbers[:slot] = [each + number for each in numbers[:slot]]
        least = min(numbers)
        assert tree.least() == (least, 8 - numbers[::-1].index(least))


@seeded
@given(st.integers(0, 10**6), st.integers(0, 150))
def test_the_cuts_within_a_level_are_the_fewest_bytes(seed, level):
    graph = random_step(seed, 20)
    segments = Segments(graph)
    cuts = segments.cuts

    def size(chosen):
        return sum(graph.sizes[tensor] for tensor in cuts.tensors(chosen))

    def fits(chosen):
        ends = [0, *chosen, len(cuts) - 1]
        return all(
            max(segments._highest[start + 1 : stop + 1])
            <= level + segments._before[start] - size(chosen[:index])
            for index, (start, stop) in enumerate(itertools.pairwise(ends))
        )

    inner = range(1, len(cuts) - 1)
    subsets = (s for n in range(len(cuts)) for s in itertools.combinations(inner, n))
    best = min(map(size, filter(fits, subsets)), default=None)
    found = segments.within(level)
    assert best == (None if found is None else sum(graph.sizes[t] for t in found))


def stacked_rnn(steps):
    """Each step is a matmul and a tanh, and one last op reads every state."""
    ops = []
    for index in range(0, 2 * steps, 2):
        ops.append(Op((index - 1,) if index else (), (index,), True, 10))
        ops.append(Op((index,), (index + 1,), True))
    ops.append(Op(tuple(range(1, 2 * steps, 2)), (len(ops),), True))
    forward = len(ops)
    for state in reversed(range(1, 2 * steps, 2)):
        gradient = (len(ops) - 1,) if len(ops) > forward else ()
        ops.append(Op((*gradient, state), (len(ops),), False))
    return OpGraph(
        sizes=[8] * len(ops),
        ops=ops,
        backward_start=forward,
        outputs=frozenset([forward - 1]),
        gradients=frozenset([len(ops) - 1]),
        backward_effects=frozenset(),
        saveable=frozenset(range(forward)),
        required=frozenset(),
    )


def test_the_work_on_an_unrolled_rnn_grows_about_linearly():
    def lines_run(steps):
        count = itertools.count()

        def trace(*_):
            next(count)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            plan_for_budget(planner_for(stacked_rnn(steps)), 0.3)
        finally:
            sys.settrace(before)
        return next(count)

    assert lines_run(400) < 6 * lines_run(100)
