"""The names in an Orbax folder."""

from __future__ import annotations

import re

from ckpttool.adapters.common.filenames import numbers_in, parse_name
from ckpttool.adapters.frameworks.flax import is_flax
from ckpttool.adapters.probe import Probe
from ckpttool.model.errors import CheckpointError

CHECKPOINT_METADATA, TREE_METADATA, COMMITTED = "_CHECKPOINT_METADATA", "_METADATA", "commit_success.txt"
MANIFEST = "manifest.ocdbt"
AGGREGATE = "checkpoint"  # Older releases keep the tree's structure and its small arrays in this MessagePack file.
RUN_METADATA = "metadata"
TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp(-\d+)?$")
_NUMBERED = re.compile(r"(?P<prefix>(.*[_-])?)(?P<step>\d{1,18})")
_MAX_ITEMS = 16


def final_name(name: str) -> str:
    return TEMPORARY.sub("", name)


def is_tree(folder: Probe) -> bool:
    if TREE_METADATA in folder.files or {MANIFEST, AGGREGATE} <= folder.files:
        return True
    return AGGREGATE in folder.files and is_flax(folder / AGGREGATE)


def is_checkpoint(folder: Probe) -> bool:
    if is_tree(folder):
        return True
    if CHECKPOINT_METADATA in folder.files:  # 0.5.20 gives the run's own `metadata` folder one too.
        return folder.name != RUN_METADATA or bool(folder.listing.folders)
    return bool(_NUMBERED.fullmatch(final_name(folder.name))) and _has_bare_items(folder)


def _has_bare_items(folder: Probe) -> bool:
    """A step of a release that wrote no `_CHECKPOINT_METADATA`. The run `trial_1/`, of `best/` and `last/`, is none."""
    names = [final_name(name) for name in folder.listing.folders]
    if len(names) > _MAX_ITEMS or any(re.search(r"\d$|best|last|final", name) for name in names):
        return False
    try:
        items = (folder / name for name in folder.listing.folders)
        trees = [item for item in items if is_tree(item)]
    except CheckpointError:
        return False
    says_step = final_name(folder.name).isdigit() or parse_name(folder.name).spans or "default" in names
    return bool(trees and says_step) and not any(CHECKPOINT_METADATA in tree.files for tree in trees)


def numbered(folder: Probe) -> tuple[str, int] | None:
    """The series and step that a save's name gives. `seed_1` gives none."""
    match = _NUMBERED.fullmatch(final_name(folder.name))
    if match is None:
        return None
    named = parse_name(match[0])
    says_step = not match["prefix"] or int(match["step"]) in (named.step, named.count)
    # A manager saves items, and the number in its names is always the step.
    is_managed = any(each.meaning == "integer" for each in numbers_in(match[0])[-1:]) and not is_tree(folder)
    return (f"{match['prefix']}N", int(match["step"])) if says_step or is_managed else None
