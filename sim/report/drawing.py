"""How charts look, and how they become SVG."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from sim.report.outline import printable
from ssdcache.arrays import Array

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F", "#B8A800")
MARKERS = "osD^vP<>X"
COLUMN_INCHES = 6.4
_BUCKETS = 500
_MOST_BARS = 30
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "font.size": 10,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "svg.fonttype": "none",
    # A table may be named $x$.
    "text.parse_math": False,
    "text.usetex": False,
}


class Chart(NamedTuple):
    title: str
    draw: Callable[[Any], None]  # on matplotlib's axes
    inches: tuple[float, float] = (COLUMN_INCHES, 3.6)
    note: str = ""
    folded_under: str = ""  # a heading at the end of the page, where it opens on a click


def as_svg(chart: Chart, number: int) -> str:
    with _styled(number):
        figure = Figure(figsize=chart.inches, layout="constrained")
        axes = figure.subplots()
        chart.draw(axes)
        if len(labels := axes.get_legend_handles_labels()[1]) > 1:
            narrow = max(map(len, labels)) > 20 and chart.inches[0] <= COLUMN_INCHES
            figure.legend(loc="outside upper left", ncols=2 if narrow else 5, fontsize=9)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    svg = text.getvalue()
    # Matplotlib numbers its groups from 1 in every figure, and a page may not repeat an ID.
    return re.sub(r'<g id="[\w.]+_\d+"', "<g", svg[svg.index("<svg") :])


def thinned(steps: Array, values: Array) -> tuple[Array, Array]:
    """At most a thousand points or so: each stretch's lowest and highest, so spikes are kept."""
    if len(steps) <= 2 * _BUCKETS:
        return steps, values
    edges = np.linspace(0, len(steps), _BUCKETS + 1).astype(int)
    stretches = zip(edges, np.split(values, edges[1:-1]), strict=False)
    kept = np.unique([[start + part.argmin(), start + part.argmax()] for start, part in stretches])
    return steps[kept], values[kept]


def lines(axes: Any, steps: Array, series: Mapping[str, Array], unit: str) -> None:
    for at, (name, values) in enumerate(series.items()):
        # The first is the wider, so that it shows where another lies on top of it.
        style = {"linewidth": 0.9 if at else 2, "marker": "o" if len(steps) < 20 else ""}
        axes.plot(*thinned(steps, values), label=name, clip_on=False, zorder=3, **style)
    axes.set(xlabel="step", ylabel=unit)
    start_at_zero(axes)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    plain_numbers(axes.xaxis, axes.yaxis)


def against_size(
    axes: Any, curves: Mapping[str, Sequence[tuple[int, float]]], unit: str, from_zero: bool = True
) -> None:
    """A line for each name, through its points of (L1's rows, value)."""
    colours = cycle(COLOURS)
    for (name, points), marker in zip(curves.items(), cycle(MARKERS)):
        optimal = name.startswith("belady")
        axes.plot(
            *zip(*sorted(points), strict=True),
            # Matplotlib leaves a label that starts with an underscore out of the legend.
            label=(" " if name.startswith("_") else "") + printable(name)[:40],
            color="black" if optimal else next(colours),
            linestyle="--" if optimal else "-",
            marker=marker,
            markersize=4,
        )
    axes.set(xscale="log", xlabel="L1, rows (log scale)", ylabel=unit)
    if from_zero:
        start_at_zero(axes)
    low, high = axes.get_xlim()
    subs = (1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else range(1, 10)
    axes.xaxis.set_major_locator(LogLocator(subs=subs))
    plain_numbers(axes.xaxis, axes.yaxis)


def bars(axes: Any, names: Sequence[str], series: Mapping[str, Sequence[float]], unit: str) -> None:
    """Horizontal, so that long names stay readable. Of too many, the largest are shown."""
    values = np.array(list(series.values()), float)
    shown = np.sort(np.argsort(-values.sum(axis=0), kind="stable")[:_MOST_BARS])
    thickness = 0.8 / len(series)
    for at, name in enumerate(series):
        places = np.arange(len(shown)) - 0.4 + thickness * (at + 0.5)
        axes.barh(
            places,
            values[at, shown],
            thickness,
            label=name,
            hatch="//" if at % 2 else "",
            edgecolor="white",
            linewidth=0,
        )
    axes.set_yticks(range(len(shown)), [printable(names[at])[:40] for at in shown])
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    axes.set_xlabel(
        unit if len(shown) == len(names) else f"{unit} (the largest {len(shown)} of {len(names)})"
    )
    axes.figure.set_figheight(max(3.6, 1 + 0.2 * len(shown)))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    plain_numbers(axes.xaxis)


def start_at_zero(axes: Any) -> None:
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])


def plain_numbers(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(FuncFormatter(lambda *_: ""))


@contextmanager
def _styled(number: int) -> Iterator[None]:
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": str(number)}), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield
