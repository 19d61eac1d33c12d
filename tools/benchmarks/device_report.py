"""The rows of ``check_device.py``. Each change is saved, in case it is cut short."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from reporting import markdown_table, save_run


Row = dict[str, Any]

_VERDICTS = {True: "pass", False: "FAIL", None: "skip"}
# They are long, so only the JSON and `details` have them.
_DETAILS = ("status", "kernels")


def _size(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


# The figures that need a unit or a longer name, in the order in which they are shown.
_SHOWN: dict[str, Callable[[Any], str]] = {
    "limit": lambda size: f"limit {_size(size)}",
    "peak": lambda size: f"peak {_size(size)}",
    "highest": lambda size: f"highest {_size(size)}",
    "reserved": lambda size: f"reserved {_size(size)}" if size else "",
    "seconds": lambda seconds: f"step {1000 * seconds:.1f} ms",
    "slowest": lambda seconds: f"slowest {1000 * seconds:.1f} ms",
    "ratio": "{:.3f} of the quickest peer's".format,
    "peak error": lambda size: f"the emulator's peak is {size / 2**20:+.0f} MiB off",
    "step error": "its step {:+.0%}".format,
    "steps": "{} steps".format,
    "compiles": lambda count: f"{count} compiles" if count else "",
    "lowered": lambda count: f"{count} lowered" if count else "",
    "until steady": "steady after {:.0f} s".format,
    "in all": "{:.0f} s in all".format,
    "out of memory": lambda _: "out of memory",
}
_HIDDEN = {"case", "passed", "planned", "CUDA graphs", *_DETAILS, *_SHOWN}


def _figures(row: Row) -> str:
    shown = [show(row[key]) for key, show in _SHOWN.items() if key in row]
    others = [f"{key}: {value}" for key, value in row.items() if key not in _HIDDEN]
    return "; ".join(filter(None, shown + others)).replace("\n", " ")


def _line(row: Row) -> str:
    return f"{_VERDICTS[row['passed']]} {row['case']}: {_figures(row)}"


class Report:
    def __init__(self, stem: Path, machine: str, preface: str) -> None:
        self._stem, self._machine, self._preface = stem, machine, preface
        self._rows: list[Row] = []

    @property
    def failed(self) -> bool:
        return any(row["passed"] is False for row in self._rows)

    def put(self, case: str, row: Row, before: str | None = None) -> None:
        """Add or replace a row. One that does not say if it passed has not ended."""
        unfinished = {} if "passed" in row else {"error": "not finished"}
        row = {"case": case, "passed": False} | row | unfinished
        if (index := self._index(case)) < len(self._rows):
            self._rows[index] = row
        else:
            self._rows.insert(self._index(before), row)
        self._save()

    def amend(self, case: str, figures: Row) -> None:
        self._rows[self._index(case)] |= figures
        self._save()

    def remove(self, case: str) -> None:
        del self._rows[self._index(case)]
        self._save()

    def announce(self, case: str) -> None:
        print(f"ended: {case}", flush=True)

    def details(self) -> str:
        return "\n".join(
            f"\n{row['case']}, {key}:\n{row[key]}"
            for row in self._rows
            for key in _DETAILS
            if key in row
        )

    def table(self) -> str:
        return "\n".join([f"\n{self._machine}", *map(_line, self._rows)])

    def _index(self, case: str | None) -> int:
        cases = [row["case"] for row in self._rows]
        return cases.index(case) if case in cases else len(cases)

    def _save(self) -> None:
        save_run(
            self._stem.with_suffix(".json"), {"machine": self._machine}, self._rows
        )
        cells = [[r["case"], _VERDICTS[r["passed"]], _figures(r)] for r in self._rows]
        self._stem.with_suffix(".md").write_text(
            f"{self._preface} {self._machine}.\n\n"
            f"{markdown_table(['Case', 'Result', 'Figures'], cells)}\n"
        )
