"""The chart of docs/performance.md, from the last run's results."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import results

_OURS, _THEIRS = "#2f6fd6", "#9aa3af"


def draw() -> Path:
    """calibfeed beside the first peer of each row."""
    timed: dict[str, results.Row] = {}
    for group in ("docs", "chats", "images"):
        for row in results.load(group):
            if row.ours.name == "calibfeed":
                timed.setdefault(row.work, row)
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes, rows = figure.subplots(), list(timed.values())
    for at, row in enumerate(rows):
        for side, shift, colour in ((row.ours, -0.2, _OURS), (row.other, 0.2, _THEIRS)):
            assert side is not None
            bar = axes.barh(at + shift, side.median, 0.38, color=colour)
            axes.bar_label(bar, [f"{side.median:.3g}  {side.name}"], padding=4, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.work for row in rows])
    axes.set_title("Seconds (shorter is better)", loc="left")
    axes.set(xticks=[], xlim=(0, 1.5 * axes.get_xlim()[1]))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    path = results.SAVED / "performance.png"
    figure.savefig(path, dpi=100)
    return path
