"""What a remote store says of a file, and what its failures mean."""

from __future__ import annotations

import re
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path

from ckpttool.model.errors import CheckpointError, UnreadableError
from ckpttool.storage.failures import file_changed

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
TRANSIENT_CODES = (
    "RequestTimeout", "SlowDown", "InternalError", "BadDigest", "ConditionalRequestConflict", "KMS.ThrottlingException",
)  # fmt: skip
ARCHIVED_CODES = ("InvalidObjectState", "BlobArchived")  # S3's and Azure's.
_MESSAGE_CHARACTERS = 400


@dataclass(frozen=True, slots=True)
class Info:
    size: int = 0
    modified: int = 0  # In seconds since 1970, or 0 where the store does not say.
    version: str = ""  # Changes when the contents do. Empty where the store gives nothing of the kind.
    is_folder: bool = False
    comes_whole: bool = False  # A web server sends it in chunks or compressed, so that it has no ranges.

    @property
    def modified_ns(self) -> int:
        """A store keeps whole seconds. The version stands in for the fraction, so that a quick rewrite still shows."""
        return self.modified * 10**9 + zlib.crc32(self.version.encode()) % 10**9


FOLDER = Info(is_folder=True)


class Transient(Exception):
    """A failure that may pass. Its text is ours: a library's may hold a signed URL."""

    def __init__(self, what: str, wait_seconds: float = 0.0) -> None:
        super().__init__(what)
        self.wait_seconds = wait_seconds  # What the store has asked for.


def for_status(
    path: Path, status: int, code: str = "", message: str = "", headers: Mapping[str, str] | None = None
) -> Exception:
    """`code` and `message` are the store's own."""
    what = in_its_words(f"HTTP {status} {code}".strip(), message)
    if status in _TRANSIENT_STATUSES or code in TRANSIENT_CODES:
        return Transient(what, _wait_asked(headers or {}))
    if code in ARCHIVED_CODES:
        remedy = "Restore it from the archive (`aws s3api restore-object` on S3), and try again when that is done"
        return UnreadableError(path, "archived", f"it is archived, and cannot be read until restored ({what})", remedy)
    if status in (401, 403) or code.startswith("KMS."):
        remedy = "Check the credentials, and that they may use its encryption key; a signed URL may have expired"
        return UnreadableError(path, "permission_denied", f"access is denied ({what})", remedy)
    if status in (404, 410):
        return UnreadableError(path, "not_found", f"no such file or folder ({what})", "Check the URL")
    return refused_by_store(path, what)


def in_its_words(what: str, message: str) -> str:
    """A store's message, on one line and without the query of any URL in it, which may be a signature."""
    message = " ".join(re.sub(r"\?\S+", "", message).split())[:_MESSAGE_CHARACTERS].rstrip(".")
    return f"{what}: {message}" if message else what


def _wait_asked(headers: Mapping[str, str]) -> float:
    """By `Retry-After`, in seconds or as a date, or by a `RateLimit` of which nothing remains, as the Hub sends."""
    named = {name.lower(): value.strip() for name, value in headers.items()}
    waits = [float(seconds) for seconds in re.findall(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", named.get("ratelimit", ""))]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after := named.get("retry-after", "")):
        waits.append(float(after))
    elif until := seconds_of(after):
        waits.append(until - (seconds_of(named.get("date", "")) or time.time()))
    return max([0.0, *waits])


def seconds_of(http_date: str) -> int:
    """Since 1970, or 0 if it is no date."""
    try:
        return int(parsedate_to_datetime(http_date).timestamp())
    except (ValueError, OverflowError):
        return 0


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
