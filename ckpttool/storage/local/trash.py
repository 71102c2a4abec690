"""Finding a place in the trash, and copying a save there when it cannot be renamed there."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckpttool.storage.failures import os_errors
from ckpttool.storage.journals import OUR_PREFIX
from ckpttool.storage.local.mounts import copy_in_sequence, lacks_rename
from ckpttool.storage.local.steps import bottom_up, erase, is_real_folder, nearest_existing, sync_folder, sync_tree


def with_room_for(trash: Path, names: Sequence[str]) -> Path:
    """Nothing in the trash is replaced: a checkpoint whose name is taken goes to a numbered subfolder."""
    place, number = trash, 1
    while any(os.path.lexists(place / name) for name in names):
        number += 1
        place = trash / str(number)
    return place


def make_parents(destination: Path) -> Path:
    """Gives the deepest of them that was there before."""
    existing = nearest_existing(destination.parent)
    with os_errors(destination.parent):
        destination.parent.mkdir(parents=True, exist_ok=True)
    return existing


def copy_durably(path: Path, destination: Path, top: Path) -> None:
    """It is about to be the only copy, so every sync must succeed, up to that of the folder `top`."""
    partial = destination.with_name(f"{OUR_PREFIX}moving-{destination.name}")
    with os_errors(destination):
        try:
            erase(partial)
            _copy_tree(path, partial)
            try:
                os.rename(partial, destination)
            except OSError as error:
                erase(partial)
                if not lacks_rename(error, partial):
                    raise
                _copy_tree(path, destination)
        except OSError:
            with suppress(OSError):
                erase(partial)
            raise
        _sync_up(destination, top)


def copy_in_place(run: Path, names: Sequence[str], trash: Path) -> None:
    """Copy a save's files and folders in the reverse of the order of deletion, so that its marker comes last."""
    top = nearest_existing(trash)
    try:
        for name in reversed(names):
            with os_errors(trash / name):
                _copy_one(run / name, trash / name)
        with os_errors(trash):
            for path in {(trash / name).parent: trash / name for name in names}.values():
                _sync_up(path, top)
    except BaseException:
        discard_copies(names, trash)
        raise


def discard_copies(names: Sequence[str], trash: Path) -> None:
    for name in names:
        with suppress(OSError):
            erase(trash / name)


def _copy_tree(source: Path, target: Path) -> None:
    for path in reversed(bottom_up(source)):
        _copy_one(path, target / path.relative_to(source))
    if is_real_folder(source):
        sync_tree(target)


def _copy_one(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.islink(source):
        os.symlink(os.readlink(source), target)
    elif is_real_folder(source):
        target.mkdir(source.stat().st_mode & 0o777 | 0o700, exist_ok=True)
    else:
        copy_in_sequence(source, target)
        with suppress(OSError):  # A mounted bucket keeps no modes or times.
            shutil.copystat(source, target)


def _sync_up(path: Path, top: Path) -> None:
    for folder in path.parents:
        if folder.is_relative_to(top):
            sync_folder(folder)
