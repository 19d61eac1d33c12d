"""The controller, with plans that only take memory. Nothing here is compiled."""

import logging
import random

import pytest
import sympy
from support import live_bytes

import torch
from torch_overlay._cli.probe import observe
from torch_overlay._graphs.policy.requests import Frugal, Share
from torch_overlay._graphs.prediction.footprint import Footprint
from torch_overlay._graphs.prediction.profile import Profile
from torch_overlay._measure.monitor import Monitor
from torch_overlay._step.controller import Controller, State
from torch_overlay._step.graphs import CannotAdd, Graph, Plan


CPU, ROWS = torch.device("cpu"), sympy.Symbol("rows")
# A layer makes this many tensors of a KiB for each row. A plan saves some of them.
TENSORS, KIB, MOST_ROWS = 8, 1024, 100
RUN = MOST_ROWS * KIB


class Layer(torch.autograd.Function):
    metadata = None

    @staticmethod
    def forward(context, x, rows, saved, fail):
        made = [torch.empty(rows * KIB, dtype=torch.uint8) for _ in range(TENSORS)]
        fail()
        context.save_for_backward(*made[:saved])
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        saved = context.saved_tensors
        remade = [torch.empty_like(saved[0]) for _ in range(TENSORS - len(saved))]
        del remade
        return gradient, None, None, None


