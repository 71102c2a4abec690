"""What a conversion is asked to do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttool.compute.renaming import Renaming
from ckpttool.compute.selection import Selection
from ckpttool.compute.transforms import Transform
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import usage
from ckpttool.model.resources import Resources
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike, as_path
from ckpttool.writers.bundle import Packaging, Target

if TYPE_CHECKING:
    from ckpttool.ops.mapping import NameMapping


def is_whole(selection: Selection) -> bool:
    """Whether more than the model is asked for, so that the source's own tree is written."""
    return set(selection.roles(("model",))) != {"model"}


@dataclass(frozen=True)
class Job:
    """The arguments that `convert` and `average` share."""

    destination: Path
    target: Target
    selection: Selection
    renaming: Renaming
    transform: Transform
    packaging: Packaging
    force: bool
    verify: bool
    dry_run: bool
    resources: Resources
    mapping: NameMapping | None = None
    reference: Checkpoint | None = None
    approve: Callable[[], None] = field(default=lambda: None, kw_only=True)  # A check that may wait for the writing.

    def aimed_at(self, mapping: PathLike | None, fit_to: PathLike | Checkpoint | None) -> Job:
        """With the mapping read, and the checkpoint to fit opened."""
        job = self
        if (mapping is not None or fit_to is not None) and is_whole(self.selection):
            raise usage("--mapping and --fit-to write only a model's weights", "Leave out --include")
        if mapping is not None:
            from ckpttool.ops.mapping import read_mapping

            job = replace(job, mapping=read_mapping(as_path(mapping)))
        if fit_to is not None:
            reference = fit_to if isinstance(fit_to, Checkpoint) else load_checkpoint(fit_to, self.resources)
            job = replace(job, reference=reference)
        if job.reference is not None and self.target == "hf" and self.packaging.config is None:
            from ckpttool.ops.convert import fitting

            job = replace(job, packaging=replace(self.packaging, config=fitting.config_of(job.reference)))
        return job
