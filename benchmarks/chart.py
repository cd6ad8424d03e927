"""One chart of the comparison with other systems."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .figures import Row

AHEAD, BEHIND, INK = "#2b6cb0", "#c05621", "#2d3748"


def draw(rows: Sequence[Row], path: Path) -> None:
    """A bar for each row with a target for its ratio. Times are turned over, so that longer is always better."""
    rows = [row for row in rows if row.ratio and row.target and row.target.of == "ratio"]
    powers = [1 if row.target.side == "at least" else -1 for row in rows]
    gains = [row.ratio**power for row, power in zip(rows, powers, strict=True)]
    targets = [row.target.bound**power for row, power in zip(rows, powers, strict=True)]
    labels = [f"{row.work} · {row.against}" for row in rows]

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cohortq", "font.size": 9}):
        figure = Figure(figsize=(9, 1 + 0.32 * len(rows)), layout="constrained")
        axes = figure.subplots()
        colors = [AHEAD if gain >= 1 else BEHIND for gain in gains]
        axes.barh(labels, [gain - 1 for gain in gains], left=1, height=0.6, color=colors)
        axes.scatter(targets, labels, marker="|", s=250, color=INK, label="target", zorder=3)
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.set_xscale("log")
        axes.set(xlim=(min(1, *gains, *targets) / 1.5, max(*gains, *targets) * 1.5), xlabel="times as fast as the peer")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.invert_yaxis()
        axes.secondary_yaxis("right").set_yticks(range(len(rows)), [f"{gain:.3g}" for gain in gains])
        axes.spines["top"].set_visible(False)
        figure.legend(frameon=False, loc="outside lower right")
        figure.savefig(path, metadata={"Date": None})
