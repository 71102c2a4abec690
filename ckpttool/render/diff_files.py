"""The comparison of two folders, file by file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ckpttool.model.phrases import plural, some
from ckpttool.ops.diff_files.records import FileDifference, FilesDiff
from ckpttool.render import units
from ckpttool.render.screen import Screen, Styled, Table

_MOST_ROWS, _MOST_TENSORS = 20, 3
_WORDS = {"missing": "missing from B", "extra": "only in B", "different": "different", "unchecked": "not checked"}


def show_files_diff(screen: Screen, result: FilesDiff, everything: bool = False) -> None:
    same = f"{plural(result.same, 'file')} ({units.size(result.bytes)})"
    if result.ok:
        screen.line(Styled("identical", "good"), f": {same}, compared byte for byte")
        return
    counts = Counter[str](each.status for each in result.files)
    found = ", ".join(f"{counts[status]:,} {words}" for status, words in _WORDS.items() if status in counts)
    screen.line(Styled("different", "bad"), f": {found}; the same in {same}")
    screen.labelled(Styled("A", "dim"), str(result.a))
    screen.labelled(Styled("B", "dim"), str(result.b))
    screen.line()
    groups: dict[object, list[FileDifference]] = {}
    for each in result.files:  # A save's missing files share a row.
        is_folded = each.checkpoint is not None and each.status in ("missing", "extra") and not everything
        groups.setdefault((each.checkpoint, each.status) if is_folded else each.name, []).append(each)
    rows = [_row(files, everything) for files in sorted(groups.values(), key=lambda g: g[0].checkpoint is None)]
    screen.table(Table(None, rows if everything else rows[:_MOST_ROWS], name=1, remark=True))
    if len(rows) > _MOST_ROWS and not everything:
        screen.line(Styled(f"{len(rows) - _MOST_ROWS:,} more are not shown; --all lists them.", "dim"))


def _row(files: Sequence[FileDifference], everything: bool) -> list[str]:
    first = files[0]
    status = Styled(first.status, "warn" if first.status == "extra" else "bad")
    if files[1:]:
        names = [each.name.rpartition("/")[2] for each in files]
        return [status, first.checkpoint or "", f"{plural(len(files), 'file')}: {some(names)}"]
    tensors = [each.name + f" ({each.status})" * (each.status != "different") for each in first.tensors]
    shown = some(tensors, len(tensors) if everything else _MOST_TENSORS)
    remarks = [f"{plural(len(tensors), 'tensor')}: {shown}" if tensors else first.why]
    if first.checkpoint not in (None, ".") and not first.name.startswith(str(first.checkpoint)):
        remarks.append(f"part of {first.checkpoint}")
    return [status, first.name, "; ".join(filter(None, remarks))]
