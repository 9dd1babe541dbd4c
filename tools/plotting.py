"""One look for every chart."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for every script
    "text.parse_math": False,  # a class name with dollar signs stays text
}


@contextmanager
def chart(file: io.BytesIO, form: str = "svg", size: tuple[float, float] = (5.2, 3.4)) -> Iterator[Axes]:
    """Axes to draw on, saved into `file` when the block ends."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(size, layout="constrained")
        yield figure.subplots()
        figure.savefig(file, format=form, dpi=150, metadata={"Date": None} if form == "svg" else None)
