"""Checking a request for a report, and writing the page."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from ckpttool.compute.renaming import NO_RENAMING, Renaming
from ckpttool.compute.selection import DEFAULT_SELECTION, Selection
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.history import Mode
from ckpttool.model.installing import install_command
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.ops.diff import diff
from ckpttool.ops.listing import find_runs
from ckpttool.ops.logical import Base
from ckpttool.ops.opening import load_checkpoint, locate
from ckpttool.ops.report.diff_page import diff_chapter
from ckpttool.ops.report.records import LeftOut, Report
from ckpttool.ops.report.run_page import run_chapters
from ckpttool.storage.files import PathLike, as_path, is_folder, is_same_file, os_errors
from ckpttool.storage.outages import stops_at_outage
from ckpttool.storage.writing import require_vacant
from ckpttool.writers.one_file import write_whole

_SIGNATURE = b'<meta name="generator" content="ckpttool '


@stops_at_outage
def report(
    a: PathLike | Checkpoint = ".",
    b: PathLike | Checkpoint | None = None,
    *,
    destination: PathLike,
    force: bool = False,
    drift: bool = False,
    metric: str | None = None,
    mode: Mode | None = None,
    patterns: Sequence[str] = (),
    metrics_file: PathLike | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    allow: Collection[str] = (),
    max_rel_l2: float | None = None,
    base: Base = None,
    merge_lora: bool = False,
    selection: Selection = DEFAULT_SELECTION,
    renaming: Renaming = NO_RENAMING,
    resources: Resources = DEFAULT_RESOURCES,
) -> Report:
    """Write one self-contained HTML page on the run folder `a`, or on how checkpoint `b` differs from `a`.

    For a run, `metric` and `mode` choose the best checkpoint as in `best`, and `drift` reads the selected weights to
    map how they moved. For two checkpoints the arguments are those of `diff`. It needs the `report` extra.
    """
    path = as_path(destination)
    if path.suffix.lower() not in (".html", ".htm"):
        raise usage("the name of a report must end in .html", "Give a name such as report.html", path)
    if mode not in (None, "min", "max"):
        raise usage(f"{mode} is not a mode", "Choose min or max")
    require_vacant(path, force)
    _require_extra()
    omitted: list[LeftOut] = []
    if b is None:
        for_pairs = {
            "--atol": atol,
            "--rtol": rtol,
            "--allow": allow,
            "--max-rel-l2": max_rel_l2,
            "--base": base,
            "--merge-lora": merge_lora,
        }
        _require_unused(for_pairs, "a run", "give two checkpoints")
        for_values = {"selecting tensors": selection != DEFAULT_SELECTION, "renaming tensors": renaming}
        _require_unused({} if drift else for_values, "a run's report, which reads no weights", "add --drift")
        found = find_runs(_run_folder(a, resources), patterns, metrics_file, resources)
        _protect(path, (file for run in found.runs for entry in run.entries for file in entry.files))
        _protect(path, (log.path for run in found.runs for log in run.logs))
        chapters = run_chapters(found, metric, mode, (selection, renaming) if drift else None, resources, omitted)
    else:
        for_runs = {
            "--drift": drift, "--metric": metric, "--mode": mode, "--pattern": patterns, "--metrics-file": metrics_file,
        }  # fmt: skip
        _require_unused(for_runs, "two checkpoints", "give one run folder")
        first, second = (each if isinstance(each, Checkpoint) else load_checkpoint(each, resources) for each in (a, b))
        _protect(path, (*first.files, *second.files))
        result = diff(
            first,
            second,
            atol=atol,
            rtol=rtol,
            allow=allow,
            max_rel_l2=max_rel_l2,
            base=base,
            merge_lora=merge_lora,
            selection=selection,
            renaming=renaming,
            resources=resources,
        )
        chapters = [diff_chapter(result, resources)]

    from ckpttool.ops.report.html.document import render

    answer = chapters[0]
    page = render(chapters, f"{answer.subject}: {answer.verdict}")
    write_whole(path, page, overwrite=force)
    return Report(path, len(page), ": ".join(filter(None, (answer.verdict, answer.summary))), tuple(omitted))


def _require_extra() -> None:
    packages = "jinja2", "matplotlib"
    for name in packages:
        try:
            importlib.import_module(name)
        except ImportError as error:
            remedy = f"Install what reports need with {install_command(*packages)}"
            raise RefusedError(None, "missing_dependency", f"a report needs {name}", remedy) from error


def _require_unused(flags: Mapping[str, object], subject: str, alternative: str) -> None:
    for flag, value in flags.items():
        if value:
            raise usage(f"{flag} does not apply to {subject}", f"Leave it out, or {alternative}")


def _run_folder(given: PathLike | Checkpoint, resources: Resources) -> Path:
    path = given.path if isinstance(given, Checkpoint) else locate(given, resources)
    if isinstance(given, Checkpoint) or path != as_path(given) or not is_folder(path):
        remedy = "Give a run folder, or a second checkpoint to compare it with; `ckpttool inspect` shows one"
        raise usage("a report needs a run or two checkpoints, and this is a single checkpoint", remedy, path)
    return path


def _protect(path: Path, sources: Iterable[Path]) -> None:
    """Everything in a checkpoint's folder counts as its own, but an earlier report there may be replaced."""
    if path.exists() and any(is_same_file(path, source) for source in sources):
        with os_errors(path), path.open("rb") as file:
            start = file.read(200)
        if not (start.startswith(b"<!DOCTYPE html>") and _SIGNATURE in start):
            detail = "this is one of the input files, so it is not replaced, even with --force"
            raise RefusedError(path, "would_lose_source", detail, "Write somewhere else")
