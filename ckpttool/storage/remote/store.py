"""What the remote stores share: asking each thing once, trying again, and refusing to be written to."""

from __future__ import annotations

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, UnreadableError, not_a_checkpoint
from ckpttool.model.notes import Note
from ckpttool.model.run import Stamp
from ckpttool.storage.failures import os_errors, read_only
from ckpttool.storage.journals import journals_in
from ckpttool.storage.remote.answers import Info, Transient
from ckpttool.storage.remote.blob import RemoteBlob
from ckpttool.storage.remote.path import RemotePath, remote
from ckpttool.storage.stage import Stage
from ckpttool.storage.store import Store

Result = TypeVar("Result")

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.4
PATIENCE_SECONDS = 310.0  # With the pauses that a store asks for. The Hub counts requests by five minutes.
CONNECT_SECONDS = 10
SILENCE_SECONDS = 60
_REST_SECONDS = 2
_jitter = random.SystemRandom()  # Not the generator that a training has seeded.


class RemoteStore(Store, ABC):
    """A kind of store supplies the abstract methods, each of which makes one attempt."""

    can_write = can_rename = can_lock = has_links = False
    reads_ahead = True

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

    def attempt(self, path: RemotePath, call: Callable[[], Result]) -> Result:
        """The library's own error is never chained, as a traceback would print the URL that it holds."""
        view = path.view
        if view.failure is not None and time.monotonic() < view.retry_from:  # Else each range would wait it out.
            raise view.failure
        try:
            return self._retried(path, call)
        except CheckpointError as error:
            if error.cause == "network_error":
                view.failure, view.retry_from = error, time.monotonic() + _REST_SECONDS
            raise

    def _retried(self, path: RemotePath, call: Callable[[], Result]) -> Result:
        patience, tries = PATIENCE_SECONDS, 0
        while True:
            try:
                return call()
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                failure = error if isinstance(error, Transient) else self.explain(path, error)
            if not isinstance(failure, Transient):
                raise failure
            patience, tries = patience - failure.wait_seconds, tries + 1
            if patience < 0:
                detail = f"the store asks for a pause of {failure.wait_seconds:,.0f} s ({failure})"
                raise UnreadableError(path, "network_error", detail, "Try again after that")
            if tries == ATTEMPTS:
                detail = f"the request failed {ATTEMPTS} times ({failure})"
                raise UnreadableError(path, "network_error", detail, "Check the address and the network, and try again")
            time.sleep(failure.wait_seconds + FIRST_PAUSE_SECONDS * 2 ** (tries - 1) * _jitter.uniform(0.5, 1))

    def exists(self, path: Path) -> bool:
        return path.exists()

    def is_dir(self, path: Path) -> bool:
        return path.is_dir()

    def is_link(self, path: Path) -> bool:
        return False

    def real_path(self, path: Path) -> Path:
        return path

    def is_same_file(self, path: Path, other: Path) -> bool:
        return path == other

    def splits_at(self, path: Path, mark: str) -> Iterable[tuple[Path, str]]:
        return remote(path).splits_at(mark)

    def entries(self, folder: Path) -> Iterable[tuple[str, bool]]:
        return [(name, info is not None and info.is_folder) for name, info in remote(folder).children().items()]

    def open(self, path: Path) -> Blob:
        with os_errors(path):
            path.stat()
        info = remote(path).info()
        if info is None or info.is_folder:
            raise not_a_checkpoint(path, "it is a folder, not a file")
        return RemoteBlob(remote(path), info.size, info)

    def afresh(self, path: Path) -> Path:
        return remote(path).afresh()

    def forget(self, path: Path) -> None:
        remote(path).forget()

    def require_vacant(self, path: Path, overwrite: bool) -> None:
        raise read_only(path)

    def require_room(self, folder: Path, sizes: Sequence[int]) -> None:
        raise read_only(folder)

    def stage(self, folder: Path, names: Sequence[str] = ()) -> AbstractContextManager[Stage]:
        raise read_only(folder)

    def recover(self, folder: Path) -> list[Note]:
        return []

    def lock(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def remove(
        self,
        run: Path,
        paths: Sequence[Path],
        files: Sequence[Path],
        stamps: Iterable[Stamp],
        trash: Path | None = None,
    ) -> None:
        raise read_only(run)

    def condemned(self, folder: Path, names: Iterable[str]) -> set[str]:
        if journals_in(folder, names):  # What they hide cannot be told here, and a part must not pass for a whole.
            raise read_only(folder)
        return set()

    def finish_removals(self, folder: Path) -> list[CheckpointError]:
        return []
