"""What `validate` returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note

if TYPE_CHECKING:
    from ckpttool.model.run import Entry

Status = Literal["pass", "fail", "skipped"]
Verdict = Literal["same", "differs", "note", "not_compared"]
# The one cause of a skip that `strict` accepts: the format has nothing of the kind to check.
NOT_APPLICABLE = "not_applicable"


@dataclass(frozen=True)
class ConfigField:
    """One setting, in the checkpoint's config and in the one that was given. None where a config does not set it."""

    key: str
    saved: Any
    given: Any
    verdict: Verdict  # "note" is a difference that does not stand in the way of resuming.


@dataclass(frozen=True)
class Check:
    """The outcome of one check on one checkpoint."""

    path: Path
    check: str
    status: Status
    cause: str | None  # A stable code for why it failed or was skipped.
    message: str
    details: tuple[str, ...] = ()  # A line for each tensor or file at fault.
    fields: tuple[ConfigField, ...] = ()


@dataclass(frozen=True)
class RunHealth:
    """Where a run was last sound, and where it first was not."""

    path: Path
    last_sound: Entry | None
    first_bad: Entry | None
    fault: str | None  # What is wrong with `first_bad`, such as "NaN in fc.weight".

    def to_json(self) -> dict[str, Any]:
        saves = {"last_sound": self.last_sound, "first_bad": self.first_bad}
        places = {
            key: save and {"path": save.path, "step": save.step, "epoch": save.epoch} for key, save in saves.items()
        }
        return {"path": self.path, **places, "fault": self.fault}


@dataclass(frozen=True)
class Validation:
    checks: tuple[Check, ...]
    notes: tuple[Note, ...] = ()
    runs: tuple[RunHealth, ...] = ()

    @property
    def ok(self) -> bool:
        return bool(self.checks) and not self.failures

    def __bool__(self) -> bool:
        """So that `assert validate(path)` cannot pass by mistake."""
        return self.ok

    @property
    def failures(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.status == "fail")

    def by_path(self) -> dict[Path, list[Check]]:
        """The checks of each checkpoint, in the order in which they were made."""
        grouped: dict[Path, list[Check]] = {}
        for check in self.checks:
            grouped.setdefault(check.path, []).append(check)
        return grouped

    def to_json(self) -> dict[str, Any]:
        checks, runs = [asdict(check) for check in self.checks], [run.to_json() for run in self.runs]
        return {"ok": self.ok, "checks": checks, "runs": runs, "notes": self.notes}


@dataclass(frozen=True)
class Outcomes:
    """Makes the outcomes of one named check on one checkpoint."""

    path: Path
    check: str

    def passed(self, message: str, details: Iterable[str] = ()) -> Check:
        return Check(self.path, self.check, "pass", None, message, tuple(details))

    def failed(self, cause: str, message: str, details: Iterable[str] = ()) -> Check:
        return Check(self.path, self.check, "fail", cause, message, tuple(details))

    def skipped(self, cause: str, message: str, details: Iterable[str] = ()) -> Check:
        return Check(self.path, self.check, "skipped", cause, message, tuple(details))

    def error(self, error: CheckpointError) -> Check:
        if is_outage(error) or is_limit(error):
            raise error
        message = f"{error.detail}. {error.remedy}." if error.path == self.path else str(error)
        return self.failed(error.cause, message)

    def not_run(self, why: str) -> Check:
        """A check that was asked for never passes by being left out."""
        return self.failed("could_not_run", f"could not run: {why}")


def is_limit(error: CheckpointError) -> bool:
    """Whether we stopped at a bound of our own, which is no damage and so no failed check."""
    return error.cause in ("limit_exceeded", "memory_limit")


def is_outage(error: CheckpointError) -> bool:
    """Whether a store or a cluster failed, which says nothing about the checkpoint and so is no failed check."""
    return error.cause in ("network_error", "store_error", "range_ignored") or error.cause.startswith("cluster_")
