"""A Keras file without its optimizers' groups. Keras then loads the weights, and warns that it skips the optimizer."""

from __future__ import annotations

from ckpttool.adapters.common.strip_files import Request, require_no_average, unknown_optimizer
from ckpttool.adapters.common.strip_marks import MARK
from ckpttool.adapters.probe import Probe
from ckpttool.containers.detect import ZIP_MAGIC
from ckpttool.containers.stripping.hdf5 import without_groups
from ckpttool.containers.stripping.zips import zip_of
from ckpttool.containers.zip import read_directory
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.tree import lookup


def without_optimizer(file: Probe, checkpoint: Checkpoint, weights_record: str, request: Request) -> Blob:
    if lookup(checkpoint.config, "compile_config", "optimizer", "config", "use_ema") is True:
        require_no_average(file.path, ["use_ema"])
    groups = _optimizer_groups(checkpoint)
    added = {} if request.mark is None else {MARK: request.mark}
    if not file.head.startswith(ZIP_MAGIC):
        return without_groups(file.blob, groups, added, file.max_memory)
    records: dict[str, Blob] = dict(read_directory(file.blob))
    if request.checksums:  # The new record gets a new checksum, which must not cover up old damage.
        records[weights_record].verify()
    records[weights_record] = without_groups(records[weights_record], groups, added, file.max_memory)
    return zip_of(file.path, records, checksums=request.checksums)


def _optimizer_groups(checkpoint: Checkpoint) -> set[str]:
    """A group is taken for an optimizer's only under Keras's own names, or if it records an optimizer's kind."""
    groups = {"optimizer", "optimizer_weights", *(each.name for each in checkpoint.optimizers if each.kind)}
    inside = tuple(f"{group}/" for group in groups)
    if any(tensor.name.startswith(inside) != (tensor.role == "optimizer") for tensor in checkpoint.tensors):
        raise unknown_optimizer(checkpoint.path)
    return groups