class MadeUpLayers:
    """``room`` is in tensors of the largest batch."""

    def __init__(self, room, layers=4):
        self.weight = torch.ones(1, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weight], 0, momentum=0.9)
        self.layers, self.room, self.errors = layers, int(room * RUN), []
        self.controller = Controller(Monitor(CPU, live_bytes() + self.room))
        self.monitor, request = self.controller.monitor, Frugal(layers, 0)
        self.graph = Graph(
            CPU, "layer", layers, [self.plan(request)], self.plan, [request]
        )

    def plan(self, request):
        saved = TENSORS if request is None else 1
        if isinstance(request, Share):
            size = dict(request.sizes)[ROWS] * KIB
            own = {"forward": TENSORS, "backward": TENSORS, "between": 0}
            bounds = (
                (room.bytes // size - own[room.phase]) // room.copies
                for room in request.rooms
                if room.copies
            )
            saved = max(min(TENSORS, *bounds), 1)
        line, held = ((0, TENSORS * RUN),), saved * KIB * ROWS
        footprint = Footprint(
            saved == TENSORS,
            False,
            False,
            (held, TENSORS * KIB * ROWS, 0, 0, held, KIB * ROWS),
            {ROWS: MOST_ROWS},
            Profile(line, line, 0, TENSORS - saved, TENSORS),
        )

        def function(x, rows):
            self.saved.append(saved)
            return [Layer.apply(x, rows, saved, self.fail)]

        return Plan(f"saves {saved}", request, footprint, function)

    def fail(self):
        if self.errors and len(self.saved) == self.layers:
            raise self.errors.pop()

    def forward(self, rows=MOST_ROWS):
        x, self.saved = self.weight, []
        for _ in range(self.layers):
            (x,) = self.controller.run(self.graph, ((ROWS, rows),), (x, rows))
        return x

    def step(self, rows=MOST_ROWS):
        """Return how many tensors each layer saved."""
        self.forward(rows).backward()
        self.optimizer.step()
        self.monitor.optimizer_stepped(self.optimizer)
        self.optimizer.zero_grad()
        self.monitor.stop()
        return self.saved

    def settle(self):
        return [self.step() for _ in range(5)][-1]


def peak_of(saved, rows=MOST_ROWS):
    return (sum(saved[:-1]) + TENSORS) * rows * KIB


@pytest.fixture
def script():
    script = MadeUpLayers(room=21)
    yield script
    script.monitor.stop()


def test_a_pass_is_frugal_until_one_like_it_is_measured(script):
    states = []
    for _ in range(5):
        states.append((script.step() == [1] * 4, script.controller.state))
    assert states[0] == (True, State.UNKNOWN)
    assert states[-1] == (False, State.PLANNED)
    assert all(is_frugal for is_frugal, state in states if state is not State.PLANNED)


def test_a_settled_pass_fills_the_limit_and_is_not_measured(script):
    saved = script.settle()
    assert 0.9 * script.room < observe(script.step)[0] <= script.room
    loss = script.forward()
    assert script.saved == saved and not script.monitor.is_recording
    loss.backward()


def test_runs_of_one_graph_may_get_different_plans(script):
    script.settle()
    for _ in range(3):
        script.step(20)
    assert script.step(20) == [TENSORS] * 4
    assert len(set(script.step(80))) > 1


@pytest.mark.parametrize("seed", range(4))
def test_random_lengths_stay_within_the_limit_on_four_plans(script, seed):
    choices = random.Random(seed)
    for step in range(100):
        rows = choices.randint(5, MOST_ROWS)
        saved = script.step(rows)
        assert peak_of(saved, rows) <= script.room
        if step > 30 and peak_of([TENSORS] * 4, rows) <= 0.98 * script.room:
            assert saved == [TENSORS] * 4
    assert len(script.graph.plans) <= 4


def test_a_run_that_no_measured_pass_had_is_frugal(script):
    script.settle()
    first = script.forward()
    second = script.forward()
    assert script.saved == [1] * 4 and script.controller.state is State.UNKNOWN
    (first + second).backward()


def test_tensors_that_appear_between_passes_take_their_room(script):
    script.settle()
    kept = torch.empty(6 * RUN, dtype=torch.uint8)
    for _ in range(4):
        assert peak_of(script.step()) + kept.nbytes <= script.room


def test_a_frugal_plans_room_leaves_out_what_is_live_and_what_will_be():
    script = MadeUpLayers(room=160)
    first = script.controller.first_request
    ample = first(4, 0).room
    assert first(4, script.room // 13).room <= ample // 4
    held = torch.empty(script.room * 7 // 8, dtype=torch.uint8)
    script.monitor.gauge.distrust()
    assert first(4, 0).room <= min(ample, held.nbytes) // 4


def test_a_surplus_that_cannot_be_measured_costs_no_plan(script, monkeypatch):
    script.settle()
    plans = list(script.graph.plans)
    monkeypatch.setattr(script.monitor, "start", lambda args: None)
    monkeypatch.setattr(script.monitor, "surplus", lambda expected: 6 * RUN)
    for _ in range(5):
        assert peak_of(script.step()) + 6 * RUN <= script.room
    assert script.graph.plans == plans


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: no memory")],
)
def test_after_running_out_of_memory_a_frugal_pass_is_measured(script, error):
    before = script.settle()
    script.errors.append(type(error)(*error.args))
    with pytest.raises(type(error)):
        script.step()
    loss = script.forward()
    assert script.controller.state is State.STALE
    assert script.saved == [1] * 4 and script.monitor.is_recording
    loss.backward()
    del loss
    assert 4 < sum(script.settle()[:-1]) < sum(before[:-1])
    assert ["ran out of memory" in each for each in script.monitor.warnings] == [True]


def test_an_error_between_two_runs_also_leads_to_a_frugal_pass(script):
    """The loss of an eager head may be what ran out of memory."""
    before = script.settle()
    script.forward()
    assert script.step() == [1] * 4
    assert script.settle() == before and not script.monitor.warnings


def test_a_graph_that_cannot_be_compiled_again_stays_frugal_and_says_why(script):
    def refuse(request):
        refusals.append(request)
        raise CannotAdd("it may not")

    script.graph.compile, refusals = refuse, []
    assert script.settle() == script.settle() == [1] * 4 and len(refusals) == 1
    assert ["since it may not" in each for each in script.monitor.warnings] == [True]


def test_each_decision_is_logged(script, caplog):
    with caplog.at_level(logging.DEBUG, "torch_overlay"):
        script.settle()
    for words in ("UNKNOWN", "measured a peak", "compiling a plan", "plans saves 4"):
        assert words in caplog.text
