"""What the hooks share about the graph that this thread is partitioning."""

from contextvars import ContextVar
from dataclasses import dataclass

from torch import fx
from torch._guards import CompileContext


@dataclass
class Planning:
    graph: fx.Graph
    budget: float
    solver_calls: int = 0
    reason: str = ""


current: ContextVar[Planning | None] = ContextVar("planning", default=None)


def graph_name() -> str:
    """Return Dynamo's frame/recompile id, as PyTorch's own logs show it."""
    compile_id = CompileContext.current_compile_id()
    return "-" if compile_id is None else str(compile_id)
