"""Finding NaN, Inf and stretches of zeros by their bits, and checking every CRC, in one read of the data."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpttool.compute.batches import Batch, in_batches, map_batches
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.compute.zero_runs import Run, ZeroRuns, extend_runs, may_have_zero_runs, zero_runs
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import DType, word_size
from ckpttool.model.errors import DamagedError
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import untied
from ckpttool.sources.dense import in_stored_order
from ckpttool.sources.sparse import Sparse

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The bits of +Inf. With the sign left out, every larger pattern is a NaN.
_INFINITY = {
    DType.FLOAT64: 0x7FF << 52, DType.FLOAT32: 0x7F800000, DType.FLOAT16: 0x7C00, DType.BFLOAT16: 0x7F80,
    DType.COMPLEX128: 0x7FF << 52, DType.COMPLEX64: 0x7F800000, DType.COMPLEX32: 0x7C00, DType.FLOAT8_E5M2: 0x7C,
}  # fmt: skip
# The types that have no Inf, and the bytes that are their NaNs.
_NAN_BYTES = {
    DType.FLOAT8_E4M3FN: (0x7F, 0xFF), DType.FLOAT8_E4M3FNUZ: (0x80,), DType.FLOAT8_E5M2FNUZ: (0x80,),
    DType.FLOAT8_E8M0FNU: (0xFF,),
}  # fmt: skip
_Counts = tuple[int, int, bool]  # Of NaN and of Inf, and whether there are only zeros.


class NonFinite(NamedTuple):
    """How many of a tensor's elements are NaN, and how many are infinite. A complex one with both counts as NaN."""

    tensor: Tensor
    nan: int
    inf: int


@dataclass(frozen=True)
class Scan:
    nonfinite: tuple[NonFinite, ...]
    crc_errors: tuple[DamagedError, ...]
    zeroed: tuple[Tensor, ...] = ()  # Those whose every value is zero.
    zero_runs: tuple[ZeroRuns, ...] = ()  # Of each tensor that has any, the zeroed ones included.


def can_be_nonfinite(tensor: Tensor) -> bool:
    """Whether `scan` has values to look at. A quantized tensor stands for floats."""
    form = tensor.form if tensor.form.table else tensor.dequantized().form
    return tensor.origin is not None and form.dtype.category in ("float", "complex")


def scan(checkpoint: Checkpoint, tensors: Sequence[Tensor], resources: Resources) -> Scan:
    """Those of `tensors` that hold NaN or Inf or only zeros, and every record of the checkpoint that fails its CRC.

    Raises `CheckpointError` where the bytes cannot be read at all, as when compressed data does not decode.
    """
    ledger = Ledger()
    found = scan_values(tensors, resources, ledger)
    undecoded = [Row((t,)) for t in untied(filter(_only_decoding_checks, tensors)) if not can_be_nonfinite(t)]
    for _ in map_spans(_read_span, undecoded, resources, "decoding", ledger=ledger) if undecoded else ():
        pass
    return replace(found, crc_errors=tuple(ledger.mismatches(checkpoint.tensors, resources, checkpoint.checksummed)))


def scan_values(tensors: Sequence[Tensor], resources: Resources, ledger: Ledger | None = None) -> Scan:
    """Only these tensors are read, and no checksum is checked."""
    floats, ledger = [tensor for tensor in tensors if can_be_nonfinite(tensor)], ledger or Ledger()
    distinct = _unsettled_by_batches(untied(floats), resources, ledger)
    rows = [Row((_numbers_of(tensor),)) for tensor in distinct]
    counts: dict[Hashable, tuple[int, int]] = {}
    runs: dict[int, list[Run]] = {}
    for index, (nan, inf, zeros) in map_spans(_count_span, rows, resources, "checking values", ledger=ledger):
        if zeros:
            extend_runs(runs.setdefault(index, []), zeros)
        if nan or inf:
            so_far = counts.get(distinct[index].memory, (0, 0))
            counts[distinct[index].memory] = so_far[0] + nan, so_far[1] + inf
    found = [NonFinite(tensor, *counts[tensor.memory]) for tensor in floats if counts and tensor.memory in counts]
    listed = [ZeroRuns(distinct[index], rows[index].tensors[0], tuple(runs[index])) for index in sorted(runs)]
    return Scan(tuple(found), (), tuple(each.tensor for each in listed if each.is_whole), tuple(listed))


