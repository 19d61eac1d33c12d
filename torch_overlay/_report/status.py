"""What ``status()`` returns."""

from dataclasses import dataclass
from typing import Any

from .found import ModelRecord
from .host_use import HostUse
from .step import StepRecord, Work
from .text import format_bytes


_REREADS_SHOWN = 3


@dataclass(frozen=True)
class GraphRecord:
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
    rereads: tuple[str, ...] = ()
    tiling: str = ""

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
        text = f"graph {self.name}: {', '.join(facts)}; {self.reason}"
        text += f"; {self.tiling}" if self.tiling else ""
        if self.rereads:
            hidden = len(self.rereads) - _REREADS_SHOWN
            text += f"; the backward rereads {', '.join(self.rereads[:_REREADS_SHOWN])}"
            text += f" and {hidden} more" if hidden > 0 else ""
        return text


@dataclass(frozen=True)
class Status:
    active: bool
    options: dict[str, Any]
    solver_calls: int
    graphs: tuple[GraphRecord, ...]
    step: StepRecord | None = None
    models: tuple[ModelRecord, ...] = ()
    work: Work | None = None
    host: HostUse | None = None

    def __str__(self) -> str:
        if not self.active or self.options.get("memory_limit") is None:
            return self.details
        shown = ("memory_limit", "compile", "offload", "peak_limit")
        lines = [_heading({k: self.options[k] for k in shown}), *self._summary()]
        if self.graphs:
            lines.append(
                f"compiled plans: {len(self.graphs)}, listed in status().details"
            )
        return "\n".join(lines)

    @property
    def details(self) -> str:
        """The same, with every option and each compiled graph."""
        if not self.active:
            return "torch_overlay is not applied"
        lines = [_heading(self.options), *self._summary()]
        lines += [f"solver calls: {self.solver_calls}", *map(str, self.graphs)]
        if not (self.graphs or self.models):
            lines.append("no training graph has been compiled yet")
        return "\n".join(lines)

    def _summary(self) -> list[str]:
        if self.options.get("memory_limit") is None:
            return []
        step = self.step or "no step has been measured yet"
        return [
            str(each) for each in (step, self.work, self.host, *self.models) if each
        ]


def _heading(options: dict[str, Any]) -> str:
    given = ", ".join(f"{k}={v!r}" for k, v in options.items() if v is not None)
    return f"torch_overlay is active ({given})"
