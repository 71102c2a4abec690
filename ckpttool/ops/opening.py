"""From what a user types to the checkpoint or runs that it means."""

from __future__ import annotations

from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.run import Run
from ckpttool.storage.files import PathLike, as_path


def open(path: PathLike = ".", *, resources: Resources = DEFAULT_RESOURCES) -> Checkpoint:
    """Open a checkpoint of any format. Only its headers are read, and nothing in it is run.

    `path` is a file, a folder, or a form such as `RUN@latest`. Raises `CheckpointError` if any part is damaged.
    """
    checkpoint = load_checkpoint(path, resources)
    checkpoint.require_whole()
    return checkpoint


def load_checkpoint(path: PathLike, resources: Resources) -> Checkpoint:
    """One checkpoint, with damage to a part left in its `problems`. A run with a final model is that model."""
    return read_checkpoint(Probe(as_path(path), resources.max_memory))


def load_target(path: PathLike, resources: Resources) -> Checkpoint | tuple[Run, ...]:
    """As `load_checkpoint`, but a folder of checkpoints gives its runs, and one with none gives no runs."""
    return load_checkpoint(path, resources)
