"""Filling the templates."""

from __future__ import annotations

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ckpttool._version import __version__
from ckpttool.model.phrases import printable
from ckpttool.ops.report.html.content import Chapter, HeatMap, Number, Table
from ckpttool.ops.report.html.plots import curve_svg, histogram_svg

_PACKAGE = "ckpttool.ops.report.html"
_ROWS_AT_ONCE = 50
_LEVELS = 9  # The style sheet has a colour for each.
_MOST_DECADES = 6


def render(chapters: Sequence[Chapter], title: str) -> bytes:
    """The whole page. The first chapter is its answer."""
    environment = Environment(
        loader=PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(curve_svg=curve_svg, histogram_svg=histogram_svg, scale=_scale, table_data=_table_data)
    style, script = ((files(_PACKAGE) / "templates" / name).read_text("utf-8") for name in ("page.css", "tables.js"))
    page = environment.get_template("page.html").render(
        title=title,
        chapters=chapters,
        version=__version__,
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _visible(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _table_data(table: Table) -> dict[str, Any]:
    """A table as the script takes it. A cell is a text, or a text and a key; NaN sorts as the largest."""

    def cell(value: str | Number | None) -> Any:
        if not isinstance(value, Number):
            return printable(value or "")
        finite = isinstance(value.value, int) or math.isfinite(value.value)
        return [value.text, value.value if finite else "-Infinity" if value.value < 0 else "Infinity"]

    columns = range(len(table.header))
    return {
        "pageSize": _ROWS_AT_ONCE,
        "numeric": [any(isinstance(row.cells[column], Number) for row in table.rows) for column in columns],
        "statuses": Counter(row.status for row in table.rows if row.status).most_common(),
        "rows": [[list(map(cell, row.cells)), row.status, row.tone, row.group] for row in table.rows],
    }


@dataclass(frozen=True)
class _Scale:
    """Logarithmic, since the changes in one model span orders of magnitude."""

    low: float
    high: float
    clipped: bool
    marks: frozenset[str]

    def level(self, share: float) -> int:
        if self.high <= self.low:
            return _LEVELS // 2
        height = (math.log(max(share, self.low)) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return min(int(height * _LEVELS), _LEVELS - 1)

    @property
    def levels(self) -> Sequence[int]:
        return range(_LEVELS) if self.low < self.high else [_LEVELS // 2]


def _scale(heat_map: HeatMap) -> _Scale:
    cells = [cell for grid in heat_map.grids for row in grid.rows.values() for cell in row if cell]
    shares = [cell.share for cell in cells if cell.mark == "moved"] or [1.0]
    low = max(min(shares), max(shares) / 10**_MOST_DECADES)
    return _Scale(low, max(shares), low > min(shares), frozenset(cell.mark for cell in cells))
