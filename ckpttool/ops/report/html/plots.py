"""Curves and histograms as inline SVG.

No text from a file reaches matplotlib, which would read `$...$` as a formula: titles are set by the page.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from ckpttool.ops.report.html.content import Curve, Histogram, Point

# Stand-ins for the style sheet's colours, so that one drawing serves both light and dark.
_COLOURS = {name: f"#0000a{index}" for index, name in enumerate(("dim", "rule", "accent", "after", "best", "bad"))}
_STYLE = {
    "svg.fonttype": "none", "svg.hashsalt": "ckpttool", "font.size": 9, "axes.formatter.useoffset": False,
    "axes.spines.top": False, "axes.spines.right": False, "axes.spines.left": False, "axes.facecolor": "none",
    "axes.grid": True, "axes.grid.axis": "y", "axes.axisbelow": True, "axes.edgecolor": _COLOURS["rule"],
    "grid.color": _COLOURS["rule"], "axes.labelcolor": _COLOURS["dim"], "xtick.color": _COLOURS["dim"],
    "ytick.color": _COLOURS["dim"], "ytick.major.size": 0, "ytick.minor.size": 0, "figure.facecolor": "none",
}  # fmt: skip
_MOST_POINTS = 1200
_LOG_SCALE_RATIO = 200
_LARGEST_DRAWN = 1e150  # matplotlib overflows near the limits of float64.


@contextmanager
def _figure(height: float) -> Iterator[Figure]:
    with matplotlib.style.context(["default", _STYLE]):  # The user's own settings, such as TeX, do not apply.
        yield Figure((5.4, height), layout="constrained")


def _svg(figure: Figure) -> Markup:
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = out.getvalue().partition("<svg")[2]
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"|(?<=<g) id="\w+_\d+"', "", svg)  # Every figure would repeat these ids.
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    return Markup("<svg" + re.sub(r"\s+", " ", svg).replace("<g id=", "<g class="))


def _unit(values: Iterable[float]) -> float:
    return _LARGEST_DRAWN if any(_LARGEST_DRAWN < abs(value) < math.inf for value in values) else 1.0


def _times(unit: float) -> str:
    return "" if unit == 1 else f" (in units of {unit:g})"


def _thinned(points: Sequence[Point]) -> list[Point]:
    """The lowest, the highest and one non-finite point of each stretch, so that no spike or gap is lost."""
    if len(points) <= _MOST_POINTS:
        return list(points)
    kept, length = {points[0], points[-1]}, math.ceil(2 * len(points) / _MOST_POINTS)
    for start in range(0, len(points), length):
        stretch = points[start : start + length]
        finite = sorted((point for point in stretch if math.isfinite(point[1])), key=lambda point: point[1])
        kept.update(finite[:1], finite[-1:], [point for point in stretch if not math.isfinite(point[1])][:1])
    return sorted(kept)


def curve_svg(curve: Curve) -> Markup:
    line = _thinned(curve.line)
    heights = [y for _, y in (*line, *curve.saved) if math.isfinite(y)]
    unit = _unit(heights)
    with _figure(2.6) as figure:
        axes = figure.subplots()

        def mark(name: str, points: Sequence[Point], marker: str, size: float, colour: str, edge: float = 0) -> None:
            """Points with no height go on the lower edge, or the upper one."""
            placed = [(x, y / unit) for x, y in points if math.isfinite(y)]
            loose = [(x, edge) for x, y in points if not math.isfinite(y)]
            for found, transform in (placed, axes.transData), (loose, axes.get_xaxis_transform()):
                if found:
                    shape = "|" if found is loose and marker == "o" else marker
                    (drawn,) = axes.plot(*zip(*found, strict=True), shape, ms=size, color=_COLOURS[colour])
                    drawn.set(transform=transform, clip_on=False, gid=f"mark-{name}", in_layout=False)

        places = [x for x, _ in (*line, *curve.saved, *curve.broken)]
        axes.plot([x for x, _ in line], [y / unit for _, y in line], "-" if len(line) > 1 else ".", lw=1.3,
                  color=_COLOURS["accent"])  # fmt: skip
        if heights and 0 < min(heights) < max(heights) / _LOG_SCALE_RATIO and min(heights) > 1 / _LARGEST_DRAWN:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.margins(y=0.1)
        axes.set_ylim(axes.get_ylim())  # Marks on the edges must not stretch the scale.
        margin = (max(places) - min(places)) * 0.03 or 1
        axes.set_xlim(min(places) - margin, max(places) + margin)
        for points, colour in (curve.best, "best"), (curve.broken, "bad"):
            for x, _ in points:
                axes.axvline(x, color=_COLOURS[colour], lw=1, ls=(0, (3, 3)), zorder=1)
        mark("saved", curve.saved, "o", 5 if len(curve.saved) < 60 else 2.5, "accent")
        mark("nonfinite", [point for point in line if not math.isfinite(point[1])], "v", 6, "bad", edge=1)
        mark("best", curve.best, "*", 13, "best")
        mark("broken", [(x, math.nan) for x, _ in curve.broken], "X", 8, "bad")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=max(places) - min(places) >= 1, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axes.set(xlabel=curve.axis, ylabel=_times(unit), yticks=axes.get_yticks() if heights else [],
                 ylim=axes.get_ylim())  # fmt: skip
        return _svg(figure)


def histogram_svg(histogram: Histogram) -> Markup:
    with _figure(2.1) as figure:
        values, *rest = figure.subplots(1, 1 + bool(histogram.gaps), squeeze=False)[0]
        series = {"accent": histogram.before, "after": histogram.after}
        _draw_counts(values, "value", histogram.low, histogram.high, series)
        for axes in rest:
            _draw_counts(axes, "B - A", -histogram.reach, histogram.reach, {"dim": histogram.gaps})
        return _svg(figure)


def _draw_counts(axes: Axes, label: str, low: float, high: float, series: dict[str, Sequence[int]]) -> None:
    unit = _unit((low, high))
    for colour, counts in series.items():
        edges = np.linspace(low / unit, high / unit, len(counts) + 1)
        is_outline = colour == "after"  # It often lies exactly on the other, which must show through.
        axes.stairs(counts, edges, color=_COLOURS[colour], fill=not is_outline, alpha=1 if is_outline else 0.55)
    axes.set_yscale("symlog", linthresh=1, linscale=0.4)  # A few outliers matter, and a linear scale hides them.
    tallest = max(max(counts) for counts in series.values())
    ticks = [10**power for power in range(0, len(str(tallest)), 1 + len(str(tallest)) // 5)]
    ticks += [tallest] * (1 < tallest < 10)
    axes.set(xlabel=label + _times(unit), yticks=ticks, ylim=(0, 1.5 * tallest + 1))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="x", scilimits=(-4, 5), useOffset=True)
