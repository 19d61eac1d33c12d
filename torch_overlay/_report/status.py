"""The record behind ``status()``."""

import logging
import threading
import warnings
from dataclasses import asdict, dataclass
from typing import Any

from .._options import Options
from .text import format_bytes


log = logging.getLogger("torch_overlay")


@dataclass(frozen=True)
class GraphPlan:
    """What one compiled graph keeps for its backward, and why."""

    name: str
    budget: float
    budget_bytes: int | None
    saved_bytes: int
    predicted_peak: int | None
    solver_ran: bool
    reason: str
    warnings: tuple[str, ...] = ()
    from_cache: bool = False

    def __str__(self) -> str:
        allowed = f" ({format_bytes(self.budget_bytes)})" if self.budget_bytes else ""
        facts = [
            f"budget {self.budget:g}{allowed}",
            f"saves {format_bytes(self.saved_bytes)}",
        ]
        if self.predicted_peak is not None:
            facts.append(f"predicted peak {format_bytes(self.predicted_peak)}")
        if self.from_cache:
            facts.append("from the compile cache")
        return f"graph {self.name}: {', '.join(facts)}; {self.reason}"


@dataclass(frozen=True)
class Status:
    active: bool
    options: dict[str, Any]
    solver_calls: int
    graphs: tuple[GraphPlan, ...]

    def __str__(self) -> str:
        if not self.active:
            return "torch_overlay is not applied"
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        lines = [
            f"torch_overlay is active ({options})",
            f"solver calls: {self.solver_calls}",
            *map(str, self.graphs or ["no training graph has been compiled yet"]),
        ]
        return "\n".join(lines)


class Ledger:
    """What has happened since the overlay was applied, in all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.options: Options | None = None
            self._solver_calls = 0
            self._graphs: list[GraphPlan] = []
            self._warned: set[str] = set()

    def count_solver_call(self) -> None:
        with self._lock:
            self._solver_calls += 1

    def add(self, plan: GraphPlan) -> None:
        with self._lock:
            self._graphs.append(plan)
        log.info("%s", plan)
        for message in plan.warnings:
            self.warn_once(message)

    def warn_once(self, message: str) -> None:
        with self._lock:
            is_new = message not in self._warned
            self._warned.add(message)
        if is_new:
            warnings.warn(f"torch_overlay: {message}", RuntimeWarning, stacklevel=1)

    def withdraw(self, plans: list[GraphPlan]) -> None:
        with self._lock:
            self._graphs = [g for g in self._graphs if all(g is not p for p in plans)]

    def snapshot(self) -> Status:
        with self._lock:
            options = asdict(self.options) if self.options else {}
            active = self.options is not None
            return Status(active, options, self._solver_calls, tuple(self._graphs))


ledger = Ledger()
