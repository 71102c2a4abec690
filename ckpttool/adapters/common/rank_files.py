"""Sets of files that each rank wrote one of, such as `model_world_size_2_rank_0.pt` and `..._rank_1.pt`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import Document
from ckpttool.model.errors import DamagedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some

_RANK = re.compile(
    r"(?:[-_.]?world_size_(?P<size>\d{1,6}))?(?:^|[-_.])rank[-_]?(?P<rank>\d{1,6})(?:[-_]of[-_](?P<of>\d{1,6}))?(?=[-_.])"
)


def rank_of(name: str) -> int | None:
    match = _RANK.search(name)
    return int(match["rank"]) if match else None


def without_rank(name: str) -> str:
    rest = _RANK.sub("", name, count=1)
    return name if rest == name else f"state{rest}" if rest.startswith(".") else rest.lstrip("-_")


def world_size_of(name: str) -> int | None:
    match = _RANK.search(name)
    return int(size) if match and (size := match["size"] or match["of"]) else None


def rank_sets(names: Iterable[str]) -> dict[str, list[str]]:
    """The files by their name without the rank, each set in rank order. Any other file is a set of one."""
    ranks = {name: rank_of(name) for name in names}
    sets: dict[str, list[str]] = {}
    for name, rank in ranks.items():
        key = without_rank(name)
        sets.setdefault(f"ranks_{key}" if rank is not None and key in ranks else key, []).append(name)
    return {key: sorted(each, key=lambda name: ranks[name] or 0) for key, each in sets.items()}


def holds_dtensors(document: Document) -> bool:
    return document.pickle is not None and any(name.endswith(".DTensor") for name in document.pickle.names)


def read_ranks(draft: Draft, files: Sequence[Probe]) -> Any:
    """The tree of one set. DTensors are joined; ranks without any are each under a key of their own."""
    documents = [draft.read(file) for file in files]
    has_dtensors = any(map(holds_dtensors, documents))
    # Otherwise a gap says nothing: only one rank of each node may save, and LoRA has ranks of another kind.
    if has_dtensors or any(world_size_of(file.name) for file in files):
        _require_every_rank(files)
    if has_dtensors:
        from ckpttool.containers.torch.dtensor import RankJoiner

        joiner = RankJoiner(files[0].path)
        tree = joiner.join([document.tree for document in documents])
        if joiner.unjoined:
            text = f"values that are not DTensors are read from {files[0].name} alone: {some(joiner.unjoined)}"
            draft.notes.append(Note("lowest_rank_read", text))
        return tree
    if len(files) == 1:
        return documents[0].tree
    return {f"rank_{rank_of(file.name)}": document.tree for file, document in zip(files, documents, strict=True)}


def _require_every_rank(files: Sequence[Probe]) -> None:
    ranks = [rank for file in files if (rank := rank_of(file.name)) is not None]
    sizes = {world_size_of(file.name) for file in files}
    remedy = "Wait if it is still being saved; otherwise gather the files of every rank, from one save, in this folder"
    if len(sizes) > 1 or len(set(ranks)) < len(ranks):
        detail = f"the folder mixes files of different saves: {some([file.name for file in files])}"
        raise DamagedError(files[0].path, "index_mismatch", detail, remedy)
    # Without a size in the names, a lone file may be the only rank that saves.
    size = sizes.pop() or (max(ranks) + 1 if len(ranks) > 1 else 0)
    if absent := sorted(set(range(size)).difference(ranks)):
        detail = f"it is one of the files of {size:,} ranks, and there is none of rank {some(absent)}"
        raise DamagedError(files[0].path, "missing_shard", detail, remedy)
