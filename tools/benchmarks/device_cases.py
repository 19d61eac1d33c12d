"""The cases of ``check_device.py``: which jobs each needs, and when its rows pass.

A case submits all of its jobs before it first waits, so they start in the cases' order.
"""

import asyncio
import functools
import importlib.util
import re
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks import device_checks, full_size_runs
from benchmarks.device_report import Report
from benchmarks.full_size import GIB, Machine, Model, Way
from benchmarks.side_by_side import Failed, Job, NOT_RUN, Pool, Row, Work


LLAMA, SHALLOW_LLAMA = Model("llama", 16, 4, 2048), Model("llama", 4, 4, 2048)
GPT2 = Model("gpt2", 4, 16, 1024, autocast=True)
VIT = Model("vit", 6, 128, autocast=True)

EAGER, COMPILED, CHECKPOINTED = Way(), Way(compiled=True), Way(checkpointed=True)
LOWEST = 1  # a limit that no plan meets

_MOST_ADDED = 0.5  # of the time that the quicker peer adds to the default
_MOST_ERROR = 1.1  # of the larger of eager's and Liger's
_CAP, _CPU_CAP, _CAPPED_STEPS = 14 * GIB, 70 * 2**20, 50
# Most of the peak of GPT-2's checkpointing is logits, so this share of it needs tiles.
_GPT2_SHARE = 1 / 3
_IMPORTS = ("benchmarks.full_size_runs", "transformers.modeling_utils")

Run = asyncio.Future[Row]  # a job's figures, once it has ended


class Bench:
    """Runs each job once, however many cases need it."""

    def __init__(self, pool: Pool, report: Report, machine: Machine) -> None:
        self.pool, self.report, self.machine = pool, report, machine
        self._runs: dict[str, Run] = {}

    def peer(self, compiled: bool = False) -> Way:
        """Liger's kernels need a GPU, so the CPU's peer is checkpointing alone."""
        return Way(compiled, checkpointed=True, liger=self.machine.is_gpu)

    def run(
        self,
        model: Model,
        way: Way | Callable[[], Awaitable[Way]],
        gib: float,
        note: str = "",
        measure: Callable[..., Any] = full_size_runs.timed,
        again: bool = False,
    ) -> Run:
        """A way that depends on another run's figures is ours, and is awaited."""
        label = f"{model}, {way if isinstance(way, Way) else 'ours'}"
        name = f"{label}, {note}" if note else label
        if name in self._runs and not again:
            return self._runs[name]
        figures: Row = {}

        async def work() -> Work:
            known = way if isinstance(way, Way) else await way()
            if isinstance(known.limit, int) and known.limit != LOWEST:
                figures["limit"] = known.limit
            return functools.partial(measure, model, known, self.machine)

        def on_row(row: Row) -> None:
            figures.update(row)
            self.report.put(name, figures)

        async def ended(task: Awaitable[str | None]) -> Row:
            error = await task
            on_row({"passed": not error} | ({"error": error} if error else {}))
            self.report.announce(name)
            return figures | {"case": name}

        # Inductor's start takes a minute on the CPU, where no wait is of interest.
        cache = re.sub(r"\W+", "-", name) if self.machine.is_gpu else "shared"
        self.report.put(name, {"passed": False, "error": NOT_RUN})
        job = Job(name, gib, cache, work, on_row, _IMPORTS)
        task = self.pool.submit(job, urgent=again)
        self._runs[name] = asyncio.ensure_future(ended(task))
        return self._runs[name]

    def judge(self, ours: Row, conditions: dict[str, bool], **figures: Any) -> None:
        """Ours passes if it ended, the overlay planned it, and the conditions hold."""
        conditions = {"planned by the overlay": bool(ours.get("planned"))} | conditions
        if "limit" in ours and "highest" in ours:
            conditions["within the limit"] = ours["highest"] <= ours["limit"]
        missed = [name for name, holds in conditions.items() if not holds]
        if missed and ours["passed"]:
            figures |= {"passed": False, "error": f"not {', not '.join(missed)}"}
        self.report.amend(ours["case"], figures)

    def compare(self, rows: list[Row], defaults: list[Row]) -> float | None:
        """Give each row its time over the quickest default's, and return the latter."""
        default = _least(defaults, "seconds")
        for row in rows + defaults:
            if default and "seconds" in row:
                self.report.amend(row["case"], {"ratio": row["seconds"] / default})
        return default


