# Owner(s): ["module: functorch"]
import importlib
import itertools
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch.profiler import profile
from torch.testing._internal.common_utils import run_tests, TestCase


ROWS, WIDTH, LAYERS = 1024, 16, 12
LIMIT = 14 * ROWS * WIDTH * 4  # eager holds two such activations for each layer


def planning(name):
    package = "torch._functorch._activation_checkpointing.planning"
    return importlib.import_module(f"{package}.{name}")


def chain(x, *weights):
    for weight in weights:
        x = (x @ weight).cos()
    return x.sum()


def chain_inputs(rows=ROWS, layers=LAYERS):
    torch.manual_seed(0)
    weights = (torch.randn(WIDTH, WIDTH) / 4 for _ in range(layers))
    return torch.randn(rows, WIDTH), *(w.requires_grad_() for w in weights)


def run(compiled, inputs):
    """Return the allocator's peak over a step, and the gradients."""
    torch.autograd.grad(compiled(*inputs), inputs[1:])
    with profile(profile_memory=True) as profiler:
        gradients = torch.autograd.grad(compiled(*inputs), inputs[1:])
    events = profiler.profiler.kineto_results.events()
    events.sort(key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes)), gradients


def study(analyse, function, inputs, backend="aot_eager"):
    """Return what ``analyse`` makes of the joint graph, and the compiled function."""
    stock, found = partitioners.choose_saved_values_set, []

    def choose(graph, node_info, memory_budget):
        saved = stock(graph, node_info, memory_budget)
        joint = planning("graph.joint").JointGraph(graph, node_info, 1)
        with mock.patch.object(partitioners, "choose_saved_values_set", stock):
            found.append(analyse(joint, saved))
        return saved

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend)
    with (
        config.patch(enable_autograd_cache=False),
        mock.patch.object(partitioners, "choose_saved_values_set", choose),
    ):
        compiled(*inputs)
    return found[0], compiled


def op_chain(length):
    """Op i makes tensor i, of one byte. Each op of the backward reads one of those."""
    module = planning("planner.op_graph")
    ops = [module.Op((i - 1,)[:i], (i,), True, cost=1, time=1) for i in range(length)]
    for index in reversed(range(length)):
        gradient = (len(ops) - 1,) if len(ops) > length else ()
        ops.append(module.Op((*gradient, index), (len(ops),), False))
    return module.OpGraph(
        sizes=[1] * len(ops),
        ops=ops,
        backward_start=length,
        outputs=frozenset(),
        gradients=frozenset([len(ops) - 1]),
        backward_effects=frozenset(),
        saveable=frozenset(range(length)),
        required=frozenset(),
    )


