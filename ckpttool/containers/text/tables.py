"""Tables of numbers, read as people and spreadsheets really save them."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ckpttool.containers.text.files import malformed, parse_json, read_text, strict_json

Record = dict[str, Any]
_DELIMITERS = (",", ";", "\t", "|")
_PLAIN = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+)?,\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DOT_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_SPACE_GROUPED = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3}(?!\d))")
_WRAPPED = re.compile(r"(?:tensor|np\.\w+)\(([^,()]+)(?:,.*)?\)")
_REMARK = re.compile(r"^[ \t]*(#|//|```).*$", re.MULTILINE)
_JSON_START = re.compile(r'\s*(\{|\[\s*[]{["\d])')
_NOT_SPACE = re.compile(r"\S")
_IDENTIFIER = re.compile(r"(?<![a-z])(id|hash|name|checkpoint)$", re.IGNORECASE)  # Its text may look like a number.
_MOST_TITLE_ROWS = 50
_EMPTY = {"", "na", "n/a", "#n/a", "none", "null", "-", "--"}


def read_records(path: Path) -> list[Record]:
    """The rows of a CSV, JSON or JSON Lines file. Numbers are floats, and empty cells are left out."""
    text = read_text(path)
    bare = _REMARK.sub("", text)
    if _JSON_START.match(bare):
        return [_flat(record) for record in _json_records(path, strict_json(bare))]
    return _csv_records(path, text)


def _json_records(path: Path, text: str) -> Iterator[Record]:
    values = _json_values(path, text)
    first = list(islice(values, 2))
    for row in _rows_of(first[0]) if len(first) == 1 else chain(first, values):
        if not isinstance(row, dict):
            remedy = 'Write rows such as {"step": 100, "val_loss": 0.5}'
            raise malformed(path, "its JSON is not a list of rows", remedy)
        yield row


def _json_values(path: Path, text: str) -> Iterator[Any]:
    position, decoder = 0, json.JSONDecoder()
    while start := _NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            if position == 0:
                parse_json(path, text)
            if "\n" not in text[start.start() :]:  # A line that is still being written.
                return
            line = text.count("\n", 0, start.start()) + 1
            raise malformed(path, f"line {line} is not JSON", "Fix or remove that line") from None
        yield value


def _rows_of(value: Any) -> list[Any]:
    """One JSON value as rows: a list of them, a wrapper around one, columns, rows by step, or a single row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = {key: each for key, each in value.items() if isinstance(each, list) and each}
    if tables := [each for each in lists.values() if isinstance(each[0], dict)]:
        return [row for table in tables for row in table]
    if lists:
        return _rows_of_columns(lists) or [value]
    if value and all(_PLAIN.fullmatch(key) and isinstance(each, dict) for key, each in value.items()):
        return [{"step": float(key), **each} for key, each in value.items()]
    return [value]


def _rows_of_columns(columns: dict[str, list[Any]]) -> list[Record]:
    """Each is a list of values, or of pairs of a step and a value."""
    if all(isinstance(point, list) and len(point) == 2 for points in columns.values() for point in points):
        return [{"step": step, name: value} for name, points in columns.items() for step, value in points]
    if len({len(each) for each in columns.values()}) > 1:
        return []
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _flat(record: Record, prefix: str = "") -> Record:
    flat: Record = {}
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count("/") < 3:
            flat |= _flat(value, prefix if key == "metrics" else f"{prefix}{key}/")
        elif type(value) in (int, float) or (isinstance(value, str) and _PLAIN.fullmatch(value.strip())):
            flat[sys.intern(prefix + key.strip())] = float(str(value))
        elif isinstance(value, str):
            flat[prefix + key.strip()] = value
    return flat