def _least(rows: list[Row], key: str) -> Any:
    return min((row[key] for row in rows if key in row), default=None)


def _at_the_peak_of(peer: Run, share: float = 1) -> Callable[[], Awaitable[Way]]:
    async def way() -> Way:
        figures = await asyncio.shield(peer)
        if "seconds" not in figures:
            raise Failed("its limit is a peer's peak, and the peer has none")
        return Way(limit=int(share * figures["peak"]))

    return way


def _defaults(bench: Bench) -> Awaitable[Any]:
    return asyncio.gather(bench.run(LLAMA, EAGER, 38), bench.run(LLAMA, COMPILED, 26))


async def race(bench: Bench) -> None:
    """Ours starts at the eager peer's peak, and again if it needs a lower limit."""
    eager = bench.run(LLAMA, bench.peer(), 12)
    compiled = bench.run(LLAMA, bench.peer(compiled=True), 13)
    first = bench.run(LLAMA, _at_the_peak_of(eager), 13, "at that peak")
    pending = _defaults(bench)
    ours, *peers = await asyncio.gather(first, eager, compiled)
    are_timed = all("seconds" in row for row in (ours, *peers))
    if are_timed and (limit := _least(peers, "peak")) < ours["limit"]:
        if ours["highest"] > limit:
            way = Way(limit=limit)
            ours = await bench.run(LLAMA, way, 13, "at that peak", again=True)
        ours["limit"] = limit
        bench.report.amend(ours["case"], {"limit": limit})
    defaults = await pending
    default = bench.compare([ours, *peers], defaults)
    if not default or not all("seconds" in r for r in (ours, *peers, *defaults)):
        bench.judge(ours, {"compared with every peer": False})
        return
    theirs = _least(peers, "seconds")
    added, their_added = ours["seconds"] - default, theirs - default
    conditions = {
        "quicker than both peers": ours["seconds"] < theirs,
        "adding at most half of what they add": added <= _MOST_ADDED * their_added,
    }
    bench.judge(ours, conditions, added=added / their_added)


async def _beside_the_defaults(bench: Bench, ours: Run) -> None:
    defaults, figures = await _defaults(bench), await ours
    bench.compare([figures], defaults)
    bench.judge(figures, {})


async def race_auto(bench: Bench) -> None:
    await _beside_the_defaults(bench, bench.run(LLAMA, Way(limit="auto"), 26, "auto"))


async def race_lowest(bench: Bench) -> None:
    ours = bench.run(LLAMA, Way(limit=LOWEST), 12, "lowest")
    await _beside_the_defaults(bench, ours)


async def at_limit(bench: Bench, gib: float) -> None:
    """Ours alone, for tuning. It waits for no peer."""
    way = Way(limit=int(gib * GIB))
    bench.judge(await bench.run(LLAMA, way, 1.2 * gib + 1, f"at {gib:g} GiB"), {})


async def capped(bench: Bench) -> None:
    """The CPU has no cap to find, so ours is told its limit there."""
    is_gpu = bench.machine.is_gpu
    cap = _CAP if is_gpu else _CPU_CAP
    measure = functools.partial(
        full_size_runs.changing_lengths, cap=cap, steps=_CAPPED_STEPS
    )
    ways = Way(limit="auto" if is_gpu else cap), bench.peer(), EAGER
    runs = [bench.run(LLAMA, way, cap / GIB + 1, "capped", measure) for way in ways]
    ours, peer, default = await asyncio.gather(*runs)
    conditions = {
        "through every step": ours.get("steps") == _CAPPED_STEPS,
        "under a cap that the peer fits": peer.get("steps") == _CAPPED_STEPS,
        "under a cap that the default exceeds": "out of memory" in default
        or default.get("highest", 0) > cap,
    }
    bench.judge(ours, conditions)


