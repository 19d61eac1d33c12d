import asyncio
import functools
import io
import os
import sys
import time

import pytest
from benchmarks.side_by_side import Job, NOT_FINISHED, NOT_RUN, Pool
from support import HELPERS_PATH, python, ROOT

import torch


COMMAND = ROOT / "tools/check_device.py"
# A worker imports it, so it must be quick to import.
WORKS = """
import os, pathlib, subprocess, sys, time
from benchmarks import worker

TICK = "import time\\nwhile True: print(end='.', flush=True); time.sleep(0.01)"

def tick_in_a_child(folder):
    with open(folder / "ticks", "w") as ticks:
        subprocess.Popen([sys.executable, "-c", TICK], stdout=ticks)
    while not (folder / "done").exists():
        time.sleep(0.01)
    yield {}

def count_ticks(folder):
    def ticks():
        return (folder / "ticks").stat().st_size if (folder / "ticks").exists() else 0

    while not ticks():
        time.sleep(0.01)
    with worker.alone():
        before = ticks()
        time.sleep(0.2)
        after = ticks()
    while ticks() == after:
        time.sleep(0.01)
    (folder / "done").touch()
    yield {"ticks": after - before}

def span():
    start = time.time()
    time.sleep(0.2)
    yield {"span": [start, time.time()]}

def hang():
    yield {"pid": os.getpid()}
    time.sleep(600)

def fail():
    yield {"row": 1}
    raise KeyError("lost")

def die():
    os._exit(3)
"""

needs_signals = pytest.mark.skipif(os.name != "posix", reason="needs process groups")


@pytest.fixture
def run_jobs(tmp_path, monkeypatch):
    """Each job is a function of WORKS, the GiB that it needs of 10, and arguments."""
    (tmp_path / "works.py").write_text(WORKS)
    monkeypatch.syspath_prepend(tmp_path)
    works = __import__("works")
    variables = {"PYTHONPATH": os.pathsep.join([HELPERS_PATH, str(tmp_path)])}

    async def run(*jobs, seconds=120):
        deadline, rows = time.monotonic() + seconds, []
        pool = Pool(4, 10, deadline, tmp_path, variables, io.StringIO())

        def submit(name, gib, *arguments):
            async def work():
                return functools.partial(getattr(works, name), *arguments)

            return pool.submit(Job(name, gib, "cache", work, rows.append))

        return await asyncio.gather(*(submit(*job) for job in jobs)), rows

    yield lambda *jobs, **settings: asyncio.run(run(*jobs, **settings))
    del sys.modules["works"]


@needs_signals
def test_other_jobs_and_their_children_pause_while_one_is_alone(run_jobs, tmp_path):
    jobs = ("tick_in_a_child", 1, tmp_path), ("count_ticks", 1, tmp_path)
    errors, rows = run_jobs(*jobs)
    assert errors == [None, None]
    assert {"ticks": 0} in rows


@needs_signals
def test_jobs_that_do_not_fit_together_take_turns(run_jobs):
    errors, (first, second) = run_jobs(("span", 6), ("span", 60))
    assert errors == [None, None]
    assert first["span"][1] <= second["span"][0]


@needs_signals
def test_a_job_that_fails_keeps_its_rows_and_spares_the_others(run_jobs):
    errors, rows = run_jobs(("die", 10), ("fail", 10))
    assert errors == ["its process died", "KeyError: 'lost'"]
    assert rows == [{"row": 1}]


@needs_signals
def test_the_deadline_stops_what_runs_and_starts_nothing_more(run_jobs):
    errors, rows = run_jobs(("hang", 10), ("span", 1), seconds=2)
    assert errors == [NOT_FINISHED, NOT_RUN]
    for row in rows:
        with pytest.raises(ProcessLookupError):
            os.kill(row["pid"], 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named(tmp_path):
    assert "no GPU" in python(COMMAND, "--out", tmp_path).stderr
    assert not list(tmp_path.iterdir())
