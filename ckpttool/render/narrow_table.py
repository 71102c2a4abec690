"""A table that is too wide for the screen. It may take more lines or leave out spare columns, but no cell is cut."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from ckpttool.render.cells import GAP, Styled, Table, like, span, width_of
from ckpttool.render.wrapping import words, wrapped

Line = list[str]
_LEAST_ROOM = 16  # For a column of names.
_LEAST_REMARK_ROOM = 28


def narrowed(table: Table, widths: Sequence[int], width: int) -> tuple[Iterable[Line], Sequence[int]]:
    """The lines, and the spare columns that they leave out: as few as keep the table from growing longer."""
    count = len(widths)
    if not (table.spare or table.split):
        return _lines(table, widths, width, count), ()
    tried = []
    for dropped in (table.spare[:number] for number in range(len(table.spare) + 1)):
        kept = [0 if column in dropped else each for column, each in enumerate(widths)]
        for beside in (count, count - 1) if table.remark else (count,):
            tried.append((list(_lines(table, kept, width, beside)), dropped))
    headings = max(1, len(table.rows) // 5) if table.split else 0  # A few cost less than a column does.
    return min(tried, key=lambda each: max(len(each[0]), len(table.rows) + headings))


def _lines(table: Table, widths: Sequence[int], width: int, beside: int) -> Iterator[Line]:
    """The names take the room that the others of the first `beside` columns leave. A column of no width is left out."""
    widths, at, count = list(widths), table.name, len(widths) - table.remark
    names = [row[at] for row in table.rows]
    room = width - table.indent - (span(widths[: beside if table.split else count]) - widths[at])
    headings: dict[int, str] = {}
    if widths[at] > room:
        if table.split:
            headings = _shorten(names, max(room, _LEAST_ROOM), table.split)
        widths[at] = max([1, *(length for length in map(width_of, names) if length <= max(room, _LEAST_ROOM))])
    places = _places(widths[:count], table.indent, width)
    remark_start = max(start + widths[column] for column, start in places) + GAP
    name_start = dict(places).get(at, table.indent)

    for index, row in enumerate(table.rows):
        if index in headings:
            yield [" " * min(name_start, width - width_of(headings[index])), Styled(headings[index], "accent")]
        line: Line = []
        used = 0
        for column, start in places:
            if cell := names[index] if column == at else row[column]:
                length = width_of(cell)
                place = start + widths[column] - length if column in table.right else start
                if place + length > width:  # Too long for its column: it goes below, and as far left as it must.
                    place = max(min(place, table.indent + 2 * GAP, width - length), 0)
                if line and place < used + GAP:
                    yield line
                    line, used = [], 0
                line += " " * (place - used), cell
                used = place + length
        if table.remark and (remark := row[-1]):
            yield from _with_remark(line, used, remark, (remark_start, name_start + 2 * GAP), width)
        else:
            yield line


def _with_remark(line: Line, used: int, remark: str, starts: tuple[int, int], width: int) -> list[Line]:
    """The remark begins at the first of `starts` if there is room on the line, or else below at the second."""
    needed = max(min(width_of(remark), _LEAST_REMARK_ROOM), *map(width_of, words(remark)))
    fits = used < starts[0] <= width - needed
    start = starts[0] if fits else starts[1]
    first, *rest = wrapped([" " * start, remark], width, start)
    return [[*line, like(remark, "".join(first)[used:])], *rest] if fits else [line, first, *rest]


def _places(widths: Sequence[int], indent: int, width: int) -> list[tuple[int, int]]:
    """Each column, and where it starts. Those that would cross the edge go on in a further line of every row."""
    places: list[tuple[int, int]] = []
    start = indent
    for column, length in enumerate(widths):
        if length:
            if places and start + length > width:
                start = indent + 2 * GAP
            places.append((column, start))
            start += length + GAP
    return places


def _shorten(names: list[str], room: int, split: str) -> dict[int, str]:
    """Moves the start of each name that is too long into a heading. Gives the headings, by their first rows."""

    def is_under(heading: str, index: int) -> bool:
        name = names[index]
        return name.startswith(heading) and 0 < width_of(name[len(heading) :]) <= room - GAP

    def run(heading: str, rows: range) -> int:
        return next((count for count, index in enumerate(rows) if not is_under(heading, index)), len(rows))

    headings: dict[int, str] = {}
    done = 0  # The rows before this one are settled.
    for index, name in enumerate(names):
        if index < done or width_of(name) <= room:
            continue
        # Not inside the `..` of a folded range.
        ends = re.compile(rf"(?<!\.)[{re.escape(split)}](?!\.)").finditer(name, max(len(name) - room, 0))
        starts = [start for end in ends if is_under(start := name[: end.end()], index)]
        if starts:
            rest = range(index, len(names))
            heading = max(starts, key=lambda start: (run(start, rest), _neatness(start)))
            first = index - run(heading, range(index - 1, done - 1, -1))
            done = index + run(heading, rest)
            headings[first] = heading
            names[first:done] = [" " * GAP + each[len(heading) :] for each in names[first:done]]
    return headings


def _neatness(heading: str) -> int:
    """A path reads best as its whole folder, and a tensor's name when it is parted after the layer's number."""
    return len(heading) if heading.endswith("/") else heading[-2:-1] in "}0123456789"
