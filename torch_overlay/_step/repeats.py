"""Counting runs, so that ``planner="peak"`` plans for all of them together."""

from collections.abc import Sequence
from typing import Any

from .._graphs.policy.requests import Repeated, Request
from .._graphs.prediction.footprint import Values
from .._runtime.engine import is_in_backward
from .graphs import CannotAdd, Graph, Run
from .runs import Runs


class RepeatCounter:
    def __init__(self) -> None:
        self._runs, self._most = Runs(), 0
        # A count takes effect between passes, since a checkpoint may rerun a forward.
        self._in_pass: set[Graph] = set()
        self._due: dict[Graph, int] = {}

    def first_request(self, expected_runs: int, trained_bytes: int) -> Request:
        return Repeated(expected_runs)

    def run(self, graph: Graph, sizes: Values, args: Sequence[Any]) -> Any:
        if not is_in_backward():
            self._prepare(graph)
        plan = graph.plans[-1]
        if plan.accepts and not plan.accepts(args):
            plan = graph.plans[0]
        if is_in_backward():
            return plan.function(*args)
        graph.latest[sizes] = plan
        run = Run(self._runs.slot_for(graph), sizes, plan)
        outputs, _ = self._runs.call(run, plan.function, args)
        self._in_pass.add(graph)
        self._most = max(self._most, len(self._runs))
        return outputs

    def _prepare(self, graph: Graph) -> None:
        if self._runs.pass_is_over:
            if self._runs.had_backward:
                self._due |= dict.fromkeys(self._in_pass, self._most)
            self._in_pass, self._most = set(), 0
            self._runs.begin_pass()
        count, request = self._due.pop(graph, 0), graph.requests[-1]
        assert isinstance(request, Repeated)
        if count > request.runs and graph.compile and not graph.is_pinned:
            # With room to spare, so that a changing count compiles rarely.
            graph.requests.append(Repeated(count * min(len(graph.requests), 2)))
            try:
                graph.plans.append(graph.compile(graph.requests[-1]))
            except CannotAdd:
                graph.is_pinned = True
