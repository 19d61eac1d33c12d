"""Run the solver beside its peers, on one thread, and write tables and a plot."""

import argparse
import datetime
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import solver_report
from benchmarks.solver_cases import Case, SUITES
from benchmarks.solver_peers import measure, PEERS
from reporting import describe_machine, ROOT, save_run


def run_case(case: Case, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"suite": case.suite, "name": case.name, "budget": case.budget, "peer": peer}
        | measure(peer, case, arguments.seconds, arguments.mebibytes)
        for peer in PEERS
        if peer == "ours" or peer in arguments.peers
    ]
    fitting = [row["value"] for row in rows if row.get("overrun") == 0]
    best = case.optimum or max(fitting, default=0)
    # An optimum that is not whole is published to four decimals.
    tolerance = 1e-4 if best % 1 else 0
    for row in rows:
        if "value" in row:
            lost = best - row.pop("value")
            row["value_lost"] = lost / best if lost > tolerance else 0
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--instances", type=Path, default=ROOT.parent / "shared/instances"
    )
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seconds", type=float, default=30, help="time cap per solve")
    parser.add_argument("--mebibytes", type=int, default=2048, help="memory cap")
    parser.add_argument("--out", type=Path, default=solver_report.SAVED_RUN.parent)
    arguments = parser.parse_args()
    needs = {"ours": "matplotlib", "ilp": "scipy", "OR-Tools": "ortools"}
    for peer in needs.keys() & {"ours", *arguments.peers}:
        if not importlib.util.find_spec(needs[peer]):
            parser.error(f'{needs[peer]} is missing: pip install ".[benchmark]"')

    cases: list[Case] = []
    for suite in arguments.suites:
        found = list(SUITES[suite](arguments.instances))
        if not found:
            print(
                f"skipping {suite}: no files in {arguments.instances}", file=sys.stderr
            )
        cases += found
    if not cases:
        parser.error("there is nothing to run")
    rows = []
    for number, case in enumerate(cases, 1):
        print(
            f"[{number}/{len(cases)}] {case.name} at {case.budget:g}", file=sys.stderr
        )
        rows += run_case(case, arguments)

    # Times are compared only within a suite, so the others' rows can stay.
    if (earlier := arguments.out / "solver.json").exists():
        ran = {case.suite for case in cases}
        rows += (
            r for r in json.loads(earlier.read_text())["rows"] if r["suite"] not in ran
        )
        rows.sort(key=lambda row: list(SUITES).index(row["suite"]))
    facts = {
        "date": datetime.date.today().isoformat(),
        "machine": f"{describe_machine()}, one thread",
        "caps": f"{arguments.seconds:g} s and {arguments.mebibytes} MiB",
    }
    save_run(arguments.out / "solver.json", facts, rows)
    tables = solver_report.tables({**facts, "rows": rows})
    (arguments.out / "solver.md").write_text(
        "# Solver benchmark results\n\nWritten by `tools/benchmark_solver.py`; "
        f"[the method](../benchmarks.md).\n\n{tables}\n\n![Each solve](solver.png)\n"
    )
    solver_report.plot(rows, arguments.out / "solver.png")
    print(tables)


if __name__ == "__main__":
    main()
