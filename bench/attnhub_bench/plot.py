"""A run as a picture: a bar for each case and pass, from 1 to the best peer's time over attnhub's."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from attnhub_bench.cases import PASSES, UsageError
from attnhub_bench.comparison import Comparison
from attnhub_bench.results import Results

# The background is transparent, and each colour has a contrast of about 4 with both white and a dark page.
INK, WIN, LOSS = "#737b85", "#2f7fd8", "#d9531e"
STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",  # text as text, not outlines
    "svg.hashsalt": "attnhub",  # or the ids are random
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}
LINE_INCHES = 0.2
TITLES = {"forward": "forward", "train": "forward + backward"}


def save_plot(results: Results, path: Path) -> None:
    """In the format that the suffix names."""
    run = Comparison(results.rows)
    ratios = run.speedups()
    if not ratios:
        raise UsageError("there is nothing to plot: no case has times of both attnhub and a peer")
    try:
        from matplotlib import style
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise UsageError("--plot needs matplotlib: pip install 'attnhub[plot]'") from error

    cases = list(dict.fromkeys(case for case, _ in ratios))
    passes = [pass_ for pass_ in PASSES if any((case, pass_) in ratios for case in cases)]
    low, high = min(*ratios.values(), 1), max(*ratios.values(), 1)
    room = max(high / low, 2) ** 0.2  # for the numbers beside the bars
    with style.context(["default", STYLE]):
        figure = Figure(figsize=(8.4, 1.2 + LINE_INCHES * len(cases)), layout="constrained")
        panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
        for axes, pass_ in zip(panels, passes, strict=True):
            _draw_panel(axes, [ratios.get((case, pass_)) for case in cases], low / room, high * room)
            axes.set_title(TITLES[pass_], size=10)
        panels[0].set_yticks(range(len(cases)), cases)
        panels[0].set_ylim(len(cases) - 0.4, -0.6)
        title = f"The best peer's time over attnhub's ({run.ours[0]}), on {results.machine['name']}"
        figure.suptitle(title, size=11)
        figure.supxlabel("Log scale. Right of 1, attnhub is faster; left of it, in orange, slower.", size=9)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_panel(axes: Any, ratios: list[float | None], low: float, high: float) -> None:
    for line, ratio in enumerate(ratios):
        if ratio is not None:
            side, colour, align = (-1, LOSS, "right") if ratio < 1 else (1, WIN, "left")
            axes.barh(line, ratio - 1, left=1, height=0.7, color=colour)
            place = {"xytext": (3 * side, 0), "textcoords": "offset points", "ha": align, "va": "center"}
            axes.annotate(f"{ratio:.2f}", (ratio, line), color=colour, size=9, **place)
    axes.set_xscale("log")
    ticks = [2.0**power for power in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
    axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    axes.set_xlim(low, high)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.set_frame_on(False)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color=INK, alpha=0.25)
    axes.axvline(1, color=INK, linewidth=1)
