"""What a remote store says of a file, and what its failures mean."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.errors import CheckpointError, UnreadableError
from ckpttool.storage.failures import file_changed

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True, slots=True)
class Info:
    size: int = 0
    modified: int = 0  # In seconds since 1970, or 0 where the store does not say.
    version: str = ""  # Changes when the contents do. Empty where the store gives nothing of the kind.
    is_folder: bool = False

    @property
    def modified_ns(self) -> int:
        """A store keeps whole seconds. The version stands in for the fraction, so that a quick rewrite still shows."""
        return self.modified * 10**9 + zlib.crc32(self.version.encode()) % 10**9


FOLDER = Info(is_folder=True)


class Transient(Exception):
    """A failure that may pass. Its text is ours: a library's may hold a signed URL."""


def for_status(path: Path, status: int, code: str = "") -> Exception:
    what = f"HTTP {status} {code}".strip()
    if status in _TRANSIENT_STATUSES:
        return Transient(what)
    if status in (401, 403):
        remedy = "Check the credentials and what they allow; a signed URL may have expired"
        return UnreadableError(path, "permission_denied", f"access is denied ({what})", remedy)
    if status in (404, 410):
        return UnreadableError(path, "not_found", f"no such file or folder ({what})", "Check the URL")
    return refused_by_store(path, what)


def refused_by_store(path: Path, what: str) -> CheckpointError:
    remedy = "Check the URL, the credentials and the store's settings"
    return UnreadableError(path, "store_error", f"the request failed ({what})", remedy)


def range_ignored(path: Path) -> CheckpointError:
    detail = "the server does not send the range of bytes that is asked for"
    return UnreadableError(path, "range_ignored", detail, "Download the file, or use a server that supports Range")


def require_range(path: Path, info: Info, start: int, stop: int, content_range: str | None) -> None:
    """An answer with no Content-Range is the whole file, which is right only if the whole was asked for."""
    sent, _, total = (content_range or f"bytes 0-{info.size - 1}/*").partition("/")
    if total not in ("*", str(info.size)):
        raise file_changed(path)
    if sent != f"bytes {start}-{stop - 1}":
        raise range_ignored(path)
