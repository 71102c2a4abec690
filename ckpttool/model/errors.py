"""Every expected failure."""

from __future__ import annotations

from pathlib import Path


class CheckpointError(Exception):
    """Base of every expected failure: it names the file, a stable `cause` code, what is wrong and the remedy."""

    def __init__(self, path: Path | None, cause: str, detail: str, remedy: str) -> None:
        super().__init__(path, cause, detail, remedy)
        self.path, self.cause, self.detail, self.remedy = path, cause, detail, remedy

    def __str__(self) -> str:
        message = " ".join(each if each.endswith(("?", "?)")) else f"{each}." for each in (self.detail, self.remedy))
        return message if self.path is None else f"{self.path}: {message}"


class DamagedError(CheckpointError):
    """The bytes are known to be wrong or missing: cut short, corrupt, or a stand-in for the real file."""


class MalformedError(DamagedError):
    """The file holds something that its format should not. A reader's blind spot would look the same."""


class UnreadableError(CheckpointError):
    """The data may well be fine, but it cannot be read here: no permission, an unknown format, over a limit."""


class RefusedError(CheckpointError):
    """The request cannot be carried out as asked, or would lose data."""


def truncated(path: Path, detail: str) -> DamagedError:
    remedy = "Wait if it is still being saved; otherwise copy or download it again"
    return DamagedError(path, "truncated", f"the file is truncated: {detail}", remedy)


def corrupt(path: Path, detail: str) -> DamagedError:
    return DamagedError(path, "corrupt", f"the file is corrupt: {detail}", "Restore it from another copy")


def unsupported(path: Path, detail: str) -> UnreadableError:
    return UnreadableError(path, "unsupported", detail, "Load it with the framework that wrote it and save it again")


def not_a_checkpoint(path: Path, detail: str) -> UnreadableError:
    remedy = "Give the path of a checkpoint file or of the folder that holds one"
    return UnreadableError(path, "not_a_checkpoint", f"not a checkpoint: {detail}", remedy)


def usage(detail: str, remedy: str, path: Path | None = None) -> RefusedError:
    return RefusedError(path, "usage", detail, remedy)


def require_within(path: Path, what: str, end: int, size: int) -> None:
    """Check a declared size against the bytes that exist, before anything is allocated for it."""
    if end > size:
        raise truncated(path, f"{what} needs {end:,} bytes, but there are only {size:,}")
