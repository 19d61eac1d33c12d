"""Running the jobs of ``check_device.py``'s cases, and judging their rows."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks import full_size_runs
from benchmarks.device_report import Report
from benchmarks.full_size import Machine, Model, Way
from benchmarks.side_by_side import Failed, Job, NOT_RUN, Pool, Row, Work


_IMPORTS = ("benchmarks.full_size_runs", "transformers.modeling_utils")

Run = asyncio.Future[Row]  # a job's figures, once it has ended


class Bench:
    """Runs each job once, however many cases need it."""

    def __init__(
        self, pool: Pool, report: Report, machine: Machine, emulated: list[Row]
    ) -> None:
        """``emulated`` has the rows that a real GPU's are compared with."""
        self.pool, self.report, self.machine = pool, report, machine
        self._emulated = {row["case"]: row for row in emulated}
        self._runs: dict[str, Run] = {}

    def run(
        self,
        model: Model,
        way: Way,
        gib: float,
        note: str = "",
        measure: Callable[..., Any] = full_size_runs.timed,
        limit: Callable[[], Awaitable[float]] | None = None,
    ) -> Run:
        """``limit`` stands for the way's, and may wait for other runs."""
        label = f"{model}, {way}"
        name = f"{label}, {note}" if note else label
        if name in self._runs:
            return self._runs[name]
        figures: Row = {}

        async def work() -> Work:
            known = way._replace(limit=int(await limit())) if limit else way
            if isinstance(known.limit, int):
                figures["limit"] = known.limit
            return functools.partial(measure, model, known, self.machine)

        def on_row(row: Row) -> None:
            figures.update(row)
            self.report.put(name, figures)

        async def ended(task: Awaitable[str | None]) -> Row:
            error = await task
            figures.update(self._emulators_error(name, figures))
            on_row({"passed": not error} | ({"error": error} if error else {}))
            self.report.announce(name)
            return figures | {"case": name}

        cache = re.sub(r"\W+", "-", name)
        self.report.put(name, {"passed": False, "error": NOT_RUN})
        job = Job(name, gib, cache, work, on_row, _IMPORTS)
        task = self.pool.submit(job)
        self._runs[name] = asyncio.ensure_future(ended(task))
        return self._runs[name]

    def check(
        self, name: str, gib: float, work: Work, **facts: bool
    ) -> Awaitable[None]:
        """Run a job whose rows judge themselves. ``facts`` go into their names."""
        mode, report = "".join(f", {k}" for k, v in facts.items() if v), self.report

        async def given() -> Work:
            return work

        def on_row(row: Row) -> None:
            case = row.pop("case") + mode
            report.put(case, row | facts, before=name + mode)
            report.announce(case)

        failed = {"passed": False, **facts}
        report.put(name + mode, failed | {"error": NOT_RUN})
        task = self.pool.submit(Job(name + mode, gib, "shared", given, on_row))

        async def ended() -> None:
            if error := await task:
                report.put(name + mode, failed | {"error": error})
                report.announce(name + mode)
            else:
                report.remove(name + mode)

        return ended()

    def judge(self, ours: Row, conditions: dict[str, bool], **figures: Any) -> None:
        """Ours passes if it ended, the overlay planned it, and the conditions hold."""
        conditions = {"planned by the overlay": bool(ours.get("planned"))} | conditions
        if "limit" in ours and "highest" in ours:
            conditions["within the limit"] = ours["highest"] <= ours["limit"]
        missed = [name for name, holds in conditions.items() if not holds]
        if missed and ours["passed"]:
            figures |= {"passed": False, "error": f"not {', not '.join(missed)}"}
        self.report.amend(ours["case"], figures)

    def _emulators_error(self, name: str, real: Row) -> Row:
        emulated = self._emulated.get(name, {})
        if not ("seconds" in real and "seconds" in emulated):
            return {}
        return {
            "peak error": emulated["peak"] - real["peak"],
            "step error": emulated["seconds"] / real["seconds"] - 1,
        }


async def peak_of(peer: Run) -> int:
    figures = await asyncio.shield(peer)
    if "seconds" not in figures:
        raise Failed("its limit is a peer's peak, and the peer has none")
    return figures["peak"]