def _unsettled_by_batches(tensors: Sequence[Tensor], resources: Resources, ledger: Ledger) -> list[Tensor]:
    """All but the small tensors that are seen at a glance to have no NaN, Inf or stretch of zeros."""
    batches, rest = in_batches([list(map(_numbers_of, tensors))], resources)
    for batch, places in map_batches(_suspects, batches, resources, "checking values", ledger):
        rest += (batch.indices[place] for place in places)
    return [tensors[index] for index in sorted(rest)]


def _suspects(batch: Batch, data: list[memoryview]) -> list[int]:
    import numpy as np

    dtype = batch.forms[0].dtype
    words = np.frombuffer(data[0], f"<u{word_size(dtype)}")
    rows = words.reshape(len(batch.indices), -1)
    is_suspect = may_have_zero_runs(rows)
    if any(_count(words, dtype)[:2]):
        is_suspect |= [any(_count(row, dtype)[:2]) for row in rows]
    places: list[int] = np.flatnonzero(is_suspect).tolist()
    return places


def _only_decoding_checks(tensor: Tensor) -> bool:
    if (table := tensor.form.table) is not None and not table.file.sequential:
        return False
    return tensor.source is not None and any(blob.sequential and blob.crc is None for blob in tensor.source.blobs())


def _read_span(span: Span) -> None:
    for _ in span.chunks():
        pass


def _numbers_of(tensor: Tensor) -> Tensor:
    """The zeros that a sparse tensor leaves out are finite, and there can be far too many to read."""
    if tensor.form.table is not None:
        return tensor
    return in_stored_order(tensor.source.values if isinstance(tensor.source, Sparse) else tensor.dequantized())[0]


def is_spotless(raw: memoryview, dtype: DType) -> bool:
    """Whether these floats have no NaN, Inf or stretch of zeros that a scan would report."""
    import numpy as np

    words = np.frombuffer(raw, f"<u{word_size(dtype)}")
    return not any(_count(words, dtype)) and not zero_runs(words)


def _count_span(span: Span) -> tuple[int, int, list[Run]]:
    import numpy as np

    dtype = span.row.tensors[0].dtype
    word = f"<u{word_size(dtype)}"
    words_each = dtype.itemsize // word_size(dtype)
    nans, infs, runs = 0, 0, list[Run]()
    for start, (chunk,) in span.chunks():
        words = np.frombuffer(chunk, word)
        nan, inf, is_zero = _count(words, dtype)
        nans, infs = nans + nan, infs + inf
        found = [(0, len(words) // words_each)] if is_zero else zero_runs(words) if words_each == 1 else []
        if found:
            extend_runs(runs, [(start + first, start + last) for first, last in found])
    return nans, infs, runs


def _count(words: NDArray[Any], dtype: DType) -> _Counts:
    return _count_nan_bytes(words, dtype) if dtype in _NAN_BYTES else _count_ieee(words, dtype)


def _count_ieee(words: NDArray[Any], dtype: DType) -> _Counts:
    import numpy as np

    infinity, sign = _INFINITY[dtype], 1 << (8 * words.itemsize - 1)
    # Read as signed, the largest word is the largest positive value; as unsigned, the most negative. So the usual
    # case takes two reductions and no temporary array.
    positive, negative = int(words.view(f"<i{words.itemsize}").max()), int(words.max())
    if positive < infinity and negative < sign + infinity:
        return 0, 0, positive <= 0 and negative in (0, sign)
    sizes = words & words.dtype.type(sign - 1)
    if dtype.category == "complex":
        sizes = np.maximum(sizes[0::2], sizes[1::2])
    limit = words.dtype.type(infinity)
    return int(np.count_nonzero(sizes > limit)), int(np.count_nonzero(sizes == limit)), False


def _count_nan_bytes(words: NDArray[Any], dtype: DType) -> _Counts:
    import numpy as np

    return sum(int(np.count_nonzero(words == pattern)) for pattern in _NAN_BYTES[dtype]), 0, not words.any()
