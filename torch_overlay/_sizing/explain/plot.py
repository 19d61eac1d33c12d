"""Pictures of a frontier, and of what fits a device."""

from typing import Any

from .frontier import Frontier


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "plotting needs matplotlib: pip install matplotlib"
        ) from error
    return Figure(figsize=(width, height), layout="constrained")


def draw_ways(
    curves: dict[str, list[tuple[int, float]]], length: int | None, limit: str
) -> Any:
    figure = new_figure(7, 4)
    axes = figure.subplots()
    for name, points in curves.items():
        if points:
            (line,) = axes.plot(*zip(*points), ".-", label=f"{name}: {points[-1][0]:,}")
            axes.plot(*points[-1], "o", color=line.get_color())
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=f"batch, at a length of {length}" if length else "batch", ylim=0)
    axes.set(
        ylabel="estimated time, over no recomputation", title=f"What fits in {limit}"
    )
    if any(curves.values()):
        axes.legend(title="largest batch", ncols=2, fontsize="small")
    return figure


def draw(frontier: Frontier) -> Any:
    points = frontier.points
    name, unit = ("GiB", 2**30) if points[-1].peak > 2**31 else ("MiB", 2**20)
    figure = new_figure(11, 4)
    trade_off, timeline = figure.subplots(1, 2)
    peaks = [point.peak / unit for point in points]
    trade_off.plot(
        peaks, [100 * point.recomputed for point in points], ".-", color="gray"
    )
    shown = {
        0: "lowest peak",
        len(points) * 2 // 3: "between",
        len(points) - 1: "default",
    }
    for index, label in shown.items():
        point = points[index]
        ops = range(-point.backward_begins, len(point.memory) - point.backward_begins)
        (line,) = timeline.plot(
            ops, [m / unit for m in point.memory], lw=0.8, label=label
        )
        trade_off.plot(
            peaks[index], 100 * point.recomputed, "o", color=line.get_color()
        )
    trade_off.set(xlabel=f"peak, {name}", ylabel="forward FLOPs recomputed, %")
    trade_off.set(title="What each peak costs", xlim=0)
    timeline.axvline(0, color="gray", lw=0.5)
    timeline.set(xlabel="ops from the start of the backward", ylabel=f"held, {name}")
    timeline.set(title="Memory over one step", ylim=0)
    timeline.legend()
    return figure
