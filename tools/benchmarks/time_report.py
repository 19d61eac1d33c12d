"""Step time against total peak: the ways that are raced, their table and their plot."""

from pathlib import Path
from typing import Any
from unittest import mock

from reporting import markdown_table

import torch
from benchmarks.race import Race, Row, spread_of
from benchmarks.subjects import SUBJECTS
from torch_overlay._patching import peak_choice


_STOCK_BUDGETS = (0.7, 0.4, 0.1)
_SERIES = {
    "stock": ("stock, at each budget", "o", "tab:red"),
    "checkpointed": ("layers checkpointed by hand", "s", "black"),
    "tiled": ("loss tiled by hand", "D", "tab:gray"),
    "chunker": ("auto_chunker", "^", "tab:orange"),
    "ours": ("torch_overlay", "o-", "tab:blue"),
}


def rows(name: str, backend: str, device: str, rounds: int) -> list[Row]:
    torch.compiler.reset()
    torch.manual_seed(0)
    subject = SUBJECTS[name]().to(device, torch.float32)
    race = Race(subject, backend, cold=name == "floor")
    # The first compile in a process pays for imports, and for probing the compiler.
    race.compile(torch.sin)(torch.ones(8, device=device, requires_grad=True))
    race.add_stock()
    if name == "floor":
        _enter_for_the_floor(race)
    else:
        _enter_for_the_trade_off(race)
    return [{"model": subject.title, **row} for row in race.run(rounds)]


def _enter_for_the_trade_off(race: Race) -> None:
    for budget in _STOCK_BUDGETS:
        race.add_ours(race.add_stock(budget))
    race.add_ours(race.add_by_hand())
    if race.subject.has_vocabulary:
        race.add_by_hand(layers=False, tiles=True)
        if chunker := race.add_auto_chunker():
            race.add_ours(chunker)
            race.add_auto_chunker(layers=True)
        race.add_ours(race.add_by_hand(tiles=True))
    race.add_ours(None)


def _enter_for_the_floor(race: Race) -> None:
    race.add_by_hand(tiles=True)
    if chunker := race.add_auto_chunker():
        race.add_ours(chunker)
    race.add_ours(None)
    race.add_ours(None, ", logits returned too", race.subject.with_logits)
    with mock.patch.object(peak_choice, "may_tile", lambda: False):
        race.add_ours(None, ", with tiling off")


def section(name: str, run: dict[str, Any]) -> str:
    header = "Way|Total peak, MiB|Above rest|Recomputed|Step time|Gradient error"
    is_cold = name.startswith("floor")
    cells = [
        [
            row["way"],
            *(f"{row[key] / 2**20:.1f}" for key in ("total", "peak")),
            f"{row['recomputed']:.0%}",
            spread_of(row),
            f"{row['error']:.0e}",
            *[f"{row['first_seconds']:.0f}"] * is_cold,
        ]
        for row in run["rows"]
    ]
    table = markdown_table(header.split("|") + ["First step, s"] * is_cold, cells)
    return (
        f"## {run['rows'][0]['model']}, run `{name}`\n\n"
        f"`{run['backend']}` on {run['machine']}.\n\n{table}"
    )


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(1 + 3.4 * len(runs), 9), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(runs), squeeze=False, sharey=True)
    handles = {}
    for axes, run in zip(panels, runs):
        for kind, (label, style, colour) in _SERIES.items():
            chosen = [row for row in run["rows"] if row["kind"] == kind]
            if chosen := sorted(chosen, key=lambda row: row["total"]):
                times = [row["time_quartiles"] for row in chosen]
                handles[label] = axes.errorbar(
                    [row["total"] / 2**20 for row in chosen],
                    [middle for _, middle, _ in times],
                    list(zip(*((m - low, high - m) for low, m, high in times))),
                    fmt=style,
                    color=colour,
                    markersize=5,
                    elinewidth=0.6,
                )
        axes.set_title(run["rows"][0]["model"], fontsize=10)
        axes.set_xlabel("total peak, MiB")
    panels[0].set_ylabel("step time over PyTorch's default plan's")
    figure.suptitle("Lower left is better. Bars are quartiles.", fontsize=10)
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=5, fontsize=8
    )
    figure.savefig(path, dpi=110)
