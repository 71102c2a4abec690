"""Telling the folder of one save from that of a run or an experiment, and finding the subfolders that are its parts."""

from __future__ import annotations

import itertools
import math
import re
from contextlib import suppress
from typing import Literal

from ckpttool.adapters.common.filenames import parse_name, stem_of
from ckpttool.adapters.common.folder_files import FolderFiles, names_a_network
from ckpttool.adapters.common.subfolders import MAX_SUBFOLDERS
from ckpttool.adapters.common.vocabulary import COUNTING_WORDS, ROLLING_WORDS, is_score_name, words
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError

# "save" says that it is one, as `step_100` does. "mixed" has a counter among other words, as `resnet_ep90` has.
NameKind = Literal["save", "mixed", "number", "date"]

_SAVE_WORDS = frozenset(
    {"checkpoint", "checkpoints", "ckpt", "ckpts", "chkpt", "snapshot", "snapshots", "save", "saves"}
)
_COUNTING_WORDS = COUNTING_WORDS - {"v"} | {"t"}  # `checkpoint_v2/` is an experiment, and `checkpoint_t900/` a save.
_DATE = re.compile(r"(?<!\d)(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_+T ]?[0-2]\d[-_:.]?[0-5]\d|(?!\d))")
_EXPERIMENT_FILE = re.compile(r"events\.out\..*|.*\.(log|out|csv|tsv|jsonl)|(.*log.*|cout|std\w+)\.txt|(run|log)\.json")
_EXPERIMENT_FOLDER = re.compile(r"\.hydra|wandb|mlruns|tb|tensorboard|runs|(\w+_)?logs?")
_SIBLING_WORDS = frozenset({"seed", "fold", "trial", "split", "multirun", "sweep", "version"})
_MAX_DEPTH = 2


def name_kind(name: str) -> NameKind | None:
    if not any(map(str.isdigit, name)):
        return None
    said = set(words(name))
    if said & _SAVE_WORDS and said <= _SAVE_WORDS | _COUNTING_WORDS:
        return "save"
    if _DATE.search(name) and said <= {"t", "z"}:
        return "date"
    if name.isascii() and name.isdigit():
        return "number"
    facts = parse_name(name)
    if not facts.spans:
        return None
    is_counted = (facts.step, facts.epoch, facts.count) != (None, None, None)
    rest = [word for word in said - _SAVE_WORDS - _COUNTING_WORDS if not (facts.metrics and is_score_name(word))]
    return "save" if is_counted and not rest and not said & ROLLING_WORDS else "mixed"


def holds_several_saves(files: FolderFiles) -> bool:
    """Numbered files, or a best or last one beside another model."""
    models = [*files.leading, *files.others]
    is_rolling = any(ROLLING_WORDS.intersection(words(stem_of(name))) for name in models)
    return files.has_series or (is_rolling and len(models) > 1)


def part_folders(folder: Probe, depth: int = _MAX_DEPTH) -> list[str] | None:
    """The subfolders that hold files of tensors. None if one of them shows that this is a run or an experiment."""
    names = [name for name in folder.listing.folders if name[0] != "."]
    if len(names) > MAX_SUBFOLDERS:
        return None
    found = []
    for name in names:
        inner = folder / name
        if inner.path.is_symlink():
            continue
        files = FolderFiles.of(inner)
        below = part_folders(inner, depth - 1) if depth > 1 else []
        if below is None:
            return None
        if files.sets or below or any(file.endswith(".distcp") for file in inner.files):
            if not _may_name_a_part(name) or _is_a_run(inner, files):
                return None
            found.append(name)
    return found


def _may_name_a_part(name: str) -> bool:
    said = set(words(name))
    if said & (_SIBLING_WORDS | ROLLING_WORDS) or parse_name(name).spans:
        return False
    return not any(map(str.isdigit, name)) or names_a_network(name) or bool(said & {"ema", "optimizer", "optim"})


def _is_a_run(folder: Probe, files: FolderFiles) -> bool:
    is_sharded = any(".index." in name or "-of-" in name or name.endswith("_states.pt") for name in folder.files)
    is_rolling = any(ROLLING_WORDS.intersection(words(name)) for name in files.sets)
    return (files.has_series and not is_sharded) or is_rolling or has_logs(folder)


def has_logs(folder: Probe) -> bool:
    """Logs are an experiment's, and no save has any."""
    listing = folder.listing
    return any(map(_EXPERIMENT_FILE.fullmatch, listing.files)) or any(
        map(_EXPERIMENT_FOLDER.fullmatch, listing.folders)
    )


def is_one_of_a_series(folder: Probe, kind: NameKind, checkpoint: Checkpoint | None) -> bool:
    """Whether a folder that has only a number or a date for a name is a save. It could as well be a seed's or a job's.

    `checkpoint` is what it holds, or None if that cannot be read.
    """
    parent = {word.removesuffix("s") for word in words(folder.parent.name)}
    if parent & _SIBLING_WORDS:
        return False
    recorded = [n for n in (checkpoint.step, checkpoint.epoch) if n is not None] if checkpoint else []
    if kind == "number" and recorded:
        return any(abs(count - int(folder.name)) <= 1 for count in recorded)
    if parent & _SAVE_WORDS or (checkpoint is not None and checkpoint.optimizers):
        return True
    return kind == "number" and _is_evenly_spaced(folder)


def _is_evenly_spaced(folder: Probe) -> bool:
    """Saves come every so many steps. Seeds and jobs are counted one by one, or have any number."""
    return (int(folder.name) >= 100 and folder.name.endswith("0")) or folder.parent.once(_has_evenly_spaced_folders)


def _has_evenly_spaced_folders(parent: Probe) -> bool:
    with suppress(CheckpointError):
        numbers = sorted(int(name) for name in parent.listing.folders if name.isascii() and name.isdigit())
        gaps = [later - earlier for earlier, later in itertools.pairwise(numbers)]
        # The last save may come at the end of training, between two usual ones.
        return math.gcd(*numbers) >= 5 or (len(gaps) > 1 and gaps[0] >= 5 and gaps[0] == gaps[1])
    return False
