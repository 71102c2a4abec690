"""What the stores that are read through fsspec's general interface share."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import fsspec

from ckpttool.storage.remote import answers
from ckpttool.storage.remote.answers import FOLDER, Info, Transient
from ckpttool.storage.remote.path import RemotePath
from ckpttool.storage.remote.store import RemoteStore

_TRANSIENT_WORDS = ("Timeout", "Connect", "Protocol", "Payload", "ReadError", "ChunkedEncoding")


def status_of(error: Exception) -> object:
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)


class FilesystemStore(RemoteStore):
    protocol: str

    @cached_property
    def files(self) -> Any:
        return fsspec.filesystem(self.protocol, skip_instance_cache=True)

    def place(self, path: RemotePath) -> str:
        return "/".join((path.origin.host, *path.names))

    def describe(self, fields: Any) -> Info:
        raise NotImplementedError

    def _info(self, fields: Any) -> Info:
        return FOLDER if fields["type"] == "directory" else self.describe(fields)

    def info(self, path: RemotePath) -> Info | None:
        try:
            return self._info(self.files.info(self.place(path)))
        except FileNotFoundError:
            return None

    def children(self, folder: RemotePath) -> dict[str, Info | None]:
        place = self.place(folder)
        listed = [each for each in self.files.ls(place, detail=True) if each["name"].rstrip("/") != place]
        return {each["name"].rstrip("/").rpartition("/")[2]: self._info(each) for each in listed}

    def explain(self, path: RemotePath, error: Exception) -> Exception:
        name, status = type(error).__name__, status_of(error)
        if isinstance(status, int):
            message = getattr(error, "server_message", None) or getattr(error, "message", None) or ""
            headers = getattr(getattr(error, "response", None), "headers", None)
            return answers.for_status(path, status, message=str(message), headers=headers)
        if isinstance(error, (FileNotFoundError, PermissionError)):
            return answers.for_status(path, 404 if isinstance(error, FileNotFoundError) else 403)
        return (
            Transient(name) if any(word in name for word in _TRANSIENT_WORDS) else answers.refused_by_store(path, name)
        )
