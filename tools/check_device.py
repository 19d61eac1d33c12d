"""Check gradients, peaks and step times on a real GPU, and save the results.

It needs only torch. Without a GPU, --device cpu runs the same cases at a small size,
under Linux with gcc.
"""

import argparse
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path


# So that it runs from a bare copy of the repository.
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from benchmarks.device_checks import CASES, Row, Setup
from benchmarks.tensor_bytes import restart_with_the_counter
from reporting import describe_machine, markdown_table, RESULTS, save_run

import torch
from torch_overlay._cli.models import Shape


GPU_SHAPE = Shape(width=1024, heads=16, vocabulary=32_000, batch=8, tokens=2048)
CPU_SHAPE = Shape(vocabulary=512, batch=4)


def setups(device: str) -> list[Setup]:
    if device == "cpu":
        return [Setup("cpu", False, 2, CPU_SHAPE, torch.float32)]
    return [
        Setup("cuda", graphs, 4, GPU_SHAPE, torch.bfloat16) for graphs in (False, True)
    ]


def all_rows(
    device: str, deadline: float, names: list[str] | None = None
) -> Iterator[Row]:
    for setup in setups(device):
        mode = {"CUDA graphs": setup.cuda_graphs}
        for case in (each for each in CASES if not names or each.__name__ in names):
            failed = {"case": case.__name__, "passed": False} | mode
            if time.monotonic() > deadline:
                yield failed | {"error": "not run: out of time"}
                continue
            torch.compiler.reset()
            try:
                yield from (row | mode for row in case(setup))
            except Exception as error:
                # Time on a GPU is scarce, so the other cases still run.
                traceback.print_exc()
                yield failed | {"error": repr(error)[:300]}


def page(machine: str, rows: list[Row]) -> str:
    header = ["Case", "CUDA graphs", "Passed", "Figures"]
    columns = ("case", "CUDA graphs", "passed")
    cells = [
        [
            *(str(row[column]) for column in columns),
            "; ".join(f"{k}: {v}" for k, v in row.items() if k not in columns),
        ]
        for row in rows
    ]
    return (
        "# Checks on a device\n\nWritten by `tools/check_device.py`; [the method]"
        f"(../benchmarks.md). Inductor on {machine}.\n\n"
        f"{markdown_table(header, cells)}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument(
        "--minutes", type=float, default=7, help="start no case after this long"
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=[case.__name__ for case in CASES],
        help="only these",
    )
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU, or this is a CPU build; try --device cpu")
    # Each variant is compiled alone, and is meant to keep its plan.
    warnings.filterwarnings("ignore", "torch_overlay was applied after")
    if device == "cpu":
        restart_with_the_counter()
        torch.set_num_threads(1)
    where = torch.cuda.get_device_name() if device == "cuda" else "one thread"
    machine, rows = f"{describe_machine()}, {where}", []
    deadline = time.monotonic() + 60 * arguments.minutes
    for row in all_rows(device, deadline, arguments.cases):
        print(row, flush=True)
        rows.append(row)
        # Saved row by row, in case the command is cut short.
        save_run(arguments.out / f"device-{device}.json", {"machine": machine}, rows)
        (arguments.out / f"device-{device}.md").write_text(page(machine, rows))
    sys.exit(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    main()
