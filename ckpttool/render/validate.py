"""`validate` for a terminal, and as Markdown."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ckpttool.model.phrases import counter, plural, some
from ckpttool.ops.validate.results import NOT_APPLICABLE, Check, ConfigField, RunHealth, Validation
from ckpttool.render import markdown
from ckpttool.render.screen import Screen, Style, Styled, Table
from ckpttool.render.units import abridged

if TYPE_CHECKING:
    from ckpttool.model.run import Entry

_MARKS = {"pass": Styled("pass", "good"), "fail": Styled("FAIL", "bad"), "skipped": Styled("skip", "warn")}
_VERDICTS: dict[str, Style] = {"same": "good", "differs": "bad", "note": "warn", "not_compared": "dim"}
_FIELD_HEADER = ("field", "saved", "given", "verdict")
_DETAILS_SHOWN = 5
_PASSES_SHOWN = 12
_VALUE_WIDTH = 40
_MARKDOWN_ROWS = 200


def headline(result: Validation) -> tuple[str, str]:
    """The verdict, and what it rests on."""
    groups, counts = result.by_path(), Counter(check.status for check in result.checks)
    tally = f"{counts['fail']:,} failed, " * (not result.ok) + f"{counts['pass']:,} passed"
    tally += f", {counts['skipped']:,} skipped" * bool(counts["skipped"])
    subject = str(next(iter(groups))) if len(groups) == 1 else plural(len(groups), "checkpoint")
    if len(groups) > 1 and not result.ok:
        subject = f"{len({check.path for check in result.failures}):,} of {subject}"
    if len(result.runs) == 1 and result.runs[0].first_bad is not None:
        return "FAILED", f"{subject}; {_answer(result.runs[0])}"
    return "OK" if result.ok else "FAILED", f"{subject} ({plural(len(result.checks), 'check')}: {tally})"


def _answer(run: RunHealth) -> str:
    sound = f"last sound at {_place(run.last_sound)}" if run.last_sound else "no sound save"
    return sound if run.first_bad is None else f"{sound}; first bad at {_place(run.first_bad)}: {run.fault}"


def _other_answers(result: Validation) -> list[str]:
    """What the headline leaves out: a lone run that is sound, or those of several that are not."""
    is_lone = len(result.runs) == 1
    return [f"{run.path}: {_answer(run)}" for run in result.runs if (run.first_bad is None) == is_lone]


def _place(save: Entry) -> str:
    axis = next((axis for axis in ("step", "epoch") if getattr(save, axis) is not None), None)
    return f"{axis} {counter(getattr(save, axis))} ({save.name})" if axis else save.name


def show_validation(screen: Screen, result: Validation, everything: bool = False) -> None:
    """Every check of one checkpoint. Of several, a line each and their failures."""
    verdict, summary = headline(result)
    screen.labelled(Styled(f"{verdict}:", "good" if result.ok else "bad"), summary)
    for line in _other_answers(result):
        screen.labelled(" " * (len(verdict) + 1), line)
    groups = result.by_path()
    if len(groups) == 1:
        _show_checks(screen, result.checks, everything)
        return
    failed = dict.fromkeys(check.path for check in result.failures)
    passed = [path for path in groups if path not in failed]
    shown = passed if everything else passed[-_PASSES_SHOWN:]
    for path in failed:
        screen.line(_MARKS["fail"], " ", Styled(str(path), "bold"))
        _show_checks(screen, [check for check in groups[path] if everything or check.status == "fail"], everything)
    if len(shown) < len(passed):
        screen.line(_MARKS["pass"], f" {plural(len(passed) - len(shown), 'earlier checkpoint')} (--all lists them)")
    for path in shown:
        skips = dict.fromkeys(c.check for c in groups[path] if c.status == "skipped" and c.cause != NOT_APPLICABLE)
        skipped = Styled(f"  skipped: {some(list(skips), 4)}" * bool(skips), "dim")
        screen.line(_MARKS["pass"], f" {path}", skipped, indent=7)
        if everything:
            _show_checks(screen, groups[path], everything)


def _show_checks(screen: Screen, checks: Sequence[Check], everything: bool) -> None:
    indent = max(len(check.check) for check in checks) + 10
    for check in sorted(checks, key=lambda check: check.status != "fail"):
        mark = _MARKS[check.status]
        style: Style = "dim" if check.cause == NOT_APPLICABLE else mark.style
        message = check.message.removeprefix(f"{check.path}{os.sep}")  # The folder is named above.
        text = Styled(message, "dim" if check.status == "skipped" else "plain")
        screen.labelled(Styled(f"  {mark}  {check.check}", style), text, indent)
        details = [detail for detail in check.details if everything or not _is_said(detail, check)]
        shown = details if everything else details[: _DETAILS_SHOWN * (check.status == "fail")]
        for detail in shown:
            screen.line(" " * (indent + 2), detail, indent=indent + 4)
        if 0 < len(shown) < len(details):
            screen.line(" " * (indent + 2), Styled(f"and {len(details) - len(shown):,} more (--all lists them)", "dim"))
        _show_fields(screen, check.fields, everything)


def _is_said(detail: str, check: Check) -> bool:
    """Whether the message already holds all that the only detail would add."""
    return len(check.details) == 1 and check.cause != "nonfinite" and detail.rpartition(": ")[2] in check.message


def _show_fields(screen: Screen, fields: Sequence[ConfigField], everything: bool) -> None:
    minor = [index for index, field in enumerate(fields) if field.verdict in ("note", "not_compared")]
    notes = [index for index in minor if fields[index].verdict == "note"]
    hidden = set() if everything else {*notes[_DETAILS_SHOWN:], *[i for i in minor if i not in notes][_DETAILS_SHOWN:]}
    rows: list[list[str]] = [
        [*cells[:3], Styled(cells[3], _VERDICTS[field.verdict])]
        for index, field in enumerate(fields)
        if index not in hidden and (cells := field_cells(field, sys.maxsize if everything else _VALUE_WIDTH))
    ]
    if rows:
        screen.table(Table(_FIELD_HEADER, rows, indent=8))
    if hidden:
        screen.line(" " * 8, Styled(f"and {len(hidden):,} more (--all lists them)", "dim"))


def field_cells(field: ConfigField, longest: int = _VALUE_WIDTH) -> list[str]:
    return [field.key, *abridged(_value(field.saved), _value(field.given), longest), field.verdict.replace("_", " ")]


def _value(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)


def validation_markdown(result: Validation) -> str:
    return "\n\n".join(_markdown_blocks(result)) + "\n"


def _markdown_blocks(result: Validation) -> Iterator[str]:
    verdict, summary = headline(result)
    yield f"**{verdict}**: {markdown.escape(summary)}"
    yield from map(markdown.escape, _other_answers(result))
    several = len(result.by_path()) > 1
    checks = sorted(result.checks, key=lambda check: check.status != "fail")
    shown = checks[: max(_MARKDOWN_ROWS, len(result.failures))]
    rows = [[*[str(c.path)] * several, c.check, "FAIL" if c.status == "fail" else c.status, c.message] for c in shown]
    yield markdown.table([*["checkpoint"] * several, "check", "status", "message"], rows)
    if len(shown) < len(checks):
        yield f"{plural(len(checks) - len(shown), 'more check')} passed or were skipped."
    for check in shown:
        title = markdown.escape(f"{check.check} of {check.path}")
        if check.fields and (check.status == "fail" or not several):
            yield f"{title}:\n\n{markdown.table(_FIELD_HEADER, map(field_cells, check.fields))}"
        elif check.status == "fail" and (details := [each for each in check.details if not _is_said(each, check)]):
            rest = len(details) - 4 * _DETAILS_SHOWN
            lines = [*details[: 4 * _DETAILS_SHOWN], *[f"and {rest:,} more"] * (rest > 0)]
            yield f"{title}:\n\n" + "\n".join(f"- {markdown.escape(line)}" for line in lines)
    yield from (f"Note: {markdown.escape(note)}" for note in result.notes)
