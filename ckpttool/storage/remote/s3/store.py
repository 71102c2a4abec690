"""S3 as a store that can be written to and pruned."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.limits import MAX_HEADER_BYTES
from ckpttool.model.run import Stamp
from ckpttool.storage.failures import already_exists, changed_since_plan, folder_in_the_way, outside_run
from ckpttool.storage.journals import Identities, Journals, in_order, journals_in
from ckpttool.storage.local.steps import require_temporary_space
from ckpttool.storage.remote.answers import Info
from ckpttool.storage.remote.path import RemotePath, remote
from ckpttool.storage.remote.s3.client import S3Client, content_md5
from ckpttool.storage.remote.s3.upload import uploading
from ckpttool.storage.stage import Stage

_FIRST_JOURNAL_VERSION = "store-1"


class S3Store(S3Client):
    can_write = True

    def require_vacant(self, path: Path, overwrite: bool) -> None:
        if path.is_dir():
            raise folder_in_the_way(path)
        if path.exists() and not overwrite:
            raise already_exists(path)

    def require_room(self, folder: Path, sizes: Sequence[int]) -> None:
        require_temporary_space(max(sizes, default=0))

    def stage(self, folder: Path, names: Sequence[str] = ()) -> AbstractContextManager[Stage]:
        return uploading(self, remote(folder))

    def remove(
        self,
        run: Path,
        paths: Sequence[Path],
        files: Sequence[Path],
        stamps: Iterable[Stamp],
        trash: Path | None = None,
    ) -> None:
        if trash is not None:
            detail = "--trash cannot be used in a bucket, which cannot rename files"
            raise RefusedError(
                trash, "bad_trash", detail, "Leave it out. To be able to undo a prune, turn on the bucket's versioning"
            )
        for path in paths:
            if run not in path.parents:
                raise outside_run(path, run)
        journals, names = _S3Journals(self), [path.relative_to(run).as_posix() for path in paths]
        now = journals.objects(run, names)
        then = {each.path: (each.size, each.modified_ns) for each in stamps}
        for name, info in now.items():
            is_placeholder = name.endswith("/") and not info.size
            if not is_placeholder and then.get(run / name) != (info.size, info.modified_ns):
                raise changed_since_plan(paths[0], name)
        first = [file.relative_to(run).as_posix() for file in files if run in file.parents]
        journals.remove(run, names, in_order(_identities(now), first))
        with suppress(CheckpointError):
            self._drop_empty_folders(remote(run).afresh(), names, now)

    def _drop_empty_folders(self, run: RemotePath, paths: Sequence[str], deleted: Iterable[str]) -> None:
        """A store that keeps real folders, as SeaweedFS does, would go on listing them."""
        folders = {parent.as_posix() for name in deleted for parent in PurePosixPath(name).parents}
        for path in folders.intersection(paths):
            if (run / path).name in self.children((run / path).parent) and not self._holds_files(run / path):
                inside = (name for name in folders if f"{name}/".startswith(f"{path}/"))
                self.delete_keys(run, [_key(run, f"{name}/") for name in sorted(inside, reverse=True)])

    def _holds_files(self, folder: RemotePath) -> bool:
        return any(not key.endswith("/") for key in self.keys_under(folder))

    def condemned(self, folder: Path, names: Iterable[str]) -> set[str]:
        journals = _S3Journals(self)
        return {name for path in journals_in(folder, names) for name in journals.condemned(journals.find(path))}

    def finish_removals(self, folder: Path) -> list[CheckpointError]:
        journals, run, problems = _S3Journals(self), remote(folder).afresh(), []
        for path in journals_in(run, run.children()) if run.exists() else ():
            try:
                journals.finish(journals.find(path))
            except CheckpointError as error:
                problems.append(error)
        return problems


class _S3Journals(Journals):
    version = "store-2"

    def __init__(self, client: S3Client) -> None:
        self._client = client

    def objects(self, run: Path, paths: Sequence[str]) -> dict[str, Info]:
        top, found = remote(run).afresh(), dict[str, Info]()
        for name in paths:
            info = (top / name).info()
            if info is not None and info.is_folder:
                inside = self._client.keys_under(top / name)
                found |= {key.removeprefix(_key(run, "")): each for key, each in inside.items()}
            elif info is not None:
                found[name] = info
        return found

    def identities(self, run: Path, paths: Sequence[str]) -> Identities:
        return _identities(self.objects(run, paths))

    def contents(self, fields: Any) -> tuple[list[str], Identities]:
        if fields["version"] != _FIRST_JOURNAL_VERSION:
            return super().contents(fields)
        return list(fields["files"]) if fields["folder"] is None else [fields["folder"]], fields["files"]

    def delete(self, run: Path, names: Sequence[str]) -> None:
        self._client.delete_keys(remote(run), [_key(run, name) for name in names])

    def read(self, path: Path) -> bytes:
        try:
            return self._client.open(remote(path).afresh()).read(0, MAX_HEADER_BYTES)
        except CheckpointError as error:
            if error.cause != "not_found":
                raise
            return b""  # Another prune has just finished it.

    def write(self, path: Path, data: bytes) -> None:
        self._request("put_object", path, Body=data, ContentMD5=content_md5(data), **self._client.upload_settings)

    def discard(self, path: Path) -> None:
        self._request("delete_object", path)

    def _request(self, method: str, path: Path, **arguments: Any) -> None:
        place = remote(path)
        self._client.attempt(place, partial(self._client.call, method, place, Key=place.key, **arguments))


def _identities(objects: dict[str, Info]) -> Identities:
    return {name: [info.size, info.modified, info.version] for name, info in objects.items()}


def _key(run: Path, name: str) -> str:
    """Not by way of a path, which would drop the closing slash of a folder's own object."""
    return "/".join((*remote(run).names, name))