async def gradients(bench: Bench) -> None:
    measure = full_size_runs.gradient_errors
    ways = {Way(limit=LOWEST): 12, bench.peer(): 12, EAGER: 22}
    runs = [bench.run(SHALLOW_LLAMA, *way, "errors", measure) for way in ways.items()]
    ours, *peers = await asyncio.gather(*runs)
    # The CPU's errors are fp32's against fp64, and vary more.
    most = _MOST_ERROR if bench.machine.is_gpu else 3
    conditions = {
        f"as close in the {key}": all(key in row for row in (ours, *peers))
        and ours[key] <= most * max(peer[key] for peer in peers)
        for key in ("embedding error", "other error")
    }
    bench.judge(ours, conditions)


async def floor(bench: Bench) -> None:
    ours, peer = await asyncio.gather(
        bench.run(SHALLOW_LLAMA, Way(limit=LOWEST), 7, "lowest"),
        bench.run(SHALLOW_LLAMA, bench.peer(), 6),
    )
    is_lower = "seconds" in ours and "seconds" in peer and ours["peak"] <= peer["peak"]
    bench.judge(ours, {"as low as the peer": is_lower})


async def _beside_checkpointing(
    bench: Bench, model: Model, gib: float, share: float, note: str
) -> None:
    run = bench.run(model, CHECKPOINTED, gib)
    ours, peer, default = await asyncio.gather(
        bench.run(model, _at_the_peak_of(run, share), 6, note),
        run,
        bench.run(model, EAGER, gib),
    )
    bench.compare([ours, peer], [default])
    is_quicker = ours.get("seconds", float("inf")) < peer.get("seconds", 0)
    # A small step on the CPU is mostly overhead.
    bench.judge(ours, {"quicker than the peer": is_quicker or not bench.machine.is_gpu})


async def gpt2(bench: Bench) -> None:
    await _beside_checkpointing(bench, GPT2, 16, _GPT2_SHARE, "at 1/3 of that peak")


async def vit(bench: Bench) -> None:
    await _beside_checkpointing(bench, VIT, 7, 1, "at that peak")


async def _check(check: device_checks.Check, graphs: bool, bench: Bench) -> None:
    """A case of ``device_checks``, whose rows judge themselves."""
    name, mode = check.__name__, ", CUDA graphs" * graphs
    setup = device_checks.setup_for(bench.machine.device, bench.machine.backend, graphs)

    async def work() -> Work:
        return functools.partial(device_checks.run, name, setup)

    def on_row(row: Row) -> None:
        case = row.pop("case") + mode
        bench.report.put(case, row | {"CUDA graphs": graphs}, before=name + mode)
        bench.report.announce(case)

    failed = {"passed": False, "CUDA graphs": graphs}
    bench.report.put(name + mode, failed | {"error": NOT_RUN})
    job = Job(name + mode, device_checks.gib_of(check), "shared", work, on_row)
    if error := await bench.pool.submit(job):
        bench.report.put(name + mode, failed | {"error": error})
        bench.report.announce(name + mode)
    else:
        bench.report.remove(name + mode)


_WITH_LIGER = [race, capped, gradients, floor]
_FULL_SIZE = [race, race_auto, race_lowest, capped, gradients, floor, gpt2, vit]
NAMES = [case.__name__ for case in (*_FULL_SIZE, *device_checks.CASES)]


def _lacking(case: Callable[..., Any], machine: Machine) -> list[str]:
    needs = ["transformers"] + ["liger_kernel"] * (
        case in _WITH_LIGER and machine.is_gpu
    )
    return [name for name in needs if not importlib.util.find_spec(name)]


async def run_cases(bench: Bench, names: list[str], limits: list[float]) -> None:
    running = [at_limit(bench, gib) for gib in limits]
    for case in (each for each in _FULL_SIZE if each.__name__ in names):
        if lacking := _lacking(case, bench.machine):
            skipped = {"passed": None, "skipped": f"needs {' and '.join(lacking)}"}
            bench.report.put(case.__name__, skipped)
        else:
            running.append(case(bench))
    for check in (each for each in device_checks.CASES if each.__name__ in names):
        if bench.machine.is_gpu and check in device_checks.WITH_CUDA_GRAPHS:
            running.append(_check(check, True, bench))
        running.append(_check(check, False, bench))
    await asyncio.gather(*running)
