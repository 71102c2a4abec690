"""Looking at weights while other work reads them, so that only those with something to report need a scan."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from ckpttool.compute.scan import is_spotless
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.tensor import CHUNK_BYTES, Source, Tensor

_SMALLEST_BYTES = 1 << 18  # Smaller tensors cost more to watch than to read again.
_PAGE_BYTES = 4096


class Watch:
    """What it has not seen is not cleared, such as a tensor that was read in bands or on a cluster."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, _Watched] = {}

    def over(self, tensor: Tensor) -> Tensor:
        """The same tensor. Reading this one is what the watch sees."""
        source = tensor.source if tensor.nbytes >= _SMALLEST_BYTES and tensor.dtype.category == "float" else None
        if source is None or source.verbatim() is None:
            return tensor
        return replace(tensor, source=self._sources.setdefault(tensor.memory, _Watched(source, tensor.dtype)))

    def has_cleared(self, tensor: Tensor) -> bool:
        """Whether all of it has been read, and a scan would find no NaN, Inf or stretch of zeros."""
        watched = self._sources.get(tensor.memory) if tensor.nbytes >= _SMALLEST_BYTES else None
        if watched is None:
            return False
        end = 0
        for start, stop in sorted((start, stop) for stop, start in watched.spotless.items()):
            end = max(end, stop) if start <= end else end
        return end == tensor.nbytes


@dataclass(frozen=True, slots=True)
class _Watched(Source):
    stored: Source
    dtype: DType
    spotless: dict[int, int] = field(
        default_factory=dict, compare=False
    )  # Runs of bytes: the start of each, by its end.

    def blobs(self) -> tuple[Blob, ...]:
        return self.stored.blobs()

    def band(self, shape: tuple[int, int], columns: range) -> Source | None:
        return self.stored.band(shape, columns)

    @property
    def chunk_bytes(self) -> int:
        return self.stored.chunk_bytes

    def read_into(self, start: int, out: memoryview) -> None:
        self.stored.read_into(start, out)
        position = start * self.dtype.itemsize
        # A scan samples blocks from the start of each chunk, and looks at both ends. These pieces miss none of that.
        while out and not position % _PAGE_BYTES:
            piece = out[: CHUNK_BYTES - position % CHUNK_BYTES]
            if is_spotless(piece, self.dtype):
                self.spotless[position + len(piece)] = self.spotless.pop(position, position)
            position, out = position + len(piece), out[len(piece) :]
