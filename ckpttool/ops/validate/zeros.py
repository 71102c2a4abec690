"""The zeros that a scan found: a failure where they are damage, and a note where they may be meant."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ckpttool.adapters.common.optimizer_names import described
from ckpttool.compute.scan import Scan
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.folding import fold
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.model.tensor import Tensor
from ckpttool.ops.validate.results import Check, Outcomes
from ckpttool.ops.zeros import Stretch, holes_in, zeroed_blocks, zeroed_rows

_REMEDY = "Copy or download it again; if the zeros are meant, leave those tensors out with --exclude."


def check_zeros(checkpoint: Checkpoint, found: Scan) -> Iterator[Check | Note]:
    outcomes = Outcomes(checkpoint.path, "zeros")
    holes, blocks = holes_in(found), zeroed_blocks(checkpoint, found)
    if holes:
        names = list(dict.fromkeys(described(checkpoint, hole.tensor) for hole in holes))
        message = f"a hole of zeros, typical of an unfinished download or copy, in {some(names)}. {_REMEDY}"
        yield outcomes.failed("zeroed", message, (f"{described(checkpoint, h.tensor)}: {_extent(h)}" for h in holes))
    elif blocks:
        places = some([block.prefix or "the model" for block in blocks])
        details = (f"{tensor.name}: only zeros" for block in blocks for tensor in block.matrices)
        yield outcomes.failed("zeroed", f"every matrix of {places} is all zeros. {_REMEDY}", details)
    else:
        yield from _notes(checkpoint, found)


def _extent(hole: Stretch) -> str:
    return f"zeros in {hole.length:,} of {plural(hole.stored.numel, 'value')}" if hole.is_partial else "only zeros"


def _notes(checkpoint: Checkpoint, found: Scan) -> Iterator[Note]:
    if matrices := _folded(t for t in found.zeroed if t.role in ("model", "ema") and len(t.shape) > 1):
        yield Note("zero_matrix", f"{checkpoint.path}: only zeros, as in a layer that starts at zero, in {matrices}")
    if padded := _folded(stretch.tensor for stretch in zeroed_rows(found)):
        yield Note(
            "zero_rows", f"{checkpoint.path}: a long stretch of zeros, typical of padding or pruning, in {padded}"
        )


def _folded(tensors: Iterable[Tensor]) -> str:
    return some([name for name, _ in fold(list(dict.fromkeys(tensor.name for tensor in tensors)), str)])
