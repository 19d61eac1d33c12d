"""Following the allocations of a graph that Inductor has lowered.

On the CPU that is the code that it generates, which shows every buffer that is updated
in place or stays inside a kernel. Generating a GPU's code starts Triton, so there it is
the schedule, which counts such buffers too.
"""

import ast
from collections import Counter
from typing import Any, cast

from ..costs.call import call_of, Layout
from ..costs.model import CostModel
from ..graph.sizes import Sizes
from .heap import Block, Heap


class LoweredRun:
    """One run of ``graph``, a ``GraphLowering``, whose variables live until ``end``."""

    def __init__(self, graph: Any, heap: Heap, sizes: Sizes, costs: CostModel) -> None:
        self._graph, self._heap, self._sizes, self._costs = graph, heap, sizes, costs
        self._names: set[str] = set()
        # For each kernel with several results, the buffers that pick them out.
        self._parts: dict[str, list[Any]] = {}
        self._blocks: dict[str, Block] = {}

    def run(self, inputs: list[str]) -> list[tuple[Block, ...]]:
        """Take over these variables of the heap, and return each output's blocks."""
        for name in inputs:
            self._assign(name, self._heap.blocks_of(name))
            self._heap.delete(name)
        if set(self._graph.device_types) <= {"cpu"}:
            code = self._graph.codegen()[0]
            self._find_parts()
            self._follow_code(getattr(code, "value", code))
        else:
            self._schedule()
            self._find_parts()
            self._follow_schedule()
            self._admit_own_estimate()
        return [
            self._held(self._real_name(output.get_name())) if _is_tensor(output) else ()
            for output in self._graph.graph_outputs
        ]

    def end(self) -> None:
        for name in self._names:
            self._heap.delete((self, name))

    def _follow_code(self, code: str) -> None:
        functions = (
            n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.FunctionDef)
        )
        for statement in next(f for f in functions if f.name == "call").body:
            match statement:
                case ast.Delete(targets=targets):
                    for target in targets:
                        self._heap.delete((self, ast.unparse(target)))
                case ast.Assign(
                    targets=[ast.Name(id=name)],
                    value=ast.Name(id=source)
                    | ast.Call(
                        func=ast.Name(id="reinterpret_tensor"),
                        args=[ast.Name(id=source), *_],
                    ),
                ):
                    self._assign(name, self._held(source))
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    if buffer := self._graph.name_to_buffer.get(name):
                        self._make(buffer)
                        if not ast.unparse(value).startswith("empty_strided"):
                            self._hold_scratch(buffer)
                case ast.Expr(value=ast.Call(keywords=keywords)):
                    for keyword in keywords:
                        if keyword.arg == "out":
                            name = ast.unparse(keyword.value)
                            self._hold_scratch(self._graph.name_to_buffer.get(name))

    def _schedule(self) -> None:
        from torch._inductor.scheduler import Scheduler

        self._graph.init_wrapper_code()
        if hasattr(self._graph, "_update_scheduler"):  # from 2.7
            self._graph._update_scheduler()
        else:
            self._graph.scheduler = Scheduler(self._graph.operations)

    def _follow_schedule(self) -> None:
        for kernel in self._graph.scheduler.nodes:
            for output in kernel.get_outputs():
                self._make(output.node)
            self._hold_scratch(kernel.node)
            for name in kernel.last_usage:
                self._heap.delete((self, name))

    def _admit_own_estimate(self) -> None:
        """Raise the peak to Inductor's own estimate, if that is higher."""
        from torch._inductor import memory

        graph, scheduler = self._graph, self._graph.scheduler
        accelerators = [device for device in self._heap.peaks if device.type != "cpu"]
        # It adds up all devices, and is offered from 2.8.
        if len(accelerators) == 1 and hasattr(memory, "prepare_planning_info"):
            ends: Any = set(graph.graph_inputs), set(graph.get_output_names())
            estimate, *_ = memory.prepare_planning_info(
                scheduler.nodes,
                scheduler.name_to_buf,
                scheduler.name_to_fused_node,
                *ends,
            )
            self._heap.peaks |= Counter({accelerators[0]: estimate})

    def _find_parts(self) -> None:
        from torch._inductor import ir

        for buffer in self._graph.buffers:
            if isinstance(buffer, ir.MultiOutput):
                self._parts.setdefault(
                    cast(Any, buffer.inputs[0]).get_name(), []
                ).append(buffer)

    def _make(self, buffer: Any) -> None:
        if buffer.get_name() not in self._names:
            self._assign(buffer.get_name(), self._blocks_for(buffer))

    def _blocks_for(self, buffer: Any) -> tuple[Block, ...]:
        from torch._inductor import ir

        name, layout = buffer.get_name(), buffer.layout
        if aliased := buffer.get_inputs_that_alias_output():
            # The parts of a concatenation are written into a whole that comes later.
            if isinstance(layout, ir.NonOwningLayout):
                self._make(self._graph.name_to_buffer.get(aliased[0], buffer))
            return self._held(*map(self._real_name, aliased))
        if name in self._parts:
            return sum(map(self._blocks_for, self._parts[name]), ())
        if self._real_name(name) != name or not isinstance(layout, ir.FixedLayout):
            return ()
        if not self._costs.allocates(op_behind(buffer)):
            return ()
        if name not in self._blocks:
            size = self._number(layout.storage_size()) * layout.dtype.itemsize
            size = self._costs.allocated(size, layout.device)
            self._blocks[name] = Block(size, layout.device)
        return (self._blocks[name],)

    def _hold_scratch(self, kernel: Any) -> None:
        from torch._inductor import ir

        # One that only picks a result, or asserts a size, runs no op of the graph.
        is_op = isinstance(kernel, ir.ExternKernel) and kernel.fx_node is not None
        if not is_op or isinstance(kernel, ir.MultiOutput):
            return
        layouts = [
            Layout(
                list(map(self._number, operand.get_size())),
                list(map(self._number, operand.get_stride())),
                operand.get_dtype(),
            )
            for operand in cast(Any, kernel.inputs)
            if _is_tensor(operand)
        ]

        def restride(traced: Layout) -> Layout:
            for position, layout in enumerate(layouts):
                if (layout.shape, layout.dtype) == (traced.shape, traced.dtype):
                    return layouts.pop(position)
            return traced

        call = call_of(kernel.fx_node, self._sizes, restride)
        if call.results and (device := kernel.get_device()):
            self._heap.touch(self._costs.kernel_scratch(call, device), device)

    def _number(self, size: Any) -> int:
        return self._sizes.evaluate(size, self._graph.sizevars.shape_env)

    def _real_name(self, name: str) -> str:
        return self._graph.scheduler.mutation_real_name.get(name, name)

    def _held(self, *names: str) -> tuple[Block, ...]:
        return self._heap.blocks_of(*((self, name) for name in names))

    def _assign(self, name: str, blocks: tuple[Block, ...]) -> None:
        self._names.add(name)
        self._heap.assign((self, name), blocks)


def op_behind(buffer: Any) -> object:
    """Return the op that makes one of Inductor's buffers, or None if it has none."""
    from torch._inductor import ir

    kernel = buffer.inputs[0] if isinstance(buffer, ir.MultiOutput) else buffer
    return getattr(kernel, "op_overload", None)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "has_tensor_output") and value.has_tensor_output()
