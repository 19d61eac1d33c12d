"""What the hooks share about the graph that this thread is partitioning."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._guards import CompileContext

from .obligations import Obligations
from .step_graph import StepReader


@dataclass
class Planning:
    graph: fx.Graph
    node_info: Any
    budget: float
    obligations: Obligations
    budget_bytes: int | None = None
    reader: StepReader | None = None  # set if the peak planner made the plan
    solver_calls: int = 0
    reason: str = ""
    warnings: list[str] = field(default_factory=list)
    min_cuts: dict[tuple[bool, ...], Any] = field(default_factory=dict)


current: ContextVar[Planning | None] = ContextVar("planning", default=None)


def graph_name() -> str:
    """Return Dynamo's frame/recompile id, as PyTorch's own logs show it."""
    compile_id = CompileContext.current_compile_id()
    return "-" if compile_id is None else str(compile_id)
