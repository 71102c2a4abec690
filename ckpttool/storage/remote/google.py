"""Google Cloud Storage, through gcsfs."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import Any

from ckpttool.storage.failures import file_changed
from ckpttool.storage.remote import answers
from ckpttool.storage.remote.answers import Info
from ckpttool.storage.remote.filesystems import FilesystemStore
from ckpttool.storage.remote.path import RemotePath


class GoogleStore(FilesystemStore):
    protocol = "gs"

    def describe(self, fields: Any) -> Info:
        modified = 0
        with suppress(KeyError, ValueError):
            modified = int(datetime.fromisoformat(fields["updated"].replace("Z", "+00:00")).timestamp())
        return Info(int(fields["size"]), modified, str(fields.get("generation", "")))

    def info(self, path: RemotePath) -> Info | None:
        self.files.invalidate_cache()
        return super().info(path)

    def children(self, folder: RemotePath) -> dict[str, Info | None]:
        self.files.invalidate_cache()
        return super().children(folder)

    def fetch(self, path: RemotePath, info: Info, start: int, stop: int) -> bytes:
        data: bytes = self.files.cat_file(self.place(path), start=start, end=stop)
        if self.info(path) != info:  # A generation never comes back, so the same one now is the one that was read.
            raise file_changed(path)
        if len(data) > stop - start:
            raise answers.range_ignored(path)
        return data

    def explain(self, path: RemotePath, error: Exception) -> Exception:
        if type(error) is OSError and str(error).startswith("Forbidden"):  # All that gcsfs keeps of a 403.
            return answers.for_status(path, 403, message=str(error).partition("\n")[2])
        return super().explain(path, error)
