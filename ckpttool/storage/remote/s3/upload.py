"""Writing to S3. The stage is a set of multipart uploads, none of which can be seen until it is completed."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.limits import MIB
from ckpttool.model.resources import Progress
from ckpttool.storage.failures import already_exists, os_errors
from ckpttool.storage.remote.path import RemotePath
from ckpttool.storage.remote.s3.client import S3Client, content_md5, status_of
from ckpttool.storage.stage import Stage

_PART_BYTES = 8 * MIB
_MOST_PARTS = 10_000
_BYTES_IN_FLIGHT = 32 * MIB
_TOKEN = "ckpttool-upload"


@dataclass
class _Upload:
    path: RemotePath
    identifier: str
    parts: list[dict[str, Any]] = field(default_factory=list)


class UploadStage(Stage):
    builds_elsewhere = True

    def __init__(self, store: S3Client, folder: RemotePath, scratch: Path) -> None:
        self._store, self._folder, self._scratch = store, folder.afresh(), scratch
        self._open: dict[str, _Upload] = {}
        self._token = os.urandom(8).hex()

    def can_undo(self, count: int) -> bool:
        return count <= 1

    def path(self, name: str) -> Path:
        path = self._scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def send(self, name: str, progress: Progress | None = None) -> None:
        local, path = self.path(name), self._folder / name
        begin = partial(self._store.call, "create_multipart_upload", path, Key=path.key)
        settings = self._store.upload_settings
        settings["Metadata"] = {**settings.get("Metadata", {}), _TOKEN: self._token}
        upload = self._open[name] = _Upload(path, self._store.attempt(path, partial(begin, **settings))["UploadId"])
        size = local.stat().st_size
        step = max(_PART_BYTES, -(-size // _MOST_PARTS))
        pool = ThreadPoolExecutor(max(_BYTES_IN_FLIGHT // step, 1))
        try:
            for part in pool.map(partial(self._send_part, upload, local, step), range(0, max(size, 1), step)):
                upload.parts.append(part)
                if progress is not None and size:
                    progress(f"uploading {name}", min(len(upload.parts) * step, size), size)
        finally:
            pool.shutdown(cancel_futures=True)
        local.unlink()

    def _send_part(self, upload: _Upload, local: Path, step: int, offset: int) -> dict[str, Any]:
        with local.open("rb") as file:
            file.seek(offset)
            data = file.read(step)
        number = offset // step + 1
        send = partial(self._call, "upload_part", upload, PartNumber=number, Body=data, ContentMD5=content_md5(data))
        return {"PartNumber": number, "ETag": self._store.attempt(upload.path, send)["ETag"]}

    def _call(self, method: str, upload: _Upload, **arguments: Any) -> Any:
        return self._store.call(method, upload.path, Key=upload.path.key, UploadId=upload.identifier, **arguments)

    def commit(self, names: Sequence[str], *, remove: Sequence[str] = (), overwrite: bool = False) -> None:
        for name in names:
            if name not in self._open:
                self.send(name)
        folder = self._folder.afresh()
        taken = [name for name in (names[-1], *remove, *names[:-1]) if (folder / name).exists()]
        if taken and not overwrite:
            raise already_exists(folder / taken[0])
        # The old mark goes first and the new one comes last, so that a mix never passes for a whole.
        going = [name for name in taken if name in remove or (name == names[-1] and len(names) > 1)]
        for batch in (going[:1], going[1:]):
            self._store.delete_keys(folder, [(folder / name).key for name in batch])
        try:
            for name in names:
                self._store.attempt(folder / name, partial(self._complete, self._open[name], overwrite))
                del self._open[name]
        except BaseException:
            folder = folder.afresh()
            with suppress(CheckpointError):
                if not taken:  # Else what has been put in place may be all that there is.
                    ours = [folder / name for name in reversed(names) if self._is_ours(folder / name)]
                    self._store.delete_keys(folder, [path.key for path in ours])
            raise

    def _complete(self, upload: _Upload, overwrite: bool) -> None:
        complete = partial(self._call, "complete_multipart_upload", upload, MultipartUpload={"Parts": upload.parts})
        try:
            complete(**({} if overwrite else {"IfNoneMatch": "*"}))
            return
        except ClientError as error:
            status = status_of(error)
            if status not in (404, 412, 501):
                raise
        if status == 501:  # The store has no conditional writes.
            complete()
        elif not self._is_ours(upload.path):  # An earlier attempt may have worked, and only its answer been lost.
            if status == 412:
                raise already_exists(upload.path)
            raise RefusedError(upload.path, "store_error", "the store has dropped the upload", "Run it again")

    def _is_ours(self, path: RemotePath) -> bool:
        head = self._store.attempt(path, partial(self._store.head, path))
        return head is not None and {k.lower(): v for k, v in head["Metadata"].items()}.get(_TOKEN) == self._token

    def abandon(self) -> None:
        for upload in self._open.values():
            try:
                self._store.attempt(upload.path.afresh(), partial(self._call, "abort_multipart_upload", upload))
            except CheckpointError as error:
                if error.cause == "network_error":  # The rest would wait in vain too.
                    return


@contextmanager
def uploading(store: S3Client, folder: RemotePath) -> Iterator[UploadStage]:
    """What is not committed is abandoned."""
    with os_errors(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="ckpttool-upload-") as scratch:
        stage = UploadStage(store, folder, Path(scratch))
        try:
            yield stage
        finally:
            stage.abandon()
