"""Tables and a plot from the peak benchmark's saved runs."""

from pathlib import Path
from statistics import mean
from typing import Any

from reporting import markdown_table


Row = dict[str, Any]
Kinds = dict[str, list[Row]]


def _by_model(run: dict[str, Any]) -> dict[str, Kinds]:
    models: dict[str, Kinds] = {}
    for row in run["rows"]:
        models.setdefault(row["model"], {}).setdefault(row["kind"], []).append(row)
    return models


def _plan(row: Row) -> str:
    return f"{row['peak'] / 2**20:.1f} MiB, {row['recomputed']:.0%}"


def _lowest(kinds: Kinds) -> list[str]:
    ours, stock = kinds["lowest"][0], min(kinds["stock"], key=lambda row: row["peak"])
    by_hand = _plan(kinds["by hand"][0]) if "by hand" in kinds else "-"
    return [
        _plan(kinds["stock"][-1]),
        _plan(stock),
        by_hand,
        _plan(ours),
    ]


def _limits(kinds: Kinds) -> list[str]:
    limited = kinds["tight"] + kinds["matched"]
    reachable = [row for row in limited if row["predicted"] <= row["peak_limit"]]
    ours = [*limited, *kinds["lowest"], *kinds["share"]]
    errors = [row["peak"] / row["predicted"] for row in ours]
    pairs = list(zip(kinds["matched"], kinds["stock"]))
    worse = sum(a["recomputed"] > b["recomputed"] + 1e-9 for a, b in pairs)
    means = [mean(row["recomputed"] for row in kinds[k]) for k in ("stock", "matched")]
    gradients = [
        max(r["gradient_error"] for r in rows) for rows in (kinds["stock"], ours)
    ]
    return [
        f"{max(row['peak'] / row['peak_limit'] for row in reachable):.3f}",
        f"{min(errors):.3f} to {max(errors):.3f}",
        f"{means[0]:.0%} / {means[1]:.0%}",
        f"{worse} of {len(pairs)}",
        f"{gradients[0]:.0e} / {gradients[1]:.0e}",
    ]


def _step_times(kinds: Kinds) -> list[str]:
    lowest = kinds["lowest"][0]["step_seconds"] / kinds["stock"][-1]["step_seconds"]
    pairs = zip(kinds["matched"], kinds["stock"])
    matched = mean(a["step_seconds"] / b["step_seconds"] for a, b in pairs)
    return [f"{lowest:.2f}x", f"{matched:.2f}x"]


# A CPU step of these small models is too short and noisy to compare.
_CUDA_TABLES = [
    ("Step time", _step_times, "Lowest over stock's highest budget|At stock's peak")
]
_TABLES = [
    (
        "Peak and recomputation of the lowest plans",
        _lowest,
        "Stock, highest budget|Stock, lowest|Each layer by hand|Ours, lowest",
    ),
    (
        "With `peak_limit` set to each stock plan's peak, and just above our lowest",
        _limits,
        "Most peak over limit|Peak over predicted|Mean recomputed, stock / ours"
        "|Worse than stock|Gradient error, stock / ours",
    ),
]


def page(runs: dict[str, dict[str, Any]], first_sections: list[str]) -> str:
    parts = [
        "# Peak benchmark results",
        "Written by `tools/benchmark_peak.py`; [the method](../benchmarks.md).",
        *first_sections,
    ]
    for name, run in runs.items():
        budgets = sorted(
            {row["budget"] for row in run["rows"] if row["kind"] == "stock"}
        )
        parts.append(f"## Run `{name}`")
        parts.append(
            f"`{run['backend']}` on {run['machine']}. Stock budgets: {budgets}."
        )
        for title, cells, header in _TABLES + _CUDA_TABLES * (
            run.get("device") == "cuda"
        ):
            rows = [[model, *cells(kinds)] for model, kinds in _by_model(run).items()]
            parts += [f"{title}:", markdown_table(["Model", *header.split("|")], rows)]
    return "\n\n".join(parts) + "\n"


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    model, kinds = next(iter(_by_model(run).items()))
    ours = [
        row for kind in ("lowest", "tight", "share", "matched") for row in kinds[kind]
    ]
    series = [
        ("stock, at each budget", kinds["stock"], "o", "tab:red"),
        ("checkpointing each layer by hand", kinds.get("by hand", []), "s", "black"),
        ("torch_overlay", sorted(ours, key=lambda row: row["peak"]), "o-", "tab:blue"),
    ]
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, rows, style, colour in series:
        peaks = [row["peak"] / 2**20 for row in rows]
        shares = [100 * row["recomputed"] for row in rows]
        axes.plot(peaks, shares, style, color=colour, label=label, markersize=5)
    for row in kinds["stock"]:
        spot = row["peak"] / 2**20, 100 * row["recomputed"]
        axes.annotate(
            f"{row['budget']:g}", spot, (5, 3), textcoords="offset points", fontsize=8
        )
    axes.set(xlabel="measured peak, MiB", ylabel="forward FLOPs recomputed, %", xlim=0)
    axes.set_title("{}, {} layers: lower left is better".format(*model.split(":")))
    figure.legend(loc="outside lower center", ncols=3, fontsize=9)
    figure.savefig(path, dpi=110)
