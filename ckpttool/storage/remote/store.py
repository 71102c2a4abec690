"""What every kind of store provides, and how its failures are retried and reported."""

from __future__ import annotations

import random
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ckpttool.model.errors import CheckpointError, UnreadableError

if TYPE_CHECKING:
    from ckpttool.storage.remote.path import RemotePath

Result = TypeVar("Result")

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.4
CONNECT_SECONDS = 10
SILENCE_SECONDS = 60
_REST_SECONDS = 2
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


class Store(ABC):
    """Each method makes one attempt; call it through `attempt`."""

    @abstractmethod
    def info(self, path: RemotePath) -> Info | None:
        """None if there is nothing there."""

    @abstractmethod
    def children(self, folder: RemotePath) -> dict[str, Info | None]:
        """What a folder holds, by name. A file of which only the name is known has None."""

    @abstractmethod
    def fetch(self, path: RemotePath, info: Info, start: int, stop: int) -> bytes | bytearray:
        """Exactly this range of exactly this version."""

    @abstractmethod
    def explain(self, path: RemotePath, error: Exception) -> Exception:
        """Our error, or a `Transient`, for one that the store's library raised."""


def attempt(path: RemotePath, call: Callable[[], Result]) -> Result:
    """The library's own error is never chained, as a traceback would print the URL that it holds."""
    view = path.view
    if view.failure is not None and time.monotonic() < view.retry_from:  # Else each file would wait out the outage.
        raise view.failure
    try:
        return _retried(path, call)
    except CheckpointError as error:
        if error.cause in ("network_error", "store_error", "range_ignored"):
            view.failure = error
            view.retry_from = time.monotonic() + _REST_SECONDS * (error.cause == "network_error")
        raise


def _retried(path: RemotePath, call: Callable[[], Result]) -> Result:
    for number in range(ATTEMPTS):
        if number:
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (number - 1) * random.uniform(0.5, 1))
        try:
            return call()
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            failure = error if isinstance(error, Transient) else path.store.explain(path, error)
        if not isinstance(failure, Transient):
            raise failure
    detail = f"the request failed {ATTEMPTS} times ({failure})"
    raise UnreadableError(path, "network_error", detail, "Check the address and the network, and try again")


def for_status(path: RemotePath, status: int, code: str = "") -> Exception:
    what = f"HTTP {status} {code}".strip()
    if status in _TRANSIENT_STATUSES:
        return Transient(what)
    if status in (401, 403):
        remedy = "Check the credentials and what they allow; a signed URL may have expired"
        return UnreadableError(path, "permission_denied", f"access is denied ({what})", remedy)
    if status in (404, 410):
        return UnreadableError(path, "not_found", f"no such file or folder ({what})", "Check the URL")
    return refused_by_store(path, what)


def refused_by_store(path: RemotePath, what: str) -> CheckpointError:
    remedy = "Check the URL, the credentials and the store's settings"
    return UnreadableError(path, "store_error", f"the request failed ({what})", remedy)


def changed(path: RemotePath) -> CheckpointError:
    remedy = "Wait until it has been saved, and try again"
    return UnreadableError(path, "file_changed", "the file changed while it was being read", remedy)


def range_ignored(path: RemotePath) -> CheckpointError:
    detail = "the server does not send the range of bytes that is asked for"
    return UnreadableError(path, "range_ignored", detail, "Download the file, or use a server that supports Range")


def require_range(path: RemotePath, info: Info, start: int, stop: int, content_range: str | None) -> None:
    """An answer with no Content-Range is the whole file, which is right only if the whole was asked for."""
    sent, _, total = (content_range or f"bytes 0-{info.size - 1}/*").partition("/")
    if total not in ("*", str(info.size)):
        raise changed(path)
    if sent != f"bytes {start}-{stop - 1}":
        raise range_ignored(path)
