"""Check gradients, copies, step times and peaks on a real GPU, and save the results.

What only a real GPU can tell starts first. Jobs run side by side, are timed one at a
time, and are stopped when the minutes are up. A case whose libraries are missing is
skipped. Under tools/emulator/python, the cases that need values run at a small size.
"""

import argparse
import sys
import time
from pathlib import Path


START = time.monotonic()  # importing torch counts against the minutes
# So that it runs from a bare copy of the repository.
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from benchmarks import device_session  # noqa: E402
from benchmarks.device_cases import CASES, USUAL  # noqa: E402

import torch  # noqa: E402


_PREFACE = (
    "# Checks on a device\n\nWritten by `tools/check_device.py`; "
    "[the method](../benchmarks.md#a-real-gpu)."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = f"by default: {' '.join(USUAL)}"
    parser.add_argument("--cases", nargs="+", choices=CASES, default=USUAL, help=usual)
    device_session.add_flags(parser, minutes=9)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(
            "there is no GPU, or this is a CPU build; try tools/emulator/python"
        )
    cases = {name: CASES[name] for name in flags.cases}
    device_session.run(cases, flags, "device", _PREFACE, START)


if __name__ == "__main__":
    main()
