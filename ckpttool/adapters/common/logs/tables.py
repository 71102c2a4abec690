"""Tables of scores in CSV, JSON or JSON Lines. One with an unusual name is told by its first lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.logs.folder_names import LOG_WORDS
from ckpttool.adapters.common.logs.reader import LogReader, of_split
from ckpttool.adapters.common.logs.records import counter_columns, logs_of, may_be_checkpoint_column
from ckpttool.adapters.common.vocabulary import SPLITS, is_score_name, words
from ckpttool.adapters.probe import Probe
from ckpttool.model.errors import CheckpointError, UnreadableError
from ckpttool.model.history import Log
from ckpttool.model.limits import MIB

PLAIN_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson")
_ENDINGS = (*PLAIN_ENDINGS, ".json", ".log", ".txt")
_USUAL_NAMES = ("metrics.csv", "summary.csv", "metrics.jsonl")
_NEVER_LOGS = {
    "config", "args", "params", "hparams", "index", "tokenizer", "tokens", "vocab", "merges", "requirements", "readme",
    "license", "metadata", "debug", "predictions", "preds", "labels", "annotations", "latest",
}  # fmt: skip
_JSON_KEY = re.compile(r'"([^"\n]{1,100})"\s*:')
_TWO_ROWS = re.compile(r"\}\s*\n\{")  # As in JSON Lines.
_NAMES_OF_LOGS = LOG_WORDS | SPLITS | {"loss", "losses"}
_DELIMITER = re.compile(r"[,;\t|]")
_MOST_FILES, _SNIFFED_BYTES, _SNIFFED_LINES = 24, 8192, 12
_LARGEST_FOUND = 32 * MIB


def table_logs(path: Path) -> list[Log]:
    from ckpttool.containers.text.tables import read_records

    records = read_records(path)
    logs = logs_of(path, records)
    if records and not logs:
        detail = f"it has no step or epoch column; its columns are {', '.join(list(records[0])[:8])}"
        remedy = "Name one column step, epoch or checkpoint, to show which checkpoint each row belongs to"
        raise UnreadableError(path, "no_step_column", detail, remedy)
    return logs


def add_tables(reader: LogReader, folder: Probe) -> None:
    for name in folder.listing.files:
        if name.lower() in _USUAL_NAMES:
            reader.add(folder, name, table_logs)
    names = [name for name in folder.listing.files if may_be_table(name) and folder.path / name not in reader.taken]
    names.sort(key=lambda name: (LOG_WORDS.isdisjoint(words(name)), not name.lower().endswith(PLAIN_ENDINGS)))
    found = {}
    for name in names[:_MOST_FILES]:
        if _starts_as_a_log(file := folder / name):
            with reader.noting_failure():
                found[name] = _unusual_logs(file)
    # `train.csv` beside `val.csv` calls its column `loss` too.
    splits = {name: split for name in found if found[name] and (split := _split_in(name))}
    for name, logs in found.items():
        is_of_split = name in splits and len(set(splits.values())) > 1
        reader.logs += [of_split(log, splits[name]) if is_of_split else log for log in logs]


def may_be_table(name: str) -> bool:
    if not name.lower().endswith(_ENDINGS) or name.startswith(".") or not _NEVER_LOGS.isdisjoint(words(name)):
        return False
    facts = parse_name(name)  # `epoch_3_samples.csv` is of one moment, and there may be thousands like it.
    return (facts.step, facts.epoch, facts.count) == (None, None, None) or not LOG_WORDS.isdisjoint(words(name)[:1])


def _split_in(name: str) -> str | None:
    return next((word for word in words(name) if word in SPLITS), None)


def ascii_head(file: Probe) -> str:
    """Enough to see the names of columns in any encoding: UTF-16 only adds zeros to them."""
    return file.blob.read(0, _SNIFFED_BYTES).replace(b"\0", b"").decode("ascii", "ignore")


def _starts_as_a_log(file: Probe) -> bool:
    with suppress(CheckpointError):
        head = ascii_head(file)
        lines = head.splitlines()[:_SNIFFED_LINES]
        headers = ([cell.strip("\"' ") for cell in _DELIMITER.split(line)] for line in lines if "{" not in line)
        is_small_table = file.name.lower().endswith(PLAIN_ENDINGS) and file.blob.size < MIB
        return any(_names_a_log(names, is_small_table) for names in (_JSON_KEY.findall(head), *headers))
    return False


def _names_a_log(names: Sequence[str], needs_no_known_score: bool) -> bool:
    names = [name for name in names if ":" not in name and "=" not in name]
    has_score = any(map(is_score_name, names))
    if counter_columns(names):
        return len(names) > 1 and (has_score or needs_no_known_score)
    return has_score and any(map(may_be_checkpoint_column, names))


def _unusual_logs(file: Probe) -> list[Log]:
    """Settings, summaries and data can start as a log does. They have one row, or many for each step."""
    from ckpttool.containers.text.tables import read_records

    if file.blob.size > _LARGEST_FOUND:
        detail = f"it looks like a log, but with {file.blob.size // MIB:,} MiB it is too large to be read automatically"
        raise UnreadableError(file.path, "log_too_large", detail, "Give it as --metrics-file")
    is_plain = file.name.lower().endswith(PLAIN_ENDINGS)
    is_named = not _NAMES_OF_LOGS.isdisjoint(words(file.path.stem))
    # A JSON document of any name may have steps and scores somewhere in it, as an index or a report does.
    is_document = file.name.lower().endswith(".json") and not _TWO_ROWS.search(ascii_head(file))
    if is_document and not is_named:
        return []
    try:
        records = read_records(file.path)
    except CheckpointError:
        if is_plain or is_named:
            raise
        return []
    logs = logs_of(file.path, records)
    rows = max((len(log.rows) + len(log.by_name) for log in logs), default=0)
    has_score = any(is_score_name(name) for log in logs for name in log.metrics)
    if (rows < 2 and not is_plain) or not (has_score or (is_plain and rows == len(records))):
        return []
    return [replace(log, standing="possible") for log in logs]
