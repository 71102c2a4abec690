"""A hidden folder that a process holds while it lives, and a test of that which is right on any node.

The kernel's lock alone will not do: with NFS's `nolock`, Lustre's `localflock` or a mounted bucket, it is granted to
one process on each node. So a claim's name says who made it, and its holder keeps showing signs of life.

    PREFIX<random>-<kernel>-<process table>-<device>-<pid>-<start>/lock     under the kernel's lock
                                                                   beat0    written anew every half minute, in turns
                                                                   beat1
"""

from __future__ import annotations

import itertools
import os
import re
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpttool.storage.local.steps import ANYTHING, erase_one

BEAT_SECONDS = 30.0
SILENCE_SECONDS = 300.0  # After so long without a beat, a holder on another node is taken for dead.
_SILENCE_WITHOUT_BEATS_SECONDS = 7 * 86400  # For the claims of releases that wrote none.
_OWN_FILES = ("beat0", "beat1", "lock")
_HOLDER = re.compile(r".*-(?P<kernel>\w{8})-(?P<table>\w{8})-(?P<device>\w+)-(?P<pid>\d{1,9})-(?P<start>\d+)")
_held: set[str] = set()  # The real paths of this process's claims.


class Claim:
    def __init__(self, folder: Path, prefix: str) -> None:
        self._ended = threading.Event()
        self._beats = threading.Thread(target=self._beat, name="ckpttool-heartbeat", daemon=True)
        self._lock: int | None = None
        holder = f"{_kernel()}-{_process_table()}-{folder.stat().st_dev:x}-{os.getpid()}-{_start_of(os.getpid()) or 0}"
        self.path = folder / f"{prefix}{os.urandom(4).hex()}-{holder}"
        self._real = os.path.realpath(self.path)

    def __enter__(self) -> Claim:
        _held.add(self._real)
        try:
            self.path.mkdir()
            (self.path / "lock").write_bytes(ANYTHING)  # A mount shows a file to other nodes only once it is closed.
            self._lock, _ = _lock(self.path, wait=True)
            with suppress(RuntimeError):  # No thread starts while Python exits. The last save must still be made.
                self._beats.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """The folder stays if its holder has left anything in it."""
        try:
            self._ended.set()
            if self._beats.is_alive():
                self._beats.join()
            if self._lock is not None:
                unlock_and_close(self._lock)
            clear(self.path)
        finally:
            _held.discard(self._real)

    @property
    def is_held(self) -> bool:
        """False if the holder was stopped for so long that another node has cleared the claim."""
        return (self.path / "lock").exists()

    def _beat(self) -> None:
        """By making files, as some mounts can neither set a file's time nor write it again."""
        folder = Path(self._real)
        for turn in itertools.count():
            if self._ended.wait(BEAT_SECONDS):
                return
            with suppress(OSError):
                erase_one(folder / f"beat{turn % 2}")
                (folder / f"beat{turn % 2}").write_bytes(ANYTHING)


def clear(claim: Path) -> None:
    """Delete a claim, if it holds nothing but its own files."""
    with suppress(OSError):
        if set(os.listdir(claim)) <= set(_OWN_FILES):
            for name in _OWN_FILES:
                if os.path.lexists(claim / name):
                    erase_one(claim / name)
            erase_one(claim)


@contextmanager
def taking_over(claim: Path) -> Iterator[bool]:
    """Whether a claim's holder is dead. If so, no other process of this node is told the same meanwhile."""
    lock, is_free = _lock(claim, wait=False)
    try:
        yield is_free is not False and _holder_is_dead(claim, is_free is True)
    finally:
        if lock is not None:
            unlock_and_close(lock)


def _holder_is_dead(claim: Path, lock_is_free: bool) -> bool:
    holder = _HOLDER.fullmatch(claim.name)
    try:
        if holder is None:
            return lock_is_free or not os.listdir(claim) or _silence(claim) > _SILENCE_WITHOUT_BEATS_SECONDS
        if holder["kernel"] == _kernel():
            if holder["table"] == _process_table() and os.name == "posix":
                pid = int(holder["pid"])
                is_us = pid == os.getpid()
                return os.path.realpath(claim) not in _held if is_us else not _is_running(pid, holder["start"])
            if lock_is_free and holder["device"] == f"{claim.parent.stat().st_dev:x}":  # Another container of ours.
                return True
        return _silence(claim) > SILENCE_SECONDS
    except FileNotFoundError:
        return not os.path.lexists(claim)


def last_sign_of_life(claim: Path) -> float:
    times = []
    for name in _OWN_FILES:
        with suppress(OSError):
            times.append((claim / name).stat().st_mtime)
    return max(times) if times else claim.stat().st_mtime


def _silence(claim: Path) -> float:
    """By the file system's clock, which stamped the beats and may differ from this node's."""
    last, clock = last_sign_of_life(claim), claim / f"clock-{os.urandom(4).hex()}"
    if time.time() - last <= SILENCE_SECONDS:
        return time.time() - last
    try:
        clock.write_bytes(ANYTHING)
        return clock.stat().st_mtime - last
    except OSError:
        return time.time() - last
    finally:
        with suppress(OSError):
            os.unlink(clock)


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _kernel() -> str:
    try:
        return _digest(Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii"))
    except OSError:
        import platform

        return _digest(platform.node())


def _process_table() -> str:
    """Each container numbers its processes by itself."""
    try:
        return _digest(os.readlink("/proc/self/ns/pid"))
    except OSError:
        return _digest("")


def _start_of(pid: int) -> str | None:
    """When a process began, which tells it from a later one of its number. Empty if it has ended; None if unknown."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return "" if fields[0] == "Z" else fields[19]
    except (OSError, IndexError):
        return None


def _is_running(pid: int, start: str) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    now = _start_of(pid)
    return now is None or now == start or (start == "0" and now != "")


def _lock(claim: Path, *, wait: bool) -> tuple[int | None, bool | None]:
    """The open lock file, and what `take_lock` said of it."""
    for mode in (os.O_RDONLY, os.O_RDWR):  # NFS locks only what is open for writing, which a mount may refuse.
        with suppress(OSError):
            descriptor = os.open(claim / "lock", mode)
            if (is_taken := take_lock(descriptor, wait=wait)) is not None:
                return descriptor, is_taken
            os.close(descriptor)
    return None, None


def take_lock(descriptor: int, *, wait: bool) -> bool | None:
    """Whether the kernel's lock was taken. None where there is none: on Windows, and on some network file systems."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


def unlock_and_close(descriptor: int) -> None:
    """Closing alone would leave the lock with any process forked meanwhile, such as a data loader's worker."""
    try:
        with suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)
