"""One checkpoint, whatever framework wrote it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from ckpttool.model.blob import Blob
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.pickle_names import runs_code
from ckpttool.model.quantization import UNQUANTIZED, Quantization
from ckpttool.model.stripped import Stripped
from ckpttool.model.tensor import ROLES, Role, Tensor, forms_of
from ckpttool.model.ties import untied


@dataclass(frozen=True)
class Problem:
    """Something wrong with one part of a checkpoint whose other parts can still be read."""

    error: CheckpointError
    roles: tuple[Role, ...] = ROLES  # Whose tensors are missing or in doubt.
    unreadable: bool = True  # False when every file opens, but they contradict each other.
    spare: tuple[Path, ...] = ()  # Files that may hold a whole second copy of the weights that are in doubt.


@dataclass(frozen=True)
class Finding:
    """The outcome of a check that only one framework's adapter knows how to make."""

    check: str  # A stable name, such as "chunk_coverage".
    status: Literal["pass", "fail", "skipped"]
    message: str
    cause: str | None = None


@dataclass(frozen=True)
class OptimizerInfo:
    name: str  # Its key in the checkpoint.
    kind: str | None = None  # Such as "Adam", where the stored fields tell.
    learning_rates: tuple[float, ...] = ()


@dataclass(frozen=True)
class PickleUse:
    """What one file's pickle would have imported."""

    path: Path
    names: tuple[str, ...]
    refused: tuple[str, ...]  # The names that torch.load(weights_only=True) does not allow.
    obstacle: str | None = None  # Another reason for it to refuse the file.
    calls: tuple[str, ...] = ()  # Those of names that are known to run code, written out with their arguments.

    @property
    def dangerous(self) -> tuple[str, ...]:
        """The calls, and then such names as it only hands to something else, which may call them."""
        called = {call.partition("(")[0].replace("__builtin__.", "builtins.", 1) for call in self.calls}
        return (*self.calls, *(name for name in self.refused if name not in called and runs_code(name)))

    @property
    def loads_weights_only(self) -> bool:
        return not self.refused and self.obstacle is None


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A checkpoint's tensors and everything saved with them. No tensor values are held."""

    path: Path  # Its folder or leading file, which opens all of its files.
    format: str
    files: tuple[Path, ...]
    tensors: tuple[Tensor, ...]
    step: int | float | None = None
    epoch: int | float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    config: Mapping[str, Any] | None = None
    state: Any = None  # The whole tree as saved. A checkpoint of several files has one key for each part.
    parts: tuple[str, ...] = ()  # The keys of its models when it has several; each prefixes that model's names.
    optimizers: tuple[OptimizerInfo, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)  # Of safetensors files.
    pickles: tuple[PickleUse, ...] = ()
    checksummed: Sequence[Blob] = ()  # Every record that carries a checksum.
    notes: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    unfinished: str | None = None  # What shows that the save did not end, though all that is there can be read.
    named_counters: frozenset[str] = frozenset()  # Which of "step" and "epoch" come from the name alone.
    loose: bool = False  # Its tensors show no sign of being a model's: they may be cached features or statistics.
    log_step: int | float | None = None  # What its framework's logs count in place of the step, if they differ.
    adapter: str = ""  # The name of the adapter that read it.
    # Groups its stored tensors into quantized weights. It may read small tensors, so it is called on first need.
    grouping: Callable[[Checkpoint], Quantization] | None = field(default=None, compare=False)
    stripped: Stripped | None = None  # Where `prune --keep-optimizer` has taken its optimizer state out.

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path} ({self.format}, {len(self.tensors)} tensors)>"

    def by_role(self, role: Role = "model") -> dict[str, Tensor]:
        """One role's tensors by name, in stored order."""
        return {tensor.name: tensor for tensor in self.tensors if tensor.role == role}

    def state_dict(self, role: Role = "model") -> dict[str, Any]:
        """One role's tensors as torch tensors in memory, for `load_state_dict`, with the file's checksums checked.

        It needs torch. Tied tensors stay tied, and sparse ones come back dense.
        """
        from ckpttool.model.arrays import to_torch

        self.require_whole((role,))
        tensors = self.by_role(role)
        if not tensors:
            remedy = "See its roles with `ckpttool inspect`"
            raise RefusedError(self.path, "no_tensors", f"it has no {role} tensors", remedy)
        return dict(zip(tensors, to_torch(list(tensors.values())), strict=True))

    @cached_property
    def quantization(self) -> Quantization:
        return UNQUANTIZED if self.grouping is None else self.grouping(self)

    @cached_property
    def logical_tensors(self) -> tuple[Tensor, ...]:
        """`tensors`, with each quantized weight as one tensor of the float32 values that it stands for.

        What cannot be decoded stays as it is stored.
        """
        return tuple(map(Tensor.dequantized, self.quantization.grouped(self.tensors)))

    @property
    def parameters(self) -> int:
        """The number of the model's weights and buffers. Tied ones count once, and the scales of quantized ones not."""
        weights = (tensor for tensor in self.quantization.grouped(self.tensors) if tensor.role == "model")
        return sum(tensor.numel for tensor in untied(weights))

    @property
    def resume_obstacle(self) -> str | None:
        """Why training cannot go on from here, or None if it can."""
        weights = [tensor for tensor in self.tensors if tensor.role == "model"]
        if self.problems or self.unfinished:
            return "it is damaged or incomplete"
        if self.stripped is not None:
            return "its optimizer state was removed by prune --keep-optimizer"
        if not weights:
            return "no model weights"
        if any(form.layout == "meta" for form in forms_of(weights)):
            return "some weights have no data"
        if not self.optimizers and "optimizer" not in map(attrgetter("role"), self.tensors):
            return "no optimizer state"
        return None

    def require_whole(self, roles: Collection[Role] = ROLES) -> None:
        """Raise the first problem that touches these roles."""
        for problem in self.problems:
            if any(role in roles for role in problem.roles):
                raise problem.error
