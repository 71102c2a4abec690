"""nnabla: a JSON index with its parameter and solver files, and bare `.h5`, `.protobuf` and `.nnp` files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.probe import Probe
from ckpttool.containers import hdf5, nnabla_protobuf
from ckpttool.containers.detect import ZIP_MAGIC
from ckpttool.containers.document import Document
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Checkpoint, Finding, OptimizerInfo, Problem
from ckpttool.model.errors import CheckpointError, DamagedError, corrupt
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import number_in
from ckpttool.model.tensor import Role, Tensor

_INDEX_NAME = re.compile(r"checkpoint_(\d{1,18})\.json")
_MEMBER_NAME = re.compile(r"(?:.*_)?(?:params|states)_(\d{1,18})\.h5")
_NUMBERED = re.compile(r"[-_]\d+\.")
_NNP_MARK = "nnp_version.txt"
_SERIES = "checkpoint_N.json"
_INDEX_START = re.compile(rb'[^\w{]*\{.*"(current_iter|params_path|states_path|params_names)"', re.DOTALL)
_SOLVERS = {
    frozenset({"mean", "var"}): "Adam-like", frozenset({"m"}): "Momentum-like", frozenset({"v"}): "RMSprop or Adagrad",
    frozenset({"m", "u"}): "Adamax", frozenset({"m", "v", "v_hat"}): "AMSGRAD", frozenset(): "SGD",
    frozenset({"e_sqr_grad", "e_sqr_delta"}): "Adadelta",
}  # fmt: skip


class Nnabla(Adapter):
    name = "nnabla"
    priority = -5  # Other frameworks mark their HDF5 files more clearly.
    suffixes = (".h5", ".nnp", ".protobuf")

    def claims(self, probe: Probe) -> bool:
        if probe.head.startswith(ZIP_MAGIC):
            return probe.document_or_none() is None and _NNP_MARK in _members(probe)
        if (document := probe.document_or_none()) is not None:
            return document.encoding == "protobuf" or (document.encoding == "hdf5" and _kind_of(document) is not None)
        return _is_index(probe)

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name, {"parameters": {}}, [probe.path])
        if probe.head.startswith(ZIP_MAGIC):
            _read_nnp(draft)
        elif probe.document_or_none() is None:
            _read_index(draft)
        elif _kind_of(document := draft.read(probe)) == "optimizer":
            _add_states(draft, "", document)
        else:
            _add_parameters(draft, document)
        draft.tensors.sort(key=lambda tensor: tensor.role != "model")
        return draft.finish()

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        if "index" in checkpoint.state and not checkpoint.problems:
            yield Finding("params_names", "pass", "every parameter that a solver names is present")

    def saves(self, folder: Probe) -> Iterable[Save]:
        members = _members_by_step(folder)
        indexes = {int(match[1]): match[0] for name in folder.listing.files if (match := _INDEX_NAME.fullmatch(name))}
        named = {step: _named_files(folder / name) for step, name in indexes.items()}
        # An index that was copied to `best.json` or the like needs the files that it names.
        copies = [name for name in folder.listing.files if members and _is_renamed_index(folder / name)]
        theirs = {name: _named_files(folder / name) or [] for name in copies}
        yield from (Save(folder.path / name, name, _files(folder, name, theirs[name])) for name in copies)
        shapes = {_shape_of(name) for names in named.values() for name in names or ()}
        taken = {name for names in theirs.values() for name in names}
        for step in sorted({*indexes, *members}):
            index, names = indexes.get(step, f"checkpoint_{step}.json"), named.get(step)
            if names is not None:
                yield Save(folder.path / index, _SERIES, _files(folder, index, names), step)
            elif parts := self._unindexed(folder, index, members.get(step, []), shapes, taken):
                why = f"{index}, which is written last, is {'not whole' if step in indexes else 'missing'}"
                yield Save(folder.path / index, _SERIES, _files(folder, index, parts), step, None, why)

    def _unindexed(self, folder: Probe, index: str, names: list[str], shapes: set[str], taken: set[str]) -> list[str]:
        """The files of a save whose index is missing or cut short. Only names like this run's own are taken."""
        has_index = index in folder.files
        names = [
            name for name in names if (not shapes or _shape_of(name) in shapes) and (has_index or name not in taken)
        ]
        if not any("states_" in name for name in names):  # Written first. Parameters alone are an export.
            return []
        return names if shapes or has_index or any(self.claims(folder / name) for name in names) else []


def _members_by_step(folder: Probe) -> dict[int, list[str]]:
    members: dict[int, list[str]] = {}
    for match in filter(None, map(_MEMBER_NAME.fullmatch, folder.listing.files)):
        members.setdefault(int(match[1]), []).append(match[0])
    return members


def _shape_of(name: str) -> str:
    return re.sub(r"\d+\.h5$", "", name)


def _files(folder: Probe, index: str, names: Iterable[str]) -> tuple[Path, ...]:
    """An edited index may name a `pretrained.h5`, which is no save's to take with it."""
    own = dict.fromkeys((index, *(name for name in names if _NUMBERED.search(name) or parse_name(name).spans)))
    return tuple(folder.path / name for name in own if name in folder.files)


