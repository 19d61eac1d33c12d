"""The child's end of ``side_by_side.Pool``: it runs one job, and reports to the pool.

Messages to the pool are lines of JSON on stdout. Its replies are pickled, on stdin.
"""

import contextlib
import functools
import importlib
import json
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, TextIO


_DRAINING_SECONDS = 0.5


def main() -> None:
    # Ends this process even if the pool's own is killed.
    signal.alarm(int(sys.argv[1]))
    _pipe()
    # Each variant is compiled alone, and is meant to keep its plan.
    warnings.filterwarnings("ignore", "torch_overlay was applied after")
    try:
        for name in sys.argv[2:]:
            importlib.import_module(name)
        for row in _ask("work")():
            _send("row", row)
    except Exception as error:
        traceback.print_exc()
        _send("end", f"{type(error).__name__}: {error}"[:300])
    else:
        _send("end", None)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """The pool's other processes are paused inside this block."""
    _ask("alone")
    try:
        time.sleep(_DRAINING_SECONDS)  # the kernels that they had queued still run
        yield
    finally:
        _send("together", None)


def clock() -> float:
    """Return seconds on a clock that stands still while the pool's jobs are paused."""
    return _ask("clock")


@functools.cache
def _pipe() -> TextIO:
    """Take stdout for the messages. Whatever is printed then goes to stderr."""
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return pipe


def _send(kind: str, value: Any) -> None:
    print(json.dumps([kind, value]), file=_pipe(), flush=True)


def _ask(kind: str) -> Any:
    _send(kind, None)
    return pickle.load(sys.stdin.buffer)
