"""Carrying out a plan on a store: each file is written and checked on the local disk, and then uploaded."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.model.resources import Resources
from ckpttool.storage.files import os_errors
from ckpttool.storage.writing import require_space
from ckpttool.writers.plan import FilePlan, Plan


def require_room_to_upload(plan: Plan) -> None:
    names = {*(file.name for file in plan.files), *plan.remove}
    if len(names) > 1:
        tensors = (tensor for file in plan.files for _, tensor in file.tensors)
        sources = {blob.path for tensor in tensors if tensor.source for blob in tensor.source.blobs()}
        for path in sources.intersection(plan.folder / name for name in names):
            detail = "this is a file of the source, and a store cannot replace several files at once"
            raise RefusedError(path, "would_lose_source", detail, "Write somewhere else")
    try:
        require_space(Path(tempfile.gettempdir()), max((file.size for file in plan.files), default=0))
    except RefusedError as error:
        remedy = "Each file is built here before it is uploaded: set TMPDIR, or lower --max-shard-size"
        raise RefusedError(error.path, error.cause, error.detail, remedy) from error


def upload(plan: Plan, build: Callable[[FilePlan, Path], None], resources: Resources, force: bool) -> None:
    from ckpttool.storage.remote.upload import uploading

    with os_errors(Path(tempfile.gettempdir())), uploading(plan.folder) as stage:
        for file in plan.files:
            build(file, stage.path(file.name))
            stage.upload(file.name, resources.progress)
        stage.commit([file.name for file in plan.files], remove=plan.remove, overwrite=force)
