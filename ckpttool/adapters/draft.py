"""A checkpoint being put together from its files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.common.placeholders import placeholder_problem
from ckpttool.adapters.common.progress import EPOCH_KEYS, STEP_KEYS, Facts, describe_optimizer
from ckpttool.adapters.common.roles import Where, place_tensors
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import Document
from ckpttool.model.averages import averages_among
from ckpttool.model.checkpoint import Checkpoint, OptimizerInfo, Problem
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.lazy import Joined
from ckpttool.model.notes import Note
from ckpttool.model.tensor import ROLES, Role, Tensor
from ckpttool.model.tree import key_text


@dataclass
class Draft:
    """An adapter fills this in and calls `finish`. The fields are those of `Checkpoint`."""

    probe: Probe
    format: str
    state: Any = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    step: int | float | None = None
    epoch: int | float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    parts: tuple[str, ...] = ()
    optimizers: list[OptimizerInfo] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    unfinished: str | None = None
    loose: bool = False
    documents: list[Document] = field(default_factory=list)
    expects_placeholders: bool = False  # Empty weights are no damage, as the adapter has their values elsewhere.
    loads_every_name: bool = False  # Its loader wants all of the state dict, so no part of that is set apart as EMA.

    @classmethod
    def of_file(cls, probe: Probe, format: str) -> Draft:
        """For a checkpoint that is one file, whose tree is the state."""
        return replace(cls.of_document(probe, probe.document()), format=format)

    @classmethod
    def of_document(cls, probe: Probe, document: Document) -> Draft:
        """As `of_file`, for a file that the adapter has decoded itself. Its format is the document's encoding."""
        metadata = dict(document.metadata)
        return cls(probe, document.encoding, document.tree, [probe.path], metadata=metadata, documents=[document])

    def read(self, file: Probe) -> Document:
        """Read one of the checkpoint's files, and keep its checksums, pickle names and notes."""
        self.files.append(file.path)
        document = file.document()
        self.documents.append(document)
        return document

    @contextmanager
    def part(self, *roles: Role) -> Iterator[None]:
        """Record a failure in the block as a problem with these roles, so that the other parts can still be read."""
        try:
            yield
        except CheckpointError as error:
            self.problems.append(Problem(error, roles))

    def place(self, models: Mapping[Where, str] | None = None) -> None:
        """Find the tensors and optimizers in the state. `models` is as for `place_tensors`."""
        placement = place_tensors(self.probe.path, self.state, models)
        self.tensors += placement.tensors if self.loads_every_name else self._with_averages_apart(placement.tensors)
        self.parts, self.loose = placement.parts, placement.loose
        self.notes += placement.notes
        if not self.expects_placeholders and (problem := placeholder_problem(self.probe.path, placement.tensors)):
            self.problems.append(problem)
        for where, node in placement.optimizers:
            self.optimizers.append(describe_optimizer("/".join(map(key_text, where)) or "optimizer", node))

    def _with_averages_apart(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Give the role `ema` to an average that is kept inside the model's own state dict."""
        if not any("ema" in tensor.name.lower() for tensor in tensors):
            return tensors
        prefixes = tuple(averages_among({tensor.name: tensor for tensor in tensors if tensor.role == "model"}))
        if not prefixes:
            return tensors
        text = f"{', '.join(f'{prefix}*' for prefix in prefixes)} is an average of other weights, and has the role ema"
        self.notes.append(Note("ema_inside", text))
        placed = (replace(t, role="ema") if t.role == "model" and t.name.startswith(prefixes) else t for t in tensors)
        return sorted(placed, key=lambda tensor: ROLES.index(tensor.role))

    def learn(self, tree: Any) -> None:
        """Take the step, epoch, metrics and config that are still unknown from a script's own dict."""
        facts = Facts(tree)
        self.step = facts.counter(STEP_KEYS) if self.step is None else self.step
        self.epoch = facts.counter(EPOCH_KEYS) if self.epoch is None else self.epoch
        self.metrics = {**facts.metrics(), **self.metrics}
        self.config = self.config or facts.config()

    def finish(self, *, count_is_step: bool = True) -> Checkpoint:
        """`count_is_step` says whether the 9 in `checkpoint_9` is the step, where the contents give no counter."""
        named = parse_name(self.probe.name)
        step, epoch = named.step, named.epoch
        if count_is_step and (self.step, self.epoch, step, epoch) == (None,) * 4:
            step = named.count
        from_name = {"step": self.step is None and step is not None, "epoch": self.epoch is None and epoch is not None}
        return Checkpoint(
            path=self.probe.path,
            format=self.format,
            files=tuple(dict.fromkeys(self.files)),
            tensors=tuple(self.tensors),
            step=step if self.step is None else self.step,
            epoch=epoch if self.epoch is None else self.epoch,
            metrics=self.metrics,
            config=self.config,
            state=self.state,
            parts=self.parts,
            optimizers=tuple(self.optimizers),
            metadata=self.metadata,
            pickles=tuple(document.pickle for document in self.documents if document.pickle),
            checksummed=Joined(*(document.checksummed for document in self.documents)),
            notes=(*self.notes, *(note for document in self.documents for note in document.notes)),
            problems=tuple(self.problems),
            unfinished=self.unfinished,
            named_counters=frozenset(name for name, is_named in from_name.items() if is_named),
            loose=self.loose,
        )


def missing_file(path: Path, needed_by: str) -> DamagedError:
    remedy = "Wait if the checkpoint is still being saved; otherwise copy all of its files again"
    return DamagedError(path, "missing_file", f"the file is missing, and {needed_by} needs it", remedy)