class TestPeakLimit(TestCase):
    def test_simulator_finds_that_saving_nothing_lowers_nothing(self):
        simulate, graph = planning("planner.liveness").simulate, op_chain(4)
        everything = simulate(graph, {0, 1, 2, 3})
        self.assertEqual(everything.memory, [1, 2, 3, 4, 5, 5, 4, 3])
        self.assertEqual(everything.cost, 0)
        nothing = simulate(graph, set())
        self.assertEqual(nothing.memory, [1, 2, 2, 2, 1, 2, 3, 4, 5, 5, 4, 3])
        self.assertEqual(nothing.cost, 4)

    def test_search_matches_brute_force(self):
        simulate, graph = planning("planner.liveness").simulate, op_chain(9)
        subsets = (itertools.combinations(range(9), n) for n in range(10))
        plans = [simulate(graph, set(each)) for each in itertools.chain(*subsets)]
        planner = planning("planner.search").Planner(
            graph, lambda: set(range(9)), partitioners.dp_knapsack_sliding_hirschberg
        )
        self.assertEqual(planner.lowest.peak, min(plan.peak for plan in plans))
        for limit in range(planner.lowest.peak, 11):
            best = min(plan.time for plan in plans if plan.peak <= limit)
            self.assertLessEqual(planner.within(limit).peak, limit)
            self.assertLessEqual(planner.within(limit).time, best + 1)

    def test_rules_find_draws_and_inputs_that_change(self):
        def loss(x, weight, count):
            y = (x * count) @ weight
            count.add_(1)
            return (y * torch.rand(WIDTH)).sum()

        def constraints(joint, saved):
            found = planning("rules.obligations").find_constraints(joint, True)
            copied = [joint.sizes.shape(n.meta["val"]) for n in found.inputs.copied]
            return [node.target for node in found.records], [1] in copied

        inputs = *chain_inputs(layers=1), torch.ones(1)
        function = torch.ops.aten.rand.default
        self.assertEqual(study(constraints, loss, inputs)[0], ([function], True))

    def test_reader_predicts_the_allocators_peak(self):
        def peak(joint, saved):
            constraints = planning("rules.obligations").find_constraints(joint, True)
            costs = planning("costs.model").CostModel()
            reader = planning("reader").GraphReader(joint, constraints, costs)
            simulate = planning("planner.liveness").simulate
            return simulate(reader.graph, reader.tensors_in(saved)).peak

        predicted, compiled = study(peak, chain, inputs := chain_inputs())
        self.assertEqual(predicted, run(compiled, inputs)[0], rtol=0.02, atol=0)

    def test_barrier_keeps_bursts_of_recomputation_apart(self):
        from torch._inductor import metrics
        from torch._inductor.compile_fx import compile_fx_inner
        from torch.fx.experimental.proxy_tensor import make_fx

        def backward(x, weight, tangents_1):
            for wave in (torch.sin, torch.cos, torch.exp):
                tangents_1 = (tangents_1 * (wave(x) @ weight)) @ weight
            return (tangents_1,)

        def kernels(is_protected):
            module = make_fx(backward, tracing_mode="fake")(*inputs)
            last = module.graph.find_nodes(op="placeholder")[-1]
            last.target = "tangents_1"
            if is_protected:
                barrier.protect(module)
            metrics.reset()
            with torch._inductor.config.patch(fx_graph_cache=False):
                result = compile_fx_inner(module, inputs)(list(inputs))
            self.assertEqual(result[0], backward(*inputs)[0], atol=1, rtol=1e-3)
            return metrics.generated_kernel_count

        barrier = planning("inductor.barrier")
        inputs = [torch.randn(64, 8), torch.randn(8, 8), torch.randn(64, 8)]
        self.assertGreater(kernels(True), kernels(False))

    def test_barrier_is_in_the_cache_key(self):
        from torch._inductor.codecache import compiled_fx_graph_hash

        module = torch.fx.symbolic_trace(lambda x: x + 1)
        before = compiled_fx_graph_hash(module, [], {}, [])[0]
        planning("inductor.barrier").protect(module)
        self.assertNotEqual(compiled_fx_graph_hash(module, [], {}, [])[0], before)

    def test_lowering_shows_the_graph_and_compiles_nothing(self):
        from torch._dynamo.backends.common import aot_autograd
        from torch._dynamo.backends.debugging import boxed_nop
        from torch._inductor import metrics

        def buffers(module, inputs):
            lower = planning("inductor.lowering").lower
            values = [n.meta["val"] for n in module.graph.find_nodes(op="placeholder")]
            lower(module, values, None, lambda graph: seen.extend(graph.buffers))
            return boxed_nop(module, inputs)

        seen = []
        metrics.reset()
        backend = aot_autograd(fw_compiler=buffers)
        torch.compile(lambda x: x @ x, backend=backend)(torch.ones(3, 3))
        self.assertEqual([list(each.get_size()) for each in seen], [[3, 3]])
        self.assertEqual(metrics.generated_kernel_count, 0)

    def test_dry_run_predicts_the_allocators_peak(self):
        def peak(joint, saved):
            modules = partitioners._extract_fwd_bwd_modules(
                joint.graph.owning_module, list(saved), [], num_fwd_outputs=1
            )
            for node in (node for half in modules for node in half.graph.nodes):
                node.meta = dict(node.meta)
            phases = planning("inductor.dry_run").lowered_phases(
                joint,
                planning("graph.halves").Halves(*modules, 1),
                planning("costs.model").CostModel(inductor=True),
                planning("planner.surroundings").OtherMemory(),
            )
            return phases.peak

        predicted, compiled = study(peak, chain, inputs := chain_inputs(), "inductor")
        self.assertEqual(predicted, run(compiled, inputs)[0], rtol=0.02, atol=0)

    def test_choice_meets_a_limit_or_says_that_it_cannot(self):
        def peaks(joint, saved):
            plan = planning("entry").plan_for_limit
            solve = partitioners.dp_knapsack_sliding_hirschberg
            with self.assertWarnsRegex(RuntimeWarning, "lowest peak found"):
                lowest = plan(joint, 1, 1, solve).choice
            return lowest, plan(joint, 2**30, 1, solve).choice

        lowest, default = study(peaks, chain, chain_inputs())[0]
        self.assertLess(lowest.peak, 0.7 * default.peak)
        self.assertEqual((lowest.is_default, default.is_default), (False, True))

    def test_limit_holds_with_right_gradients(self):
        inputs = chain_inputs()
        peak, expected = run(chain, inputs)
        self.assertGreater(peak, 1.5 * LIMIT)
        for backend in ("aot_eager", "inductor"):
            torch.compiler.reset()
            with config.patch(activation_memory_peak_limit=LIMIT):
                peak, gradients = run(torch.compile(chain, backend=backend), inputs)
            self.assertLessEqual(peak, LIMIT)
            self.assertEqual(gradients, expected, rtol=1e-3, atol=1e-3)

    def test_limit_holds_as_batches_grow(self):
        torch.compiler.reset()
        compiled = torch.compile(chain, backend="aot_eager", dynamic=True)
        with config.patch(activation_memory_peak_limit=LIMIT):
            for rows in (ROWS // 8, ROWS):
                peak = run(compiled, chain_inputs(rows))[0]
                self.assertLessEqual(peak, LIMIT)

    def test_limit_keeps_random_draws(self):
        def noisy(x, *weights):
            for weight in weights:
                x = torch.nn.functional.dropout(x @ weight, 0.2)
            return x.square().sum()

        torch.compiler.reset()
        inputs = chain_inputs()
        with config.patch(activation_memory_peak_limit=LIMIT):
            value = torch.compile(noisy, backend="aot_eager")(*inputs)
        for weight, gradient in zip(inputs[1:], torch.autograd.grad(value, inputs[1:])):
            self.assertEqual((weight * gradient).sum(), 2 * value, rtol=1e-3, atol=0)

    def test_limit_keeps_a_clone_of_an_input_that_changes(self):
        def loss(queue, weight):
            return (weight @ queue.clone()).sin().sum()

        torch.compiler.reset()
        queue, weight = torch.randn(WIDTH, 2048), chain_inputs()[1]
        expected = torch.autograd.grad(loss(queue, weight), weight)
        with config.patch(activation_memory_peak_limit=LIMIT):
            value = torch.compile(loss)(queue, weight)
        queue.data.zero_()
        actual = torch.autograd.grad(value, weight)
        self.assertEqual(actual, expected, rtol=1e-3, atol=1e-2)

    def test_limit_is_off_by_default_and_in_the_cache_key(self):
        self.assertIsNone(config.activation_memory_peak_limit)
        inputs, peaks = chain_inputs(), []
        for limit in (2**30, LIMIT):
            torch.compiler.reset()
            with config.patch(
                activation_memory_peak_limit=limit, enable_autograd_cache=True
            ):
                peaks.append(run(torch.compile(chain), inputs)[0])
        self.assertGreater(peaks[0], LIMIT)
        self.assertLessEqual(peaks[1], LIMIT)

    def test_limit_must_be_a_number_of_bytes(self):
        for limit in (0, 0.5, -1, "1GiB", True):
            torch.compiler.reset()
            with (
                config.patch(activation_memory_peak_limit=limit),
                self.assertRaisesRegex(Exception, "must be a number of bytes"),
            ):
                torch.compile(chain, backend="aot_eager")(*chain_inputs(layers=1))


if __name__ == "__main__":
    run_tests()
