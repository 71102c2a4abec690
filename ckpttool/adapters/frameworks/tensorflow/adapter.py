"""The files of one prefix (`ckpt-9.index` and `ckpt-9.data-*`), and SavedModel folders."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckpttool.adapters.base import Adapter, Pointer, Save
from ckpttool.adapters.common.filenames import numbers_in, parse_name
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import parsing
from ckpttool.model.checkpoint import Checkpoint, Problem
from ckpttool.model.errors import CheckpointError, truncated, unsupported
from ckpttool.storage.files import exists, files_under

_INDEX = ".index"
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_MEMBER = re.compile(r"(?P<prefix>.+)\.(?P<kind>index|meta|data-\d{5}-of-\d{5})(?P<temporary>\.tempstate\d+)?")
_STAGING = re.compile(r"(?P<prefix>.+)_temp(_[0-9a-f]+)?")
_STAGED = re.compile(r"part-\d{5}-of-\d{5}\..+")
_NUMBERED = re.compile(r"(?P<base>.+)-(?P<number>\d{1,18})")
_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_BESIDE_GRAPH = ("fingerprint.pb", "keras_metadata.pb")
_SUBFOLDERS = ("assets", "assets.extra", "debug")
_LATEST = re.compile(r"""^\s*model_checkpoint_path\s*:\s*(["'])((?:\\.|(?!\1)[^\\\n])*)\1""", re.MULTILINE)


def _latest_named(text: str) -> list[str]:
    """The value is a prefix with C escapes. It may be an absolute path on another machine, so only its end counts."""
    names = []
    for match in _LATEST.finditer(text):
        value = re.sub(r"\\([^\\0-7xnt\"'])", r"/\1", match[2].replace("\\\\", "/"))  # Windows' separators.
        with suppress(ValueError):
            value = codecs.decode(value.encode(), "unicode_escape").encode("latin-1").decode("utf-8", "replace")
        names.append(value.rpartition("/")[2] + _INDEX)
    return names


class TensorFlow(Adapter):
    name = "tensorflow"
    priority = 15  # A data file is bare values, which can begin like any format.
    suffixes = (_INDEX,)
    implied_suffix = _INDEX
    markers = (*_GRAPHS, "variables.index")
    pointers = (Pointer("checkpoint", _latest_named),)

    def claims(self, probe: Probe) -> bool:
        if probe.is_folder:
            return _is_saved_model(probe) or _is_staging(probe)
        match = _MEMBER.fullmatch(probe.name)
        return match is not None and _is_bundle(probe.parent, match["prefix"], [probe.name])

    def read(self, probe: Probe) -> Checkpoint:
        if not probe.is_folder:
            return _read_prefix(probe)
        draft = Draft(probe, "saved-model" if _is_saved_model(probe) else self.name)
        if _is_saved_model(probe):
            _read_saved_model(draft)
            return draft.finish()
        draft.files = [probe.path / name for name in probe.listing.files if _STAGED.fullmatch(name)]
        draft.unfinished = "its shards were never merged and moved out of this folder"
        draft.problems.append(Problem(missing_file(probe.path.with_name(_staged_index(probe.name)), "the save")))
        return draft.finish(count_is_step=False)

    def saves(self, folder: Probe) -> Iterable[Save]:
        if _STAGING.fullmatch(folder.name) and _is_staging(folder):
            return
        for prefix, names in _members(folder).items():
            if _is_bundle(folder, prefix, names):
                has_index = prefix + _INDEX in names
                files = tuple(folder.path / name for name in names if not has_index or ".tempstate" not in name)
                unfinished = None if has_index else f"it has no {_INDEX} file, which is written last"
                yield replace(_save(folder.path / (prefix + _INDEX), prefix), files=files, unfinished=unfinished)
        yield from _staged_saves(folder)


def _members(folder: Probe) -> dict[str, list[str]]:
    """The files of each prefix. The index is first, so that a save that is half deleted does not look whole."""
    members: dict[str, list[str]] = {}
    for name in sorted(folder.listing.files, key=lambda name: not name.endswith(_INDEX)):
        if match := _MEMBER.fullmatch(name):
            members.setdefault(match["prefix"], []).append(name)
    return members


def _is_bundle(folder: Probe, prefix: str, names: list[str]) -> bool:
    """Other programs write `.index` and `.meta` files too."""
    if any(".data-" in name[len(prefix) :] for name in names):
        return True
    with suppress(CheckpointError):
        index = (folder / (prefix + _INDEX)).blob
        if index.read(max(index.size - len(_TABLE_MAGIC), 0)) == _TABLE_MAGIC:
            return True
        return any(name.startswith(f"{prefix}.data-") for name in folder.listing.files)
    return False


def _save(path: Path, prefix: str) -> Save:
    """TensorFlow ends a prefix in `-N`, where N is the step, or the number of saves so far."""
    name, spans = prefix + _INDEX, parse_name(prefix + _INDEX).spans
    numbered = _NUMBERED.fullmatch(prefix)
    if not spans and numbered and numbers_in(name)[-1].meaning == "integer":  # Not `fold-3`, nor a date.
        return Save(path, f"{numbered['base']}-N{_INDEX}", step=int(numbered["number"]))
    for start, end in reversed(spans):
        name = f"{name[:start]}N{name[end:]}"
    return Save(path, name)


def _is_staging(folder: Probe) -> bool:
    return _STAGING.fullmatch(folder.name) is not None and any(map(_STAGED.fullmatch, folder.listing.files))


def _staged_index(name: str) -> str:
    return name.rpartition("_temp")[0] + _INDEX


def _staged_saves(folder: Probe) -> Iterator[Save]:
    for name in folder.listing.folders:
        with suppress(CheckpointError):
            if (match := _STAGING.fullmatch(name)) and _is_staging(folder / name):
                yield _save(folder.path / name, match["prefix"])


def _read_prefix(given: Probe) -> Checkpoint:
    """Any file of a prefix stands for its index."""
    from ckpttool.adapters.frameworks.tensorflow.variables import read_variables

    folder, prefix = given.parent, _MEMBER.sub(r"\g<prefix>", given.name)
    index = given if given.name == prefix + _INDEX else folder / (prefix + _INDEX)
    if index is not given and not exists(index.path):
        raise missing_file(index.path, given.name)
    draft, graph = Draft(index, TensorFlow.name, files=[index.path]), folder / f"{prefix}.meta"
    read_variables(draft, index, root_is_model=prefix == "variables")
    if exists(graph.path):
        draft.files.append(graph.path)
        _require_whole_message(draft, graph)
    checkpoint = draft.finish()
    if checkpoint.step is not None or (step := _save(index.path, prefix).step) is None:
        return checkpoint
    return replace(checkpoint, step=step, named_counters=checkpoint.named_counters | {"step"})


def _is_saved_model(folder: Probe) -> bool:
    if not folder.files.isdisjoint(_GRAPHS):
        return True
    with suppress(CheckpointError):
        return "variables" in folder.listing.folders and "variables.index" in (folder / "variables").files
    return False


def _read_saved_model(draft: Draft) -> None:
    from ckpttool.adapters.frameworks.tensorflow.variables import read_variables

    folder, variables = draft.probe, draft.probe / "variables"
    members = _members(variables).get("variables", []) if "variables" in folder.listing.folders else []
    if not members and "variables" in folder.listing.folders and not variables.listing.folders:
        raise unsupported(folder.path, "this SavedModel has no variables: any weights are frozen into its graph")
    graphs = [name for name in _GRAPHS if name in folder.files]
    draft.files += [folder.path / name for name in (*graphs, *_BESIDE_GRAPH) if name in folder.files]
    draft.files += [variables.path / name for name in members]
    for name in filter(folder.listing.folders.__contains__, _SUBFOLDERS):
        draft.files += files_under(folder.path / name)
    if "variables.index" not in members:
        raise missing_file(variables.path / "variables.index", "the SavedModel")
    if not graphs:
        draft.unfinished = "it has no saved_model.pb, which is written last"
    elif graphs[0].endswith(".pb"):
        _require_whole_message(draft, folder / graphs[0])
    read_variables(draft, variables / "variables.index", root_is_model=True)


def _require_whole_message(draft: Draft, file: Probe) -> None:
    """The graph is not needed to read the weights, but TensorFlow cannot load one that is cut short."""
    from ckpttool.containers.detect import stand_in
    from ckpttool.containers.protobuf import fields

    with draft.part("other"), parsing(file.path, "the graph"):
        if error := stand_in(file.blob, file.head):
            raise error
        is_text = file.head.startswith(b"meta_info_def")  # `as_text=True`.
        if not is_text and 2 not in {number for number, _, _ in fields(file.blob)}:
            raise truncated(file.path, "it ends before the graph")


ADAPTER = TensorFlow()
