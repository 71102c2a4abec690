"""The stores that are read through fsspec's general interface: Google Cloud Storage and the Hugging Face Hub."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import fsspec

from ckpttool.model.errors import UnreadableError
from ckpttool.storage.failures import file_changed
from ckpttool.storage.remote import answers
from ckpttool.storage.remote.answers import FOLDER, Info, Transient
from ckpttool.storage.remote.path import RemotePath
from ckpttool.storage.remote.store import RemoteStore

_TRANSIENT_WORDS = ("Timeout", "Connect", "Protocol", "Payload", "ReadError", "ChunkedEncoding")


def _status(error: Exception) -> object:
    return getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)


class _FilesystemStore(RemoteStore):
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
        name, status = type(error).__name__, _status(error)
        if isinstance(status, int):
            return answers.for_status(path, status)
        if isinstance(error, (FileNotFoundError, PermissionError)):
            return answers.for_status(path, 404 if isinstance(error, FileNotFoundError) else 403)
        return (
            Transient(name) if any(word in name for word in _TRANSIENT_WORDS) else answers.refused_by_store(path, name)
        )


class GoogleStore(_FilesystemStore):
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


class HubStore(_FilesystemStore):
    """Each operation reads a repository at one commit, so a push cannot mix two versions."""

    protocol = "hf"

    def place(self, path: RemotePath) -> str:
        from huggingface_hub import HfApi

        where = self.files.resolve_path(super().place(path))
        if not hasattr(where, "repo_id"):
            raise answers.refused_by_store(path, "only repositories can be read")
        repository = (where.repo_type, where.repo_id, where.revision)
        if repository not in path.view.commits:
            found = HfApi().repo_info(where.repo_id, repo_type=where.repo_type, revision=where.revision)
            path.view.commits[repository] = str(found.sha)
        kind = "" if where.repo_type == "model" else f"{where.repo_type}s/"
        return f"{kind}{where.repo_id}@{path.view.commits[repository]}/{where.path_in_repo}".rstrip("/")

    def info(self, path: RemotePath) -> Info | None:
        if path.names:
            try:
                return super().info(path)
            except (NotImplementedError, ValueError):
                pass
            except Exception as error:
                if _status(error) == 404:  # Such as NAME@latest, which is no revision.
                    return None
                raise
        raise UnreadableError(path, "not_found", "this names no repository", "Write hf://OWNER/NAME")

    def children(self, folder: RemotePath) -> dict[str, Info | None]:
        is_owner = len(folder.names) < (2 if folder.origin.host in ("datasets", "spaces") else 1)
        return {} if is_owner else super().children(folder)

    def describe(self, fields: Any) -> Info:
        return Info(fields["size"], 0, str(fields.get("blob_id", "")))

    def fetch(self, path: RemotePath, info: Info, start: int, stop: int) -> bytes:
        with self.files.open(self.place(path), "rb", cache_type="none") as file:
            file.seek(start)
            data: bytes = file.read(stop - start)
        if len(data) > stop - start:
            raise answers.range_ignored(path)
        return data
