"""Repositories on the Hugging Face Hub."""

from __future__ import annotations

from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from ckpttool.model.errors import UnreadableError
from ckpttool.storage.remote import answers
from ckpttool.storage.remote.answers import Info
from ckpttool.storage.remote.filesystems import FilesystemStore, status_of
from ckpttool.storage.remote.path import RemotePath

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class HubStore(FilesystemStore):
    """Each operation reads a repository at one commit, so a push cannot mix two versions."""

    protocol = "hf"

    def place(self, path: RemotePath) -> str:
        where = self._resolve(path)
        if not hasattr(where, "repo_id"):
            raise answers.refused_by_store(path, "only repositories can be read")
        repository = (where.repo_type, where.repo_id, where.revision)
        if repository not in path.view.commits:
            found = HfApi().repo_info(where.repo_id, repo_type=where.repo_type, revision=where.revision)
            if found.gated:  # Anyone may list such a repository, and then each of its files would be denied.
                self._require_access(where)
            path.view.commits[repository] = str(found.sha)
        kind = "" if where.repo_type == "model" else f"{where.repo_type}s/"
        return f"{kind}{where.repo_id}@{path.view.commits[repository]}/{where.path_in_repo}".rstrip("/")

    def _resolve(self, path: RemotePath) -> Any:
        try:
            return self.files.resolve_path(super().place(path))
        except FileNotFoundError as error:
            if not isinstance(error.__cause__, RepositoryNotFoundError):
                raise
            self.files.invalidate_cache()  # The answer may be another after logging in.
            raise error.__cause__ from None

    def _require_access(self, where: Any) -> None:
        try:
            HfApi().auth_check(where.repo_id, repo_type=where.repo_type)
        except HfHubHTTPError as error:
            if isinstance(error, GatedRepoError) or status_of(error) != 404:  # A mirror may not have this check.
                raise

    def explain(self, path: RemotePath, error: Exception) -> Exception:
        if isinstance(error, GatedRepoError):
            remedy = f"Accept its terms on its page of the Hub, and {_LOG_IN}"
            return UnreadableError(path, "permission_denied", "the repository is gated", remedy)
        if isinstance(error, RepositoryNotFoundError):
            detail = "there is no such repository, or it is private"
            return UnreadableError(path, "not_found", detail, f"Check its name; if it is private, {_LOG_IN}")
        return super().explain(path, error)

    def info(self, path: RemotePath) -> Info | None:
        if path.names:
            try:
                return super().info(path)
            except (NotImplementedError, ValueError):
                pass
            except Exception as error:
                if status_of(error) == 404 and not isinstance(error, RepositoryNotFoundError):
                    return None  # Such as NAME@latest, which is no revision.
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