def _is_renamed_index(file: Probe) -> bool:
    if not file.name.endswith(".json") or _INDEX_NAME.fullmatch(file.name):
        return False
    try:  # A script's settings may have a `params_path` too.
        return _is_index(file) and "current_iter" in read_json_object(file.path)
    except CheckpointError:
        return False


def _members(probe: Probe) -> Mapping[str, Any]:
    from ckpttool.containers.zip import read_directory

    try:
        return read_directory(probe.blob)
    except CheckpointError:
        return {}


def _is_index(probe: Probe) -> bool:
    """Every file that is in no known encoding is asked this, so it is not decoded. UTF-16 only adds zeros."""
    return _INDEX_START.match(probe.head.replace(b"\0", b"")) is not None


def _kind_of(document: Document) -> Role | None:
    """Parameters have `need_grad`; solver states have none, and a count `t` in each parameter's group."""
    tensors: dict[str, Tensor] = document.tree
    if document.encoding == "protobuf" or any("need_grad" in (t.attributes or ()) for t in tensors.values()):
        return "model"
    is_states = bool(tensors) and all(f"{name.rpartition('/')[0]}/t" in tensors for name in tensors)
    return "optimizer" if is_states else None


def _solvers(index: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: value for name, value in index.items() if isinstance(value, dict)}


def _paths(index: Mapping[str, Any]) -> Iterator[tuple[Role, str, str]]:
    """Each file's role, solver and base name. Old indexes hold the run's folder too, which may since have moved."""
    for solver, entry in (("", index), *_solvers(index).items()):
        for key in ("params_path", "states_path"):
            if isinstance(path := entry.get(key), str):
                yield "model" if key == "params_path" else "optimizer", solver, re.split(r"[/\\]", path)[-1]


def _named_files(probe: Probe) -> list[str] | None:
    try:
        return [name for _, _, name in _paths(read_json_object(probe.path))] or None
    except CheckpointError:
        return None


def _read_index(draft: Draft) -> None:
    probe = draft.probe
    index = draft.state["index"] = read_json_object(probe.path)
    draft.step = number_in(index.get("current_iter"))
    paths = list(_paths(index))
    if not any(role == "model" for role, _, _ in paths):
        raise corrupt(probe.path, "the index has no params_path")
    for role, solver, name in paths:
        file = probe.parent / name
        with draft.part(role):
            if "\0" in name or not file.path.exists():
                raise missing_file(file.path, probe.name)
            document = draft.read(file)
            if document.encoding not in ("hdf5", "protobuf"):
                raise corrupt(file.path, f"it is a {document.encoding} file, not nnabla's")
            if role == "model":
                _add_parameters(draft, document)
            else:
                _add_states(draft, solver, document)
    if "params_path" not in index:
        text = (
            "it was saved as one file for each solver, so it lacks what no solver trains, such as batch-norm statistics"
        )
        draft.notes.append(Note("solver_files_only", text))
    if not any("model" in problem.roles for problem in draft.problems):
        _require_named_parameters(draft, index)


def _require_named_parameters(draft: Draft, index: Mapping[str, Any]) -> None:
    lists = [entry.get("params_names") for entry in _solvers(index).values()]
    wanted = [str(name) for names in lists if isinstance(names, list) for name in names]
    if absent := [name for name in wanted if name not in draft.state["parameters"]]:
        detail = f"{len(absent):,} of the parameters in params_names are in no parameter file, such as {absent[0]}"
        error = DamagedError(draft.probe.path, "index_mismatch", detail, "Restore the files that were saved together")
        draft.problems.append(Problem(error, ("model",), unreadable=False))


def _read_nnp(draft: Draft) -> None:
    probe = draft.probe
    members = _members(probe)
    for name, member in members.items():
        head = member.read(0, len(hdf5.MAGIC))
        if head.startswith(hdf5.MAGIC):
            document = hdf5.read(member, probe.max_memory)
        elif name.endswith(".protobuf"):
            document = nnabla_protobuf.read(member)
        else:
            continue
        draft.documents.append(document)
        if _kind_of(document) == "optimizer":
            _add_states(draft, name.rpartition(".")[0], document)
        else:
            _add_parameters(draft, document)
    checksummed = tuple(member for member in members.values() if member.crc is not None)
    draft.documents.append(Document(probe.path, "nnp", None, checksummed=checksummed))


def _add_parameters(draft: Draft, document: Document) -> None:
    def creation_order(entry: tuple[str, Tensor]) -> float:
        return number_in((entry[1].attributes or {}).get("index")) or 0

    for name, tensor in sorted(document.tree.items(), key=creation_order):
        if name not in draft.state["parameters"]:  # Two solvers may own one parameter, and each saves it.
            draft.state["parameters"][name] = tensor
            draft.tensors.append(tensor.placed("model", name, ("parameters", name)))


def _add_states(draft: Draft, solver: str, document: Document) -> None:
    draft.state.setdefault("solvers", {})[solver] = document.tree
    for name, tensor in document.tree.items():
        draft.tensors.append(
            tensor.placed("optimizer", f"{solver}/{name}" if solver else name, ("solvers", solver, name))
        )
    states = frozenset(name.rpartition("/")[2] for name in document.tree) - {"t"}
    draft.optimizers.append(OptimizerInfo(solver or "solver", _SOLVERS.get(states)))


ADAPTER = Nnabla()
