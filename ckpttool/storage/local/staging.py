"""Setting up a stage on a local file system, and clearing those that killed writers left.

A stage is a claim (see `claims`) in the folder that is written to, or in the nearest one above it that exists.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckpttool.model.errors import usage
from ckpttool.model.notes import Note
from ckpttool.storage.local import claims, copying_stage, mounts, renaming_stage
from ckpttool.storage.local.steps import ANYTHING, erase, nearest_existing, sync_folder
from ckpttool.storage.stage import Stage

_PREFIX = ".ckpttool-stage-"
_UNDOERS = {
    renaming_stage.JOURNAL: renaming_stage.undo_unfinished,
    copying_stage.JOURNAL: copying_stage.undo_unfinished,
}


@contextmanager
def staging(folder: Path, names: Sequence[str] = ()) -> Iterator[Stage]:
    base = nearest_existing(folder)
    if ".." in folder.relative_to(base).parts:
        raise usage("the path goes up from a folder that does not exist", "Give it without the ..", folder)
    with claims.Claim(base, _PREFIX) as claim, ExitStack() as cleanup:
        cleanup.callback(_dismantle_own, claim.path)
        writes_anywhere, renames = _try_out(claim.path / "trial")
        if writes_anywhere and renames:
            yield renaming_stage.RenamingStage(folder, claim, None)
            return
        import tempfile

        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckpttool-build-")))
        if renames:
            yield renaming_stage.RenamingStage(folder, claim, scratch)
            return
        stage = copying_stage.CopyingStage(folder, claim, scratch, names)
        try:
            yield stage
        finally:
            with suppress(OSError):
                stage.abandon()


def recover(folder: Path) -> list[Note]:
    folder = nearest_existing(folder)
    try:
        roots = sorted(folder / name for name in os.listdir(folder) if name.startswith(_PREFIX))
    except OSError:
        return []
    return [note for root in roots if (note := _recover_stage(root))]


def _recover_stage(root: Path) -> Note | None:
    if any(os.path.islink(path) for path in (root, root / "new", root / "old", root / "lock")):
        return None
    try:
        with claims.taking_over(root) as is_dead:
            if not is_dead:
                return _pending(root) if (root / renaming_stage.JOURNAL).exists() else None
            undone = _dismantle(root)
    except (OSError, ValueError, LookupError, TypeError) as error:
        text = f"{root} is left from an interrupted write and cannot be cleared ({error}); look inside it"
        return Note("stage_left", text)
    claims.clear(root)
    return Note("write_undone", f"an interrupted write into {root.parent} was undone") if undone else None


def _pending(root: Path) -> Note:
    patience = f"if it has died, that is undone once it has been silent for {claims.SILENCE_SECONDS / 60:g} minutes"
    return Note("write_pending", f"another process is moving files into {root.parent}; {patience}")


def _try_out(trial: Path) -> tuple[bool, bool]:
    """Whether files here can be written in any order, and whether they can be renamed."""
    trial.mkdir()
    writes_anywhere = mounts.can_write_anywhere(trial / "filled")
    (trial / "moved").write_bytes(ANYTHING)
    return writes_anywhere, mounts.can_rename(trial / "moved")


def _dismantle_own(root: Path) -> None:
    with suppress(OSError):  # The journal then stays, for the next run.
        _dismantle(root)


def _dismantle(root: Path) -> bool:
    """Empty a stage, and say whether a commit had to be undone first."""
    undone = False
    for journal, undo in _UNDOERS.items():
        if (root / journal).exists():
            undone = undo(root)
            (root / journal).unlink()
            sync_folder(root)
    for name in ("new", "old", "trial", "journal.part"):
        erase(root / name)
    return undone
