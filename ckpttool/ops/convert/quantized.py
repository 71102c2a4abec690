"""What a conversion does with quantized weights: decode them when asked, and otherwise leave their parts alone."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from ckpttool.adapters.common.quantized.settings import model_config
from ckpttool.compute.transforms import Transform
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.model.tensor import Tensor
from ckpttool.ops.logical import config_dtype, dequantize, require_decoded, schemes_in
from ckpttool.storage.files import as_path, is_folder
from ckpttool.writers.bundle import Packaging
from ckpttool.writers.hf_side_files import config_in


def dequantized_if_asked(checkpoint: Checkpoint, transform: Transform, packaging: Packaging) -> Checkpoint:
    if not transform.decodes:
        return checkpoint
    if transform.dtype is not None:  # The cast that follows rounds them once.
        return dequantize(checkpoint, DType.FLOAT32)
    given = None if packaging.config is None else as_path(packaging.config)
    file = config_in(given) if given is not None and is_folder(given) else given
    config = read_json_object(file) if file else model_config(checkpoint)
    return dequantize(checkpoint, config_dtype(config), transform.on_overflow)


def protected_parts(checkpoint: Checkpoint, transform: Transform) -> frozenset[Hashable]:
    """The memory of the tensors that no cast or transposition may touch."""
    if transform.dtype is None and not transform.transpose:
        return frozenset()
    checkpoint.quantization.require_decodable()  # Or there is no telling which they are.
    return frozenset(part.memory for part in checkpoint.quantization.parts if part.memory)


def require_no_blocks(path: Path, tensors: Sequence[Tensor], transform: Transform) -> None:
    """No target has a place for blocks of codes."""
    if transform.decodes:
        require_decoded(path, tensors)
    elif blocks := [tensor for tensor in tensors if tensor.dtype.block > 1]:
        detail = f"{plural(len(blocks), 'tensor')} in {some(schemes_in(blocks))} cannot be written to another format"
        raise RefusedError(path, "cannot_hold", detail, "Add --dequantize")


def _left_out(parts: Sequence[Tensor], chosen: Sequence[Tensor]) -> set[Tensor]:
    """The parts that are not chosen under any name. Mostly all are, and their memory need not be compared."""
    missing = set(parts).difference(chosen)
    memory = {tensor.memory for tensor in chosen} if missing else ()
    return {part for part in missing if part.memory not in memory}


def quantization_notes(
    checkpoint: Checkpoint, tensors: Sequence[Tensor], transform: Transform, keeps_config: bool
) -> Iterator[Note]:
    """`tensors` are those selected from `checkpoint`, which has been dequantized if that was asked for."""
    left_out = _left_out([part for each in checkpoint.quantization.weights for part in each.parts], tensors)
    weights = [each for each in checkpoint.quantization.weights if not left_out.issuperset(each.parts)]
    kept = [each.values for each in weights] + [tensor for tensor in tensors if tensor.layout == "quantized"]
    if kept and transform.dtype is not None:
        what = f"{plural(len(kept), 'quantized weight')} ({some(schemes_in(kept))})"
        text = (
            f"--dtype leaves the codes and scales of {what} as they are; --dequantize writes them as {transform.dtype}"
        )
        yield Note("quantized_not_cast", text)
    if split := [each.values.name for each in weights if not left_out.isdisjoint(each.parts)]:
        yield Note("quantized_split", f"the selection leaves out parts of {some(split)}, so the rest cannot be decoded")
    if weights and checkpoint.quantization.declared and not keeps_config:
        text = (
            "the weights stay quantized, but the config needed to decode them is not written; "
            "add --dequantize, or use --to hf"
        )
        yield Note("quantized_without_config", text)
