"""Deleting a checkpoint from S3, which has no rename.

A journal object first names every key, which hides the checkpoint from listings. The key that marks it complete then
goes by itself, so that no other tool takes what is left for whole, and the rest follow.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.limits import MAX_HEADER_BYTES
from ckpttool.storage.files import list_folder, open_file
from ckpttool.storage.remote.path import RemotePath
from ckpttool.storage.remote.s3 import delete_keys, writable
from ckpttool.storage.remote.store import Info, attempt
from ckpttool.storage.removal import bad_journal, journal_name, journals_in

_VERSION = "store-1"  # A copy of the run on a disk must not act on it.


@dataclass(frozen=True)
class _Journal:
    folder: str | None  # The checkpoint's, if it is one.
    files: dict[str, list[object]]  # Each key's identity, in the order to delete them. Both are relative to the run.

    def left(self, run: RemotePath) -> list[str]:
        """What is still to be deleted: nothing, if the checkpoint has been written again since."""
        now = _objects(run, self.folder, self.files)
        is_same = all(self.files.get(name) == _identity(info) for name, info in now.items())
        return [name for name in self.files if name in now] if is_same else []


def _identity(info: Info) -> list[object]:
    return [info.size, info.modified, info.version]


def _key(run: RemotePath, name: str) -> str:
    return "/".join((*run.names, name))


def _objects(run: RemotePath, folder: str | None, names: Iterable[str]) -> dict[str, Info]:
    run, store = writable(run)
    if folder is not None:
        return {key.removeprefix(_key(run, "")): info for key, info in store.keys_under(run / folder).items()}
    return {name: info for name in names if (info := (run / name).info()) is not None and not info.is_folder}


def remove_remote(folder: Path, whole: Path | None, files: Sequence[Path], stamps: set[tuple[Path, int, int]]) -> None:
    """Delete these files, the first before any other, if each still has its stamp. `whole` is their own folder."""
    run, store = writable(folder)
    inner = None if whole is None else whole.relative_to(run).as_posix()
    names = [file.relative_to(run).as_posix() for file in files]
    if "." in (inner, *names):
        raise RefusedError(run, "outside_run", "this is the run itself", "Delete it yourself if you mean to")
    now = _objects(run, inner, names)
    placeholders = [name for name, info in now.items() if name.endswith("/") and not info.size]
    for name in now.keys() - placeholders:
        if name not in names or (run / name, now[name].size, now[name].modified_ns) not in stamps:
            detail = f"it was to go, but {name} is not as it was when the plan was made"
            raise RefusedError(whole or run / name, "run_changed", detail, "Run prune again")
    journal = _Journal(inner, {name: _identity(now[name]) for name in (*names, *placeholders) if name in now})
    keys = [_key(run, name) for name in journal.files]
    if len(keys) <= 1:
        return delete_keys(run, store, keys)
    path, body = run / f"{journal_name()}.json", json.dumps({"version": _VERSION, **asdict(journal)}).encode()
    attempt(path, partial(store.call, "put_object", path, Key=path.key, Body=body, **store.upload_settings))
    try:
        delete_keys(run, store, keys[:1])
    except CheckpointError as error:
        if error.cause in ("delete_failed", "permission_denied"):  # It is still whole, so it is listed again.
            with suppress(CheckpointError):
                delete_keys(run, store, [path.key])
        raise
    delete_keys(run, store, keys[1:])
    return delete_keys(run, store, [path.key])


def _read(path: Path) -> _Journal:
    try:
        fields = json.loads(open_file(path).read(0, MAX_HEADER_BYTES))
        if fields.pop("version") != _VERSION:
            raise ValueError("it is of another version")
        journal = _Journal(**fields)
        inner = () if journal.folder is None else (journal.folder,)
        if any({"", ".", ".."} & set(name.removesuffix("/").split("/")) for name in (*inner, *journal.files.keys())):
            raise ValueError("it names files outside the folder")
        return journal
    except (CheckpointError, ValueError, TypeError, LookupError, AttributeError) as error:
        if isinstance(error, CheckpointError) and error.cause == "not_found":  # Another prune has just finished it.
            return _Journal(None, {})
        raise bad_journal(path, error) from error


def condemned_remote(folder: Path, names: Iterable[str]) -> set[str]:
    run, gone = writable(folder)[0], set()
    for journal in map(_read, journals_in(folder, names)):
        if left := journal.left(run):
            gone |= set(left) if journal.folder is None else {journal.folder}
    return gone


def finish_remote(folder: Path) -> None:
    run, store = writable(folder)
    for path in journals_in(run, list_folder(run).files) if run.exists() else ():
        keys = [_key(run, name) for name in _read(path).left(run)]
        for batch in (keys[:1], keys[1:], [_key(run, path.name)]):
            delete_keys(run, store, batch)
