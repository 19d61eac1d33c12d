"""Tables and a plot from the solver benchmark's saved output."""

from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from reporting import markdown_table, RESULTS


SAVED_RUN = RESULTS / "solver.json"

Row = dict[str, Any]

_NEGLIGIBLE_LOSS = 1e-6
_HEADER = [
    *("Solver", "Answered", "Fit", "Overrun of the others: median / worst"),
    "Of those that fit: best / within 1e-6",
    "Their value lost: median / worst",
    *("Time over ours", "Slowest", "Most added memory"),
]


def _distinct(rows: list[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def _select(rows: list[Row], **wanted: str) -> list[Row]:
    return [row for row in rows if all(row[key] == v for key, v in wanted.items())]


def _time_ratio(rows: list[Row], peer: str) -> float | None:
    """Return the geometric mean of the peer's time over ours, where both answered."""
    pairs = zip(_select(rows, peer=peer), _select(rows, peer="ours"))
    ratios = [
        a["seconds"] / b["seconds"] for a, b in pairs if "seconds" in a.keys() & b
    ]
    return geometric_mean(ratios) if ratios else None


def suite_table(rows: list[Row], suite: str) -> str:
    rows = _select(rows, suite=suite)
    lines = []
    for peer in _distinct(rows, "peer"):
        tried = _select(rows, peer=peer)
        done = [row for row in tried if "seconds" in row]
        line = [peer, f"{len(done)} of {len(tried)}"]
        if done:
            overruns = [row["overrun"] for row in done if row["overrun"]]
            losses = [row["value_lost"] for row in done if not row["overrun"]]
            nearly_best = sum(lost < _NEGLIGIBLE_LOSS for lost in losses)
            line += [
                str(len(losses)),
                _median_and_worst(overruns, ".2%"),
                f"{losses.count(0)} / {nearly_best}",
                _median_and_worst(losses, ".1e"),
                f"{_time_ratio(rows, peer) or 0:.3g}x",
                f"{max(row['seconds'] for row in done):.3g} s",
                f"{max(row['added_mib'] for row in done):.0f} MiB",
            ]
        lines.append(line + ["-"] * (len(_HEADER) - len(line)))
    return markdown_table(_HEADER, lines)


def _median_and_worst(numbers: list[float], style: str) -> str:
    if not any(numbers):
        return "none" if numbers else "-"
    return f"{median(numbers):{style}} / {max(numbers):{style}}"


def model_table(rows: list[Row]) -> str:
    rows = _select(rows, suite="models")
    peers = _distinct(rows, "peer")[1:]
    lines = []
    for name in _distinct(rows, "name"):
        model = _select(rows, name=name)
        ours = geometric_mean(row["seconds"] for row in _select(model, peer="ours"))
        ratios = [_time_ratio(model, peer) for peer in peers]
        cells = [f"{ratio:.3g}x" if ratio else "-" for ratio in ratios]
        lines.append([name, f"{ours * 1000:.2f} ms", *cells])
    return markdown_table(["Model", "Ours", *peers], lines)


def tables(run: dict[str, Any]) -> str:
    sections = [f"Measured on {run['machine']}. Caps per solve: {run['caps']}."]
    for suite in _distinct(run["rows"], "suite"):
        sections += [f"## Suite `{suite}`", suite_table(run["rows"], suite)]
        if suite == "models":
            sections += ["Each peer's time over ours:", model_table(run["rows"])]
    return "\n\n".join(sections)


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = _select(rows, suite=rows[0]["suite"])
    names, peers = _distinct(rows, "name"), _distinct(rows, "peer")
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = [
        ("seconds", "time per solve, s", "log"),
        ("added_mib", "added peak memory, MiB", "linear"),
        ("overrun", "budget overrun, fraction", "linear"),
        ("value_lost", "value lost, fraction", "linear"),
    ]
    for axes, (key, label, scale) in zip(
        figure.subplots(2, 2, sharex=True).flat, panels
    ):
        for offset, peer in enumerate(peers):
            done = [row for row in _select(rows, peer=peer) if key in row]
            xs = [names.index(row["name"]) + (offset - 3) / 10 for row in done]
            axes.scatter(xs, [row[key] for row in done], s=12, label=peer)
        axes.set(ylabel=label, yscale=scale)
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=7
    )
    figure.savefig(path, dpi=90)
