"""Giving each graph that Dynamo traces a few plans, and the step a choice among them.

Dynamo sees one compile. Further plans come from a copy of its graph, when first wanted.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from .._graphs.policy import setting
from .._graphs.policy.requests import Evaluation, Repeated, Request
from .._graphs.prediction.footprint import Footprint
from .._model.script_graphs import ScriptGraph
from .._report import step as words
from .._state import Compiling, state
from .._step.traced import Plan, Traced
from .._step.training import Training
from . import traced_frame
from .block_graphs import compile_block
from .further_plans import further_plan, plan_from
from .input_names import traced_inputs
from .trace import Trace


def current_training() -> Training | None:
    """Return None unless the options in force follow whole steps."""
    options = state.options
    if options is None or not options.follows_steps:
        return None
    if (training := state.trainings.get(options)) is None:
        training = Training(options, state.warn_once)
    return state.trainings.setdefault(options, training)


def current_request() -> Request:
    compiling = state.compiling.get()
    return None if compiling is None else compiling.request


def keep_footprint(footprint: Footprint | None) -> None:
    if (compiling := state.compiling.get()) is not None:
        compiling.footprint = footprint
        compiling.is_replayed = setting.uses_cuda_graphs()


def compile_graph(
    stock: Callable[..., Any],
    backend: Any,
    module: fx.GraphModule,
    inputs: list[Any],
    **kwargs: Any,
) -> Any:
    """Dynamo calls a backend through this: once, or for each of DDP's pieces."""
    graph = _compiled(stock, backend, module, inputs, **kwargs)
    is_the_scripts = state.block.get() is None and state.weights.limit is not None
    return state.weights.around_a_graph(graph, inputs) if is_the_scripts else graph


def _compiled(
    stock: Callable[..., Any],
    backend: Any,
    module: fx.GraphModule,
    inputs: list[Any],
    **kwargs: Any,
) -> Any:
    training, frame = current_training(), state.frame.get()
    if training is None or frame is None:
        return stock(backend, module, inputs, **kwargs)
    own = functools.partial(stock, backend, **kwargs)
    if state.block.get() is not None:
        return compile_block(own, module, inputs, frame[0])
    devices, (name, code) = traced_frame.devices_of(module), frame
    compile, has_a_limit = functools.partial(own, module, inputs), training.is_on
    if not traced_frame.has_backward(module.graph):
        request = _evaluation(training, devices[0]) if has_a_limit else None
        return plan_from(Compiling(name, request, {}), compile).function
    (owner, runs), trace = traced_frame.like_modules(), Trace(own, module, inputs)
    weights = (each for each in inputs if isinstance(each, torch.nn.Parameter))
    trained = sum(w.numel() * w.itemsize for w in weights if w.requires_grad)
    first, graph = Compiling(name, Repeated(runs), traced_inputs()), None
    if has_a_limit:
        kind = state.regions.kind_of_graphs((code, owner), name, runs)
        graph = ScriptGraph(training, kind, devices[0], inputs)
        first.request = graph.first_request(trained)
        first.may_skip_inductor = _may_skip_inductor(training, first, trace, devices)
    plan = plan_from(first, compile)
    if first.footprint is None:
        return plan.function

    def compile_again(request: Request) -> Plan:
        return further_plan(trace, first, len(traced.requests), request)

    traced = Traced(
        [plan], compile_again, trained, own_limit=training.options.peak_limit
    )
    because = traced_frame.why_pinned(devices, first.is_replayed)
    traced.is_pinned, training.has_graphs = bool(because), True
    if graph is not None:
        graph.note_compile(because)
    run = training.counter.run if graph is None else graph.run
    return _dispatcher(training, traced, trace, run)


def skip_inductor(
    stock: Callable[..., Any], module: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run a first plan with ``aot_eager``: it serves only until a step is measured."""
    compiling = state.compiling.get()
    if compiling is None or not compiling.may_skip_inductor:
        return stock(module, inputs, *args, **kwargs)
    compiling.may_skip_inductor = False
    if args or any(v for k, v in kwargs.items() if k != "compile_region_name"):
        return stock(module, inputs, *args, **kwargs)
    compiling.skips_inductor = True
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


def note_recompile_limit(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    verdict, options = stock(*args, **kwargs), state.options
    if verdict[0] and options and options.memory_limit and not state.block.get():
        state.warn_once(words.PAST_RECOMPILE_LIMIT)
    return verdict


def _may_skip_inductor(
    training: Training, first: Compiling, trace: Trace, devices: list[torch.device]
) -> bool:
    """Say whether the first plan is short-lived and needs nothing of Inductor's.

    With dynamic sizes it stays in use, and Dynamo needs Inductor's guards.
    """
    return not (
        first.request is None
        or training.options.peak_limit
        or trace.is_dynamic
        or TracingContext.get().fakify_first_call  # DDP needs the pieces' true strides
        or torch._inductor.config.triton.cudagraphs
        or traced_frame.why_pinned(devices, False)
    )


def _dispatcher(
    training: Training, traced: Traced, trace: Trace, run: Callable[..., Any]
) -> Callable[..., Any]:
    sizes_of = trace.size_reader()

    @functools.wraps(traced.plans[0].function)
    def call(*args: Any) -> Any:
        # DDP runs each piece on fake tensors, to compile the next.
        if TracingContext.try_get():
            return traced.plans[0].function(*args)
        if not _is_current(training):
            return _kept_plan(traced, trace, sizes_of(args), args).function(*args)
        outputs = run(traced, sizes_of(args), args)
        training.send_warnings()
        return outputs

    return call


def _kept_plan(traced: Traced, trace: Trace, sizes: Any, args: Sequence[Any]) -> Plan:
    """After ``revert()``, compiled code keeps its plans, but must not stay op by op."""
    plan = traced.latest.get(sizes, traced.plans[0])
    if plan.accepts and not plan.accepts(args):
        plan = traced.plans[0]
    if plan.skips_inductor and torch._C._current_graph_task_id() == -1:
        plan.function, plan.skips_inductor = trace.compile(), False
    return plan


def _evaluation(training: Training, device: torch.device) -> Evaluation:
    """Return a small room, since a graph with no backward is compiled only once."""
    scheduler = training.scheduler(device)
    scheduler.watch.gauge.distrust()
    room = max(
        min(scheduler.watch.limit // 4, scheduler.free() // 2), scheduler.watch.slack, 1
    )
    return Evaluation(2 ** room.bit_length() // 2)


def _is_current(training: Training) -> bool:
    options = state.options
    return options is training.options or (
        options is not None and state.trainings.get(options) is training
    )
