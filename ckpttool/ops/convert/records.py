"""The result of a conversion."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ckpttool.model.tensor import Tensor
from ckpttool.writers.bundle import TARGETS, ForeignObject, Omission, Target

FitAction = Literal["renamed", "dropped", "taken", "resized", "tied"]


@dataclass(frozen=True)
class FitChange:
    """One thing that was done to a tensor to fit the reference. A `taken` one has the reference's values."""

    action: FitAction
    name: str
    origin: str | None = None  # Its name before it was renamed, or the tensor that it is now tied to.
    shape: tuple[int, ...] | None = None  # None if it was dropped.
    former_shape: tuple[int, ...] | None = None  # None if the source had no such tensor.


@dataclass(frozen=True)
class Conversion:
    """What was written, or with `dry_run` what would be."""

    sources: tuple[Path, ...]  # Several for an average.
    path: Path  # The file or folder to open.
    target: Target
    outputs: tuple[Path, ...]
    bytes: int
    tensors: tuple[Tensor, ...]  # Under their new names, with their new dtypes and shapes.
    omitted: tuple[Omission, ...] = ()
    objects: tuple[ForeignObject, ...] = ()
    removed: tuple[Path, ...] = ()  # The old shards of the model that was replaced.
    cast: int = 0  # How many tensors have another dtype.
    notes: tuple[str, ...] = ()
    verified: bool = False
    dry_run: bool = False
    base: Path | None = None  # The model that the source, an adapter, was merged into.
    dequantized: tuple[str, ...] = ()  # The schemes that were decoded.
    config: Mapping[str, Any] | None = field(default=None, repr=False)  # Of the weights as they are written.
    # What the renaming flags made of each name.
    renamed: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    reference: Path | None = None  # The checkpoint that it was fitted to.
    fitted: tuple[FitChange, ...] = ()
    mapping: Path | None = None  # The mapping file that named and arranged its tensors.

    def __bool__(self) -> bool:
        """Always true: a conversion that fails raises."""
        return True

    @property
    def could_hold_state(self) -> bool:
        """Whether `--include all` would have carried what was left out."""
        return TARGETS[self.target].holds_any_state and not (self.base or self.reference or self.mapping)

    def to_json(self) -> dict[str, Any]:
        return {
            "sources": self.sources,
            "path": self.path,
            "to": self.target,
            "outputs": self.outputs,
            "bytes": self.bytes,
            "tensors": [{"role": t.role, "name": t.name, "dtype": t.dtype, "shape": t.shape} for t in self.tensors],
            "omitted": [asdict(omission) for omission in self.omitted],
            "objects": [{"where": o.where, "class": o.class_name, "outcome": o.outcome} for o in self.objects],
            "removed": self.removed,
            "cast": self.cast,
            "notes": self.notes,
            "verified": self.verified,
            "dry_run": self.dry_run,
            "base": self.base,
            "dequantized": self.dequantized,
            "reference": self.reference,
            "fitted": [asdict(change) for change in self.fitted],
            "mapping": self.mapping,
        }
