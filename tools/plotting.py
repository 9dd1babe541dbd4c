"""One look for every chart."""

import io
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastssl.runs.metrics import Record

STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for every script
    "text.parse_math": False,  # a class name with dollar signs stays text
}
COLOURS = matplotlib.colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
COSTS = {"seconds": "seconds of training", "petaflops": "PFLOPs"}


@contextmanager
def chart(
    file: io.BytesIO, form: str = "svg", size: tuple[float, float] = (5.2, 3.4), columns: int = 1
) -> Iterator[Any]:
    """Axes to draw on, one a column, saved into `file` when the block ends."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(size, layout="constrained")
        yield figure.subplots(ncols=columns)
        figure.savefig(file, format=form, dpi=150, metadata={"Date": None} if form == "svg" else None)


def short(name: str, length: int = 16) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= length else name[: length - 1] + "…"


def accuracy_against(axes: Axes, methods: dict[str, list[list[Record]]], cost: str) -> None:
    """`methods` holds the metrics of each one's runs. Each run is a faint line, and their mean a bold one."""
    lines = {}
    for colour, (name, runs) in zip(itertools.cycle(COLOURS), methods.items()):
        curves = [np.array(points).T for records in runs if (points := scored_points(records, cost))]
        if not curves:
            continue
        for costs, top1 in curves if len(curves) > 1 else ():
            axes.plot(costs, top1, color=colour, alpha=0.25, lw=1)
        # Runs differ in speed, so the mean is of points that are equally far through each.
        shares = np.linspace(0, 1, max(curve.shape[1] for curve in curves))
        spread = [[np.interp(shares, np.linspace(0, 1, len(values)), values) for values in curve] for curve in curves]
        (lines[name],) = axes.plot(*np.mean(spread, axis=0), ".-", color=colour)
    axes.set(xlabel=COSTS[cost], ylabel="top-1 (%)")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.legend(list(lines.values()), [short(name, 40) for name in lines])


def scored_points(records: list[Record], cost: str) -> list[tuple[float, float]]:
    return [(record[cost], record["top1"]) for record in records if "top1" in record and record.get(cost)]
