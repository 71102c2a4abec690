"""Carrying out a plan: stage, write, sync, check, and only then commit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import files_of
from ckpttool.storage.files import exists, is_same_file, os_errors
from ckpttool.storage.local.steps import require_temporary_space
from ckpttool.storage.stage import Stage
from ckpttool.storage.store import store_of
from ckpttool.writers.filling import fill_files
from ckpttool.writers.plan import Plan
from ckpttool.writers.verifying import verify_files


def require_room(plan: Plan, *, force: bool) -> None:
    """Refuse, before anything is written, a plan whose names are taken or that the store cannot take."""
    store = store_of(plan.folder)
    for name in (*(file.name for file in reversed(plan.files)), *plan.remove):
        store.require_vacant(plan.folder / name, force)
    store.require_room(plan.folder, [file.size for file in plan.files])


def emit(
    plan: Plan,
    resources: Resources,
    *,
    force: bool = False,
    verify: bool = False,
    approve: Callable[[], None] = lambda: None,
) -> None:
    """Write a plan. However this ends, no marker vouches for files that are not whole.

    On a file system that can rename, the destination is then as it was, or complete. `approve` may raise to
    refuse the output. It is called as late as can be, but before anything leaves the stage.
    """
    require_room(plan, force=force)
    names = [file.name for file in plan.files]
    with os_errors(plan.path), store_of(plan.folder).stage(plan.folder, names) as stage:
        if not stage.can_undo(len({*names, *plan.remove})):
            _protect_sources(plan)
        if stage.builds_elsewhere:
            approve()
            _build_and_send(plan, stage, resources, verify)
        else:
            _build(plan, [stage.path(name) for name in names], resources, verify)
            approve()
        stage.commit(names, remove=plan.remove, overwrite=force)


def _protect_sources(plan: Plan) -> None:
    sources = files_of(tensor for file in plan.files for _, tensor in file.tensors)
    for path in filter(exists, (plan.folder / name for name in (*(file.name for file in plan.files), *plan.remove))):
        if any(is_same_file(path, source) for source in sources):
            detail = (
                "this is one of the input files, and on this storage it could not be restored if the writing failed"
            )
            raise RefusedError(path, "would_lose_source", detail, "Write somewhere else")


def _build_and_send(plan: Plan, stage: Stage, resources: Resources, verify: bool) -> None:
    here = replace(resources, cluster=None)  # No worker sees this machine's temporary folder.
    for file in plan.files:
        require_temporary_space(file.size)
        with os_errors(path := stage.path(file.name)):
            _build(replace(plan, files=[file]), [path], here, verify)
        stage.send(file.name, resources.progress)


def _build(plan: Plan, paths: Sequence[Path], resources: Resources, verify: bool) -> None:
    fill_files(plan.files, paths, resources)
    for file, path in zip(plan.files, paths, strict=True):
        if file.check is not None:
            file.check(path)
    if verify:
        verify_files(plan, paths, resources)
