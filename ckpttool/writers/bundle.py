"""What a writer is given: the contents to write, and how to package them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ckpttool.containers import manifest
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Role, Tensor
from ckpttool.storage.files import PathLike

Target = Literal["safetensors", "torch", "hf", "nnabla", "npz"]


@dataclass(frozen=True)
class TargetTraits:
    ending: str  # Of a default name.
    suffixes: tuple[str, ...] = ()  # The extensions of a destination that imply it.
    is_one_file: bool = True
    whole_ending: str | None = None  # Of a default name for a whole training state, where that is a folder.
    holds_any_state: bool = True


TARGETS: dict[Target, TargetTraits] = {
    "safetensors": TargetTraits(".safetensors", (".safetensors",)),
    "torch": TargetTraits(".pt", (".pt", ".pth", ".bin", ".ckpt")),
    "hf": TargetTraits("-hf", is_one_file=False),
    "nnabla": TargetTraits(".h5", (".h5",), is_one_file=False, whole_ending="-nnabla", holds_any_state=False),
    "npz": TargetTraits(".npz", (".npz",), holds_any_state=False),
}


@dataclass(frozen=True, kw_only=True)
class Packaging:
    """Choices about the output's files. Each applies to some targets, and is an error with the others."""

    config: PathLike | None = None  # hf: a config.json, or a model folder to take it and the tokenizer from.
    max_shard_size: int | None = None  # hf: in bytes. Default: 5 GB.
    tied: Literal["all", "once"] | None = None  # safetensors (default: all) and hf (default: once).
    metadata: Mapping[str, str] = field(default_factory=dict)  # safetensors and hf: added to the source's.
    keep_objects: bool = False  # Pickle objects of other classes as they were, in place of their plain data.
    tokenizer: PathLike | None = None  # hf: a folder to take only the tokenizer from.

    def __post_init__(self) -> None:
        if self.tied not in (None, "all", "once"):
            raise usage(f"{self.tied} is not a way to store tied tensors", "Choose all or once")
        if self.max_shard_size is not None and (not isinstance(self.max_shard_size, int) or self.max_shard_size < 1):
            raise usage(f"{self.max_shard_size!r} is not a shard size", "Give a number of bytes")
        if not all(isinstance(text, str) for pair in self.metadata.items() for text in pair):
            raise usage("metadata keys and values must be text", "Convert them with str()")
        if manifest.METADATA_KEY in self.metadata:
            raise usage(f"the metadata key {manifest.METADATA_KEY} is reserved", "Choose another key")


DEFAULT_PACKAGING = Packaging()


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """Tensors under their final roles and names, and what goes with them."""

    path: Path  # The source: errors name it, and a model's side files are looked for there.
    tensors: tuple[Tensor, ...]
    # The tree that holds those same Tensor objects. Without `whole` it is one flat state dict, whose entries other
    # than tensors only the torch target writes.
    state: Any
    whole: bool = False
    facts: Mapping[str, Any] = field(default_factory=dict)  # step, epoch, metrics, config, parts and optimizers.
    metadata: Mapping[str, str] = field(default_factory=dict)
    source_files: tuple[Path, ...] = ()
    part: str | None = None  # The model that was picked from several.
    cast_to: DType | None = None
    base: Path | None = None  # The model that the source, an adapter, was merged into. It has the config.
    config_changes: Mapping[str, Any] = field(default_factory=dict)
    dequantized: bool = False  # No config may then call the weights quantized.

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role == "model"]


@dataclass(frozen=True)
class Omission:
    """Something in the source that is not in the output."""

    role: Role
    name: str
    reason: str  # The flag that left it out (include, ema, part, select, exclude, mapping, fit-to), or "target".
    bytes: int = 0
    kind: Literal["tensor", "value", "file"] = "tensor"


@dataclass(frozen=True)
class ForeignObject:
    """A value that `torch.load(weights_only=True)` refuses, and what became of it."""

    where: str
    class_name: str
    outcome: Literal["plain", "kept", "recorded"]


def cannot_hold(path: Path, tensors: Collection[Tensor], problem: str, remedy: str) -> RefusedError:
    return RefusedError(path, "cannot_hold", f"{problem}: {some([tensor.name for tensor in tensors])}", remedy)


def require_plain(path: Path, tensors: Iterable[Tensor], target: str, dtypes: Collection[DType]) -> None:
    """Refuse the tensors that a format of dense arrays with these dtypes cannot hold."""
    unfit = [tensor for tensor in tensors if tensor.layout != "dense" or tensor.dtype not in dtypes]
    if not unfit:
        return
    first = unfit[0]
    alike = [t for t in unfit if t.layout == first.layout and (t.layout != "dense" or t.dtype is first.dtype)]
    if not first.has_data:
        problem, remedy = f"{first.layout} tensors have no values to write", "Leave them out with --exclude"
    elif first.layout != "dense":
        problem, remedy = f"{target} cannot hold {first.layout} tensors", "Add --densify, or use --to torch"
    else:
        problem = f"{target} cannot hold {first.dtype}"
        remedy = "Use --to torch, or leave them out with --exclude: --dtype casts only floats"
        remedy = "Cast them with --dtype float32" if first.dtype.category == "float" else remedy
    raise cannot_hold(path, alike, problem, remedy)


def has_frozen(tensors: Iterable[Tensor]) -> bool:
    """Whether a `need_grad` that is false would be lost without a manifest."""
    return any(not (tensor.attributes or {}).get("need_grad", True) for tensor in tensors)
