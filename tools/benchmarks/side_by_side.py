"""Jobs that share a device: each has a process, and they are timed one at a time.

A job that asks to be alone has the others paused by a signal, with their compile
workers. A lock would not do, since a step that compiles would hold it for a minute.
"""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO


Row = dict[str, Any]
Work = Callable[[], Iterator[Row]]  # it is pickled, and called in the child

NOT_RUN, NOT_FINISHED = "not run: out of time", "not finished: out of time"
_MOST_SECONDS_ALONE = 90
_LONGEST_LINE = 2**24


class Job(NamedTuple):
    name: str
    gib: float  # the most that it takes of the device
    cache: str  # jobs share compiled code only if this is the same
    # It is awaited once the process has started, so it may depend on an earlier job.
    work: Callable[[], Awaitable[Work]]
    on_row: Callable[[Row], None]
    imports: tuple[str, ...] = ()  # loaded while it waits for its work


class Failed(Exception):
    """A job cannot go on, for the reason that is given."""


class Pool:
    """Starts jobs in the order of their submission, as processes and memory allow."""

    def __init__(
        self,
        processes: int,
        gib: float,
        deadline: float,
        caches: Path,
        variables: dict[str, str],
        log: TextIO,
    ) -> None:
        """``deadline`` is on the clock of ``time.monotonic``."""
        self._free_processes, self._gib, self._free_gib = processes, gib, gib
        self._deadline, self._caches = deadline, caches
        self._variables, self._log = variables, log
        self._waiting: deque[tuple[float, asyncio.Future[None]]] = deque()
        self._groups: set[int] = set()
        self._turn = asyncio.Lock()
        self._start, self._paused_seconds = time.monotonic(), 0.0

    def submit(self, job: Job) -> "asyncio.Task[str | None]":
        """The task gives the job's error, if it has one. It ends by the deadline."""
        gib, admitted = min(job.gib, self._gib), asyncio.Future[None]()
        self._waiting.append((gib, admitted))
        self._admit()
        return asyncio.create_task(self._run(job, gib, admitted))

    def _admit(self) -> None:
        # No job passes one that waits for memory, or a large one would never start.
        while self._waiting and self._free_processes:
            gib, admitted = self._waiting[0]
            if gib > self._free_gib + 1e-6:
                break
            self._waiting.popleft()
            self._free_processes -= 1
            self._free_gib -= gib
            if not admitted.cancelled():
                admitted.set_result(None)

    async def _run(self, job: Job, gib: float, admitted: Awaitable[None]) -> str | None:
        try:
            await admitted  # those before it end by the deadline
            left = self._deadline - time.monotonic()
            if left <= 0:
                return NOT_RUN
            return await asyncio.wait_for(self._in_a_process(job, left), left)
        except asyncio.TimeoutError:
            return NOT_FINISHED
        except Failed as error:
            return str(error)
        finally:
            self._free_processes += 1
            self._free_gib += gib
            self._admit()

    async def _in_a_process(self, job: Job, seconds: float) -> str | None:
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(self._caches / job.cache)}
        pipe = asyncio.subprocess.PIPE
        async with self._turn:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", "from benchmarks.worker import main; main()"),
                str(int(seconds) + 5),
                *job.imports,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env={**os.environ, **self._variables, **cache},
                preexec_fn=os.setpgrp,
                limit=_LONGEST_LINE,
            )
            self._groups.add(process.pid)
        self._write(job, "started")
        copying = asyncio.create_task(self._copy_output(job, process))
        try:
            return await self._serve(job, process)
        finally:
            self._groups.remove(process.pid)
            _signal({process.pid}, signal.SIGKILL)
            # Its memory is free only once it has gone.
            ending = asyncio.create_task(process.wait())
            await asyncio.wait([ending, copying], timeout=3)
            self._write(job, "ended")

    async def _serve(self, job: Job, process: Any) -> str | None:
        while True:
            kind, value = await _receive(process)
            if kind == "end":
                return value
            if kind == "row":
                job.on_row(value)
            elif kind == "work":
                _reply(process, await job.work())
            elif kind == "clock":
                async with self._turn:
                    _reply(process, time.monotonic() - self._paused_seconds)
            elif ending := await self._leave_alone(job, process):
                return ending

    async def _leave_alone(self, job: Job, process: Any) -> str | None:
        async with self._turn:
            start, others = time.monotonic(), self._groups - {process.pid}
            _signal(others, signal.SIGSTOP)
            try:
                self._write(job, "alone")
                _reply(process, None)
                await asyncio.wait_for(_receive(process), _MOST_SECONDS_ALONE)
                return None
            except asyncio.TimeoutError:
                return f"its timing took over {_MOST_SECONDS_ALONE} s"
            finally:
                _signal(others & self._groups, signal.SIGCONT)
                self._paused_seconds += time.monotonic() - start

    async def _copy_output(self, job: Job, process: Any) -> None:
        async for line in process.stderr:
            self._write(job, line.decode(errors="replace").rstrip())

    def _write(self, job: Job, text: str) -> None:
        seconds = time.monotonic() - self._start
        print(f"{seconds:4.0f} s [{job.name}] {text}", file=self._log, flush=True)


async def _receive(process: Any) -> tuple[str, Any]:
    line = await process.stdout.readline()
    if not line.endswith(b"\n"):
        raise Failed("its process died")
    return json.loads(line)


def _reply(process: Any, value: Any) -> None:
    process.stdin.write(pickle.dumps(value))


def _signal(groups: set[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)
