"""What ``check_device.py`` and ``race.py`` share: their flags, and running cases."""

import argparse
import asyncio
import importlib.util
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from reporting import describe_machine, RESULTS, ROOT

import torch
from benchmarks.device_bench import Bench
from benchmarks.device_cases import Case
from benchmarks.device_report import Report
from benchmarks.full_size import GIB, Machine
from benchmarks.side_by_side import Pool, Row


_SECONDS_TO_STOP = 8
_COMPILE_THREADS = 4
_EMULATED_RACES = RESULTS / "race-emulated.json"


def add_flags(parser: argparse.ArgumentParser, minutes: float) -> None:
    add, cores = parser.add_argument, os.cpu_count() or 1
    add("--out", type=Path, default=RESULTS)
    add("--minutes", type=float, default=minutes, help="it ends within this long")
    add("--steps", type=positive, default=24, help="how many are timed")
    add("--profile", action="store_true", help="print status() and the longest kernels")
    jobs = max(cores * 3 // 4, min(cores, 2))
    add("--jobs", type=positive, default=jobs, help="the most processes at once")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def run(
    cases: dict[str, Case],
    flags: argparse.Namespace,
    stem: str,
    preface: str,
    start: float,
) -> None:
    """Save the rows as they come, and exit. ``start`` is from ``time.monotonic``."""
    machine = Machine(flags.steps, flags.profile)
    flags.out.mkdir(parents=True, exist_ok=True)
    path = flags.out / f"{stem}-{'emulated' if machine.is_emulated else 'cuda'}"
    where = f"{describe_machine()}, {torch.cuda.get_device_name()}"
    report = Report(path, where, preface)
    try:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            path.with_suffix(".log").open("w") as log,
        ):
            # Each process on the emulator has a card of its own.
            gib = 1e6 if machine.is_emulated else torch.cuda.mem_get_info()[0] / GIB
            deadline = start + 60 * flags.minutes - _SECONDS_TO_STOP
            caches = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", scratch))
            pool = Pool(flags.jobs, gib, deadline, caches, _variables(machine), log)
            bench = Bench(pool, report, machine, _to_compare_with(machine))
            asyncio.run(_run_all(cases, bench))
    finally:
        if flags.profile:
            print(report.details())
        print(report.table(), flush=True)
    sys.exit(report.failed)


async def _run_all(cases: dict[str, Case], bench: Bench) -> None:
    # Cancelling stops the workers, as it does after Ctrl-C.
    task, running = asyncio.current_task(), []
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    for name, case in cases.items():
        if lacking := [n for n in case.needs if not importlib.util.find_spec(n)]:
            skipped = {"passed": None, "skipped": f"needs {' and '.join(lacking)}"}
            bench.report.put(name, skipped)
        else:
            running.append(case.start(bench))
    await asyncio.gather(*running)


def _to_compare_with(machine: Machine) -> list[Row]:
    return (
        [] if machine.is_emulated else json.loads(_EMULATED_RACES.read_text())["rows"]
    )


def _variables(machine: Machine) -> dict[str, str]:
    paths = [str(ROOT / "tools"), str(ROOT), os.environ.get("PYTHONPATH")]
    usual = {
        # The emulator's compile workers would each import torch, on few cores.
        "TORCHINDUCTOR_COMPILE_THREADS": 1 if machine.is_emulated else _COMPILE_THREADS,
        "GPU_HOST_TIME": 0,
        "GPU_HOST_GIB": 256,
    }
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        **{name: os.environ.get(name, str(value)) for name, value in usual.items()},
    }
