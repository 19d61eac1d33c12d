#!/usr/bin/env python3
"""Time against peak, from no recomputation down to our floor, beside the ways by hand.

A deep Llama trains with LoRA. Ours runs at each peer's peak, and at limits between.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import tensor_bytes
from benchmarks.turns import SIZES, Way
from reporting import describe_machine, markdown_table, RESULTS, save_run


PEERS: dict[str, bool | str] = {
    "no recomputation": False,
    "checkpointing": True,
    "spans by hand": "spans",
    "checkpointing in save_on_cpu": "save_on_cpu",
}
_WARM_STEPS = 3


def measure(arguments: argparse.Namespace, folder: str) -> list[dict[str, Any]]:
    def way(how: bool | str, **options: Any) -> Way:
        return Way(arguments.size, True, how, options, warm=_WARM_STEPS)

    peers = {name: way(how) for name, how in PEERS.items()}
    high, usual, spans, lowest = (each.peak for each in peers.values())
    ways = list(peers.items())
    for limit in (high, (high + 2 * usual) // 3, usual, spans):
        ways.append(("memory_limit", way(False, memory_limit=limit)))
    for limit in (usual, lowest):
        ways.append(("with offload", way(False, memory_limit=limit, offload=folder)))
    for limit in (usual, lowest, int(0.8 * lowest)) if arguments.compile else ():
        options = {"memory_limit": limit, "compile": arguments.compile}
        ways.append(("with offload and compile", way(False, offload=folder, **options)))
    for _ in range(arguments.steps):
        for _, each in ways:
            each.step()
    rows, base = [], peers["no recomputation"].seconds[_WARM_STEPS:]
    for name, each in ways:
        each.end()
        ratios = [a / b for a, b in zip(each.seconds[_WARM_STEPS:], base)]
        rows.append({"way": name, "peak": each.peak, "time": statistics.median(ratios)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="deep")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--compile", metavar="BACKEND", help="also with this backend")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    tensor_bytes.restart_with_the_counter()
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(arguments, folder)
    facts = {"machine": describe_machine(), "compile": arguments.compile}
    save_run(arguments.out / "under-the-floor.json", facts, rows)
    cells = [[r["way"], f"{r['peak'] / 2**20:.1f}", f"{r['time']:.2f}"] for r in rows]
    print(markdown_table(["Way", "Peak, MiB", "Time"], cells))


if __name__ == "__main__":
    main()