def _csv_table(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """The line and cells of each row, from the column names on, under the delimiter that explains them best."""
    try:
        samples = {each: list(islice(_split(text, each), _MOST_TITLE_ROWS + 5)) for each in _DELIMITERS if each in text}
        headers = {each: index for each, rows in samples.items() if (index := _header_index(rows)) is not None}
        if not headers:
            remedy = "Start the table with names, such as step,val_loss"
            raise malformed(path, "no row of column names was found", remedy)
        delimiter = max(headers, key=lambda each: _fit(samples[each][headers[each] :]))
        return list(islice(_split(text, delimiter), headers[delimiter], None))
    except csv.Error as error:
        raise malformed(path, f"it is not a CSV table ({error})", "Save it as CSV") from error


def _refuse_misshapen(path: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> None:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise malformed(path, f"two columns are named {twice[0]}", "Rename one of them")
    for line, cells in rows:
        if any(cells[len(header) :]):
            detail = f"line {line} has {len(cells)} cells under {len(header)} column names"
            raise malformed(path, detail, "Quote numbers with a decimal comma, or separate cells with semicolons")


def _csv_records(path: Path, text: str) -> list[Record]:
    (_, header), *rows = _csv_table(path, text)
    if rows and not text.endswith("\n") and len(rows[-1][1]) < len(header):  # A row that is still being written.
        rows.pop()
    rows = [(line, cells) for line, cells in rows if cells != header]  # A resumed training may write it again.
    _refuse_misshapen(path, header, rows)
    numbers = _Numbers(path, [cell for _, cells in rows for cell in cells])
    records = [
        {name: numbers.read(cell, line) for name, cell in zip(header, cells, strict=False) if name and _filled(cell)}
        for line, cells in rows
    ]
    _refuse_mixed_columns(path, [line for line, _ in rows], records)
    return records


def _fit(rows: list[tuple[int, list[str]]]) -> tuple[bool, int]:
    """How well a delimiter explains a table: whether the rows under the names start with numbers, and its width."""
    return any(_is_number(cell) for _, cells in rows[1:5] for cell in cells[:2]), sum(map(bool, rows[0][1]))


def _filled(cell: str) -> bool:
    return cell.lower() not in _EMPTY


def _refuse_mixed_columns(path: Path, lines: list[int], records: list[Record]) -> None:
    """A cell such as `0.5 dB` among numbers is a score that would otherwise be dropped without a word."""
    numeric = {name for record in records for name, value in record.items() if isinstance(value, float)}
    numeric = {name for name in numeric if not _IDENTIFIER.search(name)}
    for line, record in zip(lines, records, strict=True):
        for name in numeric.intersection(record):
            if isinstance(value := record[name], str) and len(record) > 1 and any(map(str.isdigit, value)):
                raise malformed(path, f"line {line} has {value!r} for {name}, which is not a number", "Fix that cell")


def _split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield reader.line_num, stripped


def _is_number(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in (_PLAIN, _DECIMAL_COMMA, _GROUPED))


def _header_index(rows: list[tuple[int, list[str]]]) -> int | None:
    """The widest row of names before the numbers start. What is above it is a title."""
    best, widest = None, 1
    for index, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        if any(map(_is_number, cells)) or next(filter(None, cells))[0].isdigit():
            if best is not None and len(cells) >= widest:
                break
            continue
        width = sum(_filled(cell) and cell[0] not in "([" for cell in cells)  # A row of units has no names.
        is_named = any(map(str.isdigit, cells[0]))  # A row such as `epoch_1.pt,#DIV/0!` is no better header.
        if width > widest or (width == widest and best is not None and not is_named):
            best, widest = index, width
    return best


class _Numbers:
    """Reads a table's numbers. Whether a comma is a decimal sign is decided once, from the whole table."""

    def __init__(self, path: Path, cells: list[str]) -> None:
        cells = [self._bare(cell) for cell in cells]
        self._path = path
        self._commas = any(_DECIMAL_COMMA.fullmatch(cell) and not _GROUPED.fullmatch(cell) for cell in cells)
        dotted = (cell for cell in cells if "." in cell and (_PLAIN.fullmatch(cell) or _GROUPED.fullmatch(cell)))
        self._points = any(not _DOT_GROUPED.fullmatch(cell) for cell in dotted)

    @staticmethod
    def _bare(cell: str) -> str:
        cell = wrapped[1] if (wrapped := _WRAPPED.fullmatch(cell)) else cell
        return _SPACE_GROUPED.sub("", cell.replace("\u2212", "-"))

    def read(self, cell: str, line: int) -> float | str:
        text = self._bare(cell)
        if text.endswith("%") and isinstance(share := self.read(text[:-1].strip(), line), float):
            return share / 100
        if self._commas and not self._points and _DOT_GROUPED.fullmatch(text):
            return float(text.replace(".", ""))
        if _PLAIN.fullmatch(text):
            return float(text)
        if _GROUPED.fullmatch(text) and "." not in text and text.count(",") == 1 and self._commas == self._points:
            detail = f"line {line} has {cell}, where the comma may be a decimal sign or separate thousands"
            raise malformed(self._path, detail, "Write numbers with a decimal point and no separators")
        if _GROUPED.fullmatch(text) and not (self._commas and _DECIMAL_COMMA.fullmatch(text)):
            return float(text.replace(",", ""))
        return float(text.replace(".", "").replace(",", ".")) if _DECIMAL_COMMA.fullmatch(text) else cell


def read_series(path: Path) -> list[tuple[float, float]]:
    """Lines of a count and a value, with no header. Lines that do not start with a digit are titles."""
    lines = enumerate(read_text(path).splitlines(), start=1)
    rows = [(line, re.split(r"[\s;]+", text.strip())) for line, text in lines if text.strip()[:1].isdigit()]
    numbers, series = _Numbers(path, [cell for _, cells in rows for cell in cells]), []
    for line, cells in rows:
        values = [numbers.read(cell, line) for cell in cells if cell]
        if len(values) == 2 and isinstance(values[0], float) and isinstance(values[1], float):
            series.append((values[0], values[1]))
        elif len(values) > 1 or line != rows[-1][0]:  # The last line may still be being written.
            raise malformed(path, f"line {line} is not a count and a value", "Fix or remove that line")
    return series
