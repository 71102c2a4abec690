"""Burn: a record in any of its encodings, and the learner's three records for each epoch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.logs import LogReader
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.frameworks.burn.records import Contents, parameter_names, state_ids
from ckpttool.adapters.probe import Probe
from ckpttool.containers.burn import file as burn_file
from ckpttool.containers.compressed import unpacked_head
from ckpttool.containers.document import Document
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Checkpoint, Finding, Problem
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History
from ckpttool.model.notes import Note
from ckpttool.model.tensor import Role

# Each leading record, and those that are saved with it.
_COMPANIONS: dict[str, dict[str, Role]] = {
    "model": {"optim": "optimizer", "scheduler": "scheduler"},
    "policy": {"learning-agent": "other"},
}
_LEADERS = {kind: leader for leader, others in _COMPANIONS.items() for kind in (leader, *others)}
_MEMBER = re.compile(
    rf"(?P<kind>{'|'.join(_LEADERS)})-(?P<epoch>0|[1-9]\d{{0,17}})(?P<ending>\.(mpk|bpk|bin|json)(\.gz)?)"
)
_OWN_ENDINGS = (".mpk", ".mpk.gz", ".bpk")
_LEARNER_FOLDER = "checkpoint"
_DEFAULT_GOAL = Goal("valid/Loss", "min")


@dataclass(frozen=True)
class _Epoch:
    """The names of one epoch's files."""

    leader: str
    number: int
    ending: str

    @classmethod
    def of(cls, name: str) -> _Epoch | None:
        match = _MEMBER.fullmatch(name)
        return cls(_LEADERS[match["kind"]], int(match["epoch"]), match["ending"]) if match else None

    def name(self, kind: str | None = None) -> str:
        return f"{kind or self.leader}-{self.number}{self.ending}"

    def expected(self, folder: Probe, kinds: Counter[tuple[str, str]]) -> list[str]:
        """The companions that it must have. A kind that no epoch has was removed by someone's choice."""
        companions = list(_COMPANIONS[self.leader])
        used = [kind for kind in companions if kinds[kind, self.ending]]
        # Unless this is the learner's first save, and it stopped before the kinds that it writes last.
        if used and folder.name == _LEARNER_FOLDER and kinds[self.leader, self.ending] < 2:
            return companions[companions.index(used[0]) :]
        return used


def _kinds_in(folder: Probe) -> Counter[tuple[str, str]]:
    matches = filter(None, map(_MEMBER.fullmatch, folder.listing.files))
    return Counter((match["kind"], match["ending"]) for match in matches)


class Burn(Adapter):
    name = "burn"
    priority = 10  # Its first bytes are unmistakable, and other adapters parse a file to decide.
    suffixes = (".mpk", ".bpk", ".bin")

    def claims(self, probe: Probe) -> bool:
        if probe.is_folder:
            return False
        return _is_record(probe) or (probe.name.endswith(_OWN_ENDINGS) and probe.document_or_none() is None)

    def read(self, probe: Probe) -> Checkpoint:
        draft, contents = Draft(probe, self.name), Contents()
        match, epoch = _MEMBER.fullmatch(probe.name), _Epoch.of(probe.name)
        kind = match["kind"] if match else "model"
        document = _add(draft, contents, probe, kind, _COMPANIONS[_LEADERS[kind]].get(kind, "model"))
        about = {**document.metadata, "encoding": document.encoding}
        draft.metadata = {f"burn.{key}": value for key, value in about.items()}
        if epoch is not None and kind == epoch.leader:
            _add_companions(draft, contents, epoch)
        elif epoch is not None:
            text = f"this is one part of a checkpoint; give {epoch.name()} to read all of it"
            draft.notes.append(Note("one_part", text))
        in_learner_folder = epoch is not None and probe.parent.name == _LEARNER_FOLDER
        _add_context(
            draft, probe.parent.parent if in_learner_folder else probe.parent, epoch if in_learner_folder else None
        )
        draft.tensors, draft.optimizers = sorted(contents.tensors, key=lambda t: t.role != "model"), contents.optimizers
        _add_notes(draft, document)
        checkpoint = draft.finish()
        if epoch is None:
            return checkpoint
        return replace(checkpoint, epoch=epoch.number, named_counters=frozenset({"epoch"}))

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        if checkpoint.metadata["burn.encoding"] == "bincode":
            yield Finding("record_end", "skipped", "a .bin record does not say how many tensors it has")
        if state_ids(checkpoint.state.get("optim")) and parameter_names(checkpoint.tensors):
            if mismatch := _id_mismatch(checkpoint):
                yield Finding("optimizer_ids", "fail", mismatch, "index_mismatch")
            else:
                yield Finding("optimizer_ids", "pass", "all of the optimizer's state is of the model's parameters")

    def saves(self, folder: Probe) -> Iterable[Save]:
        members: dict[_Epoch, list[str]] = {}
        for name in folder.listing.files:
            if epoch := _Epoch.of(name):
                members.setdefault(epoch, []).append(name)
        kinds, ours = _kinds_in(folder), set()
        for epoch, names in members.items():
            if epoch.ending not in ours and any(_is_record(folder / name) for name in names):
                ours.add(epoch.ending)
        for epoch, present in members.items():
            companions = epoch.expected(folder, kinds)
            # Anywhere else, the number in a lone `model-3` may count seeds or folds as well as epochs.
            if epoch.ending in ours and (companions or folder.name == _LEARNER_FOLDER):
                names = [*map(epoch.name, reversed(companions)), epoch.name()]
                absent = [name for name in names if name not in present]
                yield Save(
                    folder.path / epoch.name(),
                    f"{epoch.leader}-N{epoch.ending}",
                    tuple(folder.path / name for name in names if name in present),
                    epoch=epoch.number,
                    unfinished=f"it has no {absent[-1]}" if absent else None,
                )

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        from ckpttool.adapters.frameworks.burn.logs import read_split_logs

        reader = LogReader()
        if folder.name == _LEARNER_FOLDER:
            read_split_logs(reader, folder.parent)
        if any(_DEFAULT_GOAL.metric in row for log in reader.logs for row in log.rows.values()):
            reader.goals.append(_DEFAULT_GOAL)
        return reader.finish()


