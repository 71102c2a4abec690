"""Lazy changes to tensors on their way out: densify, transpose, tie and cast."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

from ckpttool.compute.cast import Cast, Overflow, Overflowed, cast_tensor, unrounded
from ckpttool.compute.rearranging import Arrangement, rearranged
from ckpttool.compute.selection import matches
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.dtypes import BY_NAME, DType
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.phrases import some
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.sources.derived import Elementwise

_SHORT_NAMES = {
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32",
    "float": "float32", "fp64": "float64", "f64": "float64", "double": "float64",
}  # fmt: skip
_SEE_NAMES = "See the names with --dry-run"


@dataclass(frozen=True, kw_only=True)
class Transform:
    """Changes to values and shapes, applied after selection and renaming, in the order of these fields."""

    densify: bool = False  # Sparse and quantized tensors become plain ones.
    dequantize: bool = False  # Only the quantized ones do.
    transpose: Sequence[str] = ()  # Globs of the matrices to transpose.
    tie: Sequence[tuple[str, str]] = ()  # Each a new name, and the existing tensor that it is to share.
    dtype: str | None = None  # The float type to cast floats to.
    keep_dtype: Sequence[str] = ()  # Globs of the tensors not to cast.
    on_overflow: Overflow = "refuse"

    def __post_init__(self) -> None:
        for name in ("transpose", "keep_dtype"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        if isinstance(self.tie, Mapping):
            object.__setattr__(self, "tie", tuple(self.tie.items()))
        if self.on_overflow not in get_args(Overflow):
            raise usage(f"{self.on_overflow} is not a way to treat overflow", "Choose from refuse, clamp, inf")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _float_type(str(self.dtype)))
        elif self.keep_dtype:
            raise usage("--keep-dtype does nothing without --dtype", "Add --dtype")

    @property
    def decodes(self) -> bool:
        return self.densify or self.dequantize


NO_TRANSFORM = Transform()


def _float_type(text: str) -> DType:
    name = text.lower().removeprefix("torch.")
    dtype = BY_NAME.get(_SHORT_NAMES.get(name, name))
    if dtype is None or dtype.category != "float":
        floats = ", ".join(each for each in DType if each.category == "float")
        raise usage(f"--dtype {text} is not a float type", f"Choose from {floats}")
    return dtype


def shape_tensors(
    tensors: Sequence[Tensor],
    former_names: Sequence[str],
    transform: Transform,
    path: Path,
    max_memory: int,
    parts: Collection[Hashable] = (),
) -> list[Tensor]:
    """All of a transform but its cast: the tensors in the same order, followed by the new names of ties.

    `former_names` are those before renaming. `parts` is the memory of the codes and scales of quantized weights, which
    are neither cast nor transposed.
    """
    result = [densified(tensor) if transform.densify else tensor for tensor in tensors]
    named = _matching(result, former_names, transform.transpose, "--transpose", path)
    if named and not any(len(result[index].shape) > 1 for index in named):
        raise RefusedError(path, "no_match", "--transpose matches no matrix", _SEE_NAMES)
    for index in named:
        if result[index].memory in parts:
            detail = f"--transpose matches {result[index].name}, which is part of a quantized weight"
            raise RefusedError(path, "cannot_transpose", detail, "Add --dequantize, or narrow the glob")
        result[index] = _transposed(result[index], path, max_memory)
    for new, existing in transform.tie:
        result.append(_tied(result, former_names, new, existing, path))
    return result


def cast_tensors(
    tensors: Sequence[Tensor],
    former_names: Sequence[str],
    transform: Transform,
    path: Path,
    parts: Collection[Hashable],
) -> list[Tensor]:
    """The last step of a transform. The arguments are those of `shape_tensors`."""
    if transform.dtype is None:
        return list(tensors)
    kept = [tensors[index] for index in _matching(tensors, former_names, transform.keep_dtype, "--keep-dtype", path)]
    exempt = {*parts, *(tensor.memory or tensor for tensor in kept)}  # One name exempts all that are tied to it.
    dtype = BY_NAME[transform.dtype]
    cast = Elementwise(partial(_cast, dtype, transform.on_overflow, path))
    return [cast(t) if _is_cast(t, dtype) and not (exempt and (t.memory or t) in exempt) else t for t in tensors]


def densified(tensor: Tensor) -> Tensor:
    if tensor.layout.startswith("sparse"):
        return replace(tensor, layout="dense")
    return tensor.dequantized()


def _matching(
    tensors: Sequence[Tensor], former: Sequence[str], globs: Sequence[str], flag: str, path: Path
) -> set[int]:
    """A glob is tried on the new names, and on the old ones if it matches none of those."""
    found = set()
    for glob in globs:
        hits = [index for index, tensor in enumerate(tensors) if matches(tensor.name, glob)]
        hits = hits or [index for index, name in enumerate(former) if matches(name, glob)]
        if not hits:
            raise RefusedError(path, "no_match", f"{flag} {glob} matches no tensor", _SEE_NAMES)
        found.update(hits)
    return found


def _tied(tensors: Sequence[Tensor], former: Sequence[str], new: str, existing: str, path: Path) -> Tensor:
    names = [*((t.name, t) for t in tensors), *zip(former, tensors, strict=False)]
    original = next((t for name, t in names if name == existing and t.role in ("model", "ema")), None)
    if original is None:
        raise RefusedError(path, "no_match", f"--tie {new}={existing}: there is no weight {existing}", _SEE_NAMES)
    if any((tensor.role, tensor.name) == (original.role, new) for tensor in tensors):
        detail = f"--tie {new}={existing}: there is already a tensor called {new}"
        raise RefusedError(path, "name_collision", detail, f"To replace it, add --exclude {new}")
    return original.placed(original.role, new, ("--tie", new))


def _require_dense(tensor: Tensor, action: str, path: Path) -> None:
    if tensor.has_data and tensor.layout != "dense":
        detail = f"{tensor.name} is {tensor.layout}, and cannot be {action} as it is"
        raise RefusedError(path, "cannot_hold", detail, "Add --densify")


def _is_cast(tensor: Tensor, dtype: DType) -> bool:
    # A lone number outside the weights is a counter or a score, such as Adam's step, which a narrow float would round.
    is_counter = tensor.role not in ("model", "ema") and tensor.numel == 1
    return tensor.dtype.category == "float" and not is_counter and tensor.dtype is not dtype


def _cast(dtype: DType, on_overflow: Overflow, path: Path, tensor: Tensor) -> Tensor:
    _require_dense(tensor, "cast", path)
    return cast_tensor(unrounded(tensor), dtype, on_overflow=on_overflow)


def _transposed(tensor: Tensor, path: Path, max_memory: int) -> Tensor:
    if len(tensor.shape) < 2:
        return tensor
    if len(tensor.shape) > 2 or tensor.dtype.category == "bits":
        detail = (
            f"--transpose matches {tensor.name}, which is {tensor.dtype} {list(tensor.shape)} and not a plain matrix"
        )
        raise RefusedError(path, "cannot_transpose", detail, "Narrow the glob")
    _require_dense(tensor, "transposed", path)
    return rearranged(tensor, Arrangement.permutation(tensor.shape, (1, 0)), max_memory)


def _overflows(span: Span) -> bool:
    try:
        for _ in span.chunks():
            pass
    except Overflowed:
        return True
    return False


def overflow_error(tensors: Sequence[Tensor], path: Path, resources: Resources) -> RefusedError | None:
    """Names every tensor that a cast refuses. It reads them all, so it is called only once one has been met."""
    guarded = [t for t in tensors if isinstance(t.source, Cast) and t.source.on_overflow == "refuse"]
    results = map_spans(_overflows, [Row((tensor,)) for tensor in guarded], resources, "finding overflow")
    found = list(dict.fromkeys(guarded[index] for index, overflows in results if overflows))
    if not found:
        return None
    names = some([tensor.name for tensor in found], 12)
    detail = f"some values are too large for {found[0].dtype}, in {names}"
    remedy = "Exempt them with --keep-dtype GLOB, choose a wider --dtype, or pass --on-overflow clamp or inf"
    return RefusedError(path, "overflow", detail, remedy)
