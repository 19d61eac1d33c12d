"""The frontier as a picture."""

from typing import Any

from .frontier import Frontier


def draw(frontier: Frontier) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "plotting needs matplotlib: pip install matplotlib"
        ) from error

    points = frontier.points
    name, unit = ("GiB", 2**30) if points[-1].peak > 2**31 else ("MiB", 2**20)
    figure = Figure(figsize=(11, 4), layout="constrained")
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