def _is_record(file: Probe) -> bool:
    try:
        return burn_file.encoding_of(unpacked_head(file.blob, file.head)) is not None
    except CheckpointError:
        return False


def _add(draft: Draft, contents: Contents, file: Probe, kind: str, role: Role) -> Document:
    draft.files.append(file.path)
    document = burn_file.read(file.blob, file.max_memory)
    draft.documents.append(document)
    draft.state[kind] = document.tree
    contents.add(kind, document.tree, role)
    return document


def _add_companions(draft: Draft, contents: Contents, epoch: _Epoch) -> None:
    folder = draft.probe.parent
    for kind, role in _COMPANIONS[epoch.leader].items():
        file = folder / epoch.name(kind)
        with draft.part(role):
            if file.path.exists() or file.path.is_symlink():
                _add(draft, contents, file, kind, role)
            elif kind in epoch.expected(folder, _kinds_in(folder)):
                draft.unfinished = draft.unfinished or f"it has no {file.name}"
                draft.problems.append(Problem(missing_file(file.path, "resuming"), (role,), unreadable=False))


def _add_context(draft: Draft, artifacts: Probe, epoch: _Epoch | None) -> None:
    """The config and logs belong to the whole run, and so are not among the checkpoint's files."""
    from ckpttool.adapters.frameworks.burn.logs import read_split_logs

    reader, config = LogReader(), artifacts / "config.json"
    if config.path.is_file() and config.path != draft.probe.path:
        with reader.noting_failure():
            draft.config = read_json_object(config.path)
    if epoch is not None:
        read_split_logs(reader, artifacts, epoch.number)
    draft.metrics = {name: value for log in reader.logs for row in log.rows.values() for name, value in row.items()}
    draft.notes += reader.notes


def _add_notes(draft: Draft, document: Document) -> None:
    if document.encoding == "bincode":
        text = "a .bin record stores no names, so its tensors go by their ids, in the order of the fields"
        draft.notes.append(Note("no_tensor_names", text))
    if quantized := sum(not tensor.has_data for tensor in draft.tensors):
        text = f"{quantized:,} of its tensors are quantized (QFloat), and their values are not read"
        draft.notes.append(Note("values_not_read", text))
    if mismatch := _id_mismatch(draft):
        draft.notes.append(Note("index_mismatch", mismatch))


def _id_mismatch(checkpoint: Checkpoint | Draft) -> str | None:
    names, ids = parameter_names(checkpoint.tensors), state_ids(checkpoint.state.get("optim"))
    if not names or not (foreign := [each for each in ids if each not in names]):
        return None
    return (
        f"{len(foreign):,} of the {len(ids):,} ids in the optimizer's state are not the model's, such as {foreign[0]}: "
        "the files may be of different runs"
    )


ADAPTER = Burn()
