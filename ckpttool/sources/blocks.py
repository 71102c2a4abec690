"""GGUF's block types. Each block holds its own scales, and decodes without any other."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import unsupported
from ckpttool.model.numbers import float8_table
from ckpttool.model.tensor import Source, Tensor
from ckpttool.sources.decoded import Decoded, buffer
from ckpttool.sources.dense import Contiguous
from ckpttool.sources.scaled import FP4

if TYPE_CHECKING:
    from ckpttool.sources.decoded import Array

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Where a block keeps its 16-bit numbers, which a big-endian file has swapped.
_WORDS = {
    DType.Q8_0: (0,), DType.Q4_0: (0,), DType.Q4_1: (0, 2), DType.Q5_0: (0,), DType.Q5_1: (0, 2), DType.Q2_K: (80, 82),
    DType.Q3_K: (108,), DType.Q4_K: (0, 2), DType.Q5_K: (0, 2), DType.Q6_K: (208,), DType.IQ4_NL: (0,),
    DType.IQ4_XS: (0, 2), DType.MXFP4: (),
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Blocks(Source):
    """Reads as the stored blocks. `start` counts values, and is at the beginning of a block."""

    blob: Blob
    dtype: DType
    big_endian: bool = False

    def blobs(self) -> tuple[Blob, ...]:
        return (self.blob,)

    @property
    def scheme(self) -> str:
        return self.dtype.upper()

    def read_into(self, start: int, out: memoryview) -> None:
        self.blob.read_into(start // self.dtype.block * self.dtype.itemsize, out)
        for at in _WORDS.get(self.dtype, ()) if self.big_endian else ():
            first, second = out[at :: self.dtype.itemsize], out[at + 1 :: self.dtype.itemsize]
            first[:], second[:] = bytes(second), bytes(first)

    def decoded(self, tensor: Tensor) -> Source | None:
        if self.dtype in _DECODERS or (not self.big_endian and _package_decodes(self.dtype)):
            return _BlockValues(tensor.shape, tensor, label=self.scheme)
        return None


@dataclass(frozen=True, slots=True)
class _WholeBlocks(Source):
    blocks: Blocks

    def blobs(self) -> tuple[Blob, ...]:
        return self.blocks.blobs()

    def read_into(self, start: int, out: memoryview) -> None:
        dtype = self.blocks.dtype
        first, skip = divmod(start, dtype.itemsize)
        whole = memoryview(bytearray(-(-(skip + len(out)) // dtype.itemsize) * dtype.itemsize))
        self.blocks.read_into(first * dtype.block, whole)
        out[:] = whole[skip : skip + len(out)]


def as_elements(tensor: Tensor) -> Tensor:
    """For work that reads by element: a tensor of blocks as its bytes, and any other as it is."""
    if not isinstance(blocks := tensor.source, Blocks):
        return tensor
    source = _WholeBlocks(blocks) if blocks.big_endian else Contiguous(blocks.blob, 0, 1)
    return Tensor(DType.BITS8, (tensor.nbytes,), source, role=tensor.role, name=tensor.name)


@dataclass(frozen=True, eq=False)
class _BlockValues(Decoded):
    stored: Tensor

    @property
    def width(self) -> int:
        return self.stored.dtype.block

    def inputs(self) -> Iterable[Tensor]:
        return (self.stored,)

    def fill(self, first: int, out: Array) -> None:
        dtype = self.stored.dtype
        blocks = buffer("blocks", (len(out), dtype.itemsize), "<u1")
        self.stored.read_into(first * dtype.block, blocks.reshape(-1).data)
        if dtype in _DECODERS:
            _DECODERS[dtype](blocks, out)
            return
        package = importlib.import_module("gguf")
        try:
            out[:] = package.dequantize(blocks, package.GGMLQuantizationType[dtype.upper()])
        except NotImplementedError as error:
            raise unsupported(self.blobs()[0].path, f"the gguf package cannot decode {dtype.upper()}") from error


@cache
def _package_decodes(dtype: DType) -> bool:
    """The rare types need large tables of codes, which llama.cpp's own package has."""
    if importlib.util.find_spec("gguf") is None:
        return False
    try:
        return hasattr(importlib.import_module("gguf.quants"), dtype.upper())
    except ImportError:
        return False


def _half(blocks: Array, at: int) -> Array:
    """Each block's float16 at this byte, as a column."""
    return blocks[:, at : at + 2].view("<f2").astype("<f4")


def _gathered(octets: Array) -> Array:
    """The same bytes of each block, side by side. Copying each block's as one item takes a tenth of the time."""
    return octets.view(f"V{octets.shape[1]}").copy().view("u1")


def _bits(octets: Array, width: int, run: int) -> Array:
    """From each run of bytes, the lowest `width` bits of all of them, then the next bits of all, and so on."""
    import numpy as np

    if run == 1 and width == 1:
        return np.unpackbits(_gathered(octets), bitorder="little").reshape(len(octets), -1)
    # Shifting whole words, and moving whole runs, takes a fraction of the steps that single bytes would.
    runs = _gathered(octets).view(f"V{run}").repeat(8 // width, axis=1)
    words = runs.view(f"<u{min(run, 8)}")
    words >>= _shifts(width, run, words.shape[1])
    words &= words.dtype.type(int.from_bytes(bytes([(1 << width) - 1]) * words.itemsize, "little"))
    return words.view(np.uint8)


@cache
def _shifts(width: int, run: int, count: int) -> Array:
    """For each of a block's words, once its runs have been repeated: how far down its bits must move."""
    import numpy as np

    return np.resize(np.arange(0, 8, width, dtype=f"<u{min(run, 8)}").repeat(max(run // 8, 1)), count)


def _joined(low: Array, high: Array, shift: int, centre: int = 0) -> Array:
    """low + (high << shift) - centre, as int8."""
    high *= 1 << shift
    high |= low
    return _centred(high, centre)


def _centred(codes: Array, centre: int) -> Array:
    signed = codes.view("i1")
    if centre:
        signed -= centre
    return signed


def _scale(out: Array, codes: Array | None, scales: Array, offsets: Array | None = None) -> None:
    """Each block's values share its scales equally among them. Without `codes`, they are in `out` already."""
    if codes is not None:
        out[:] = codes
    groups = out.reshape(scales.size, -1)
    groups *= scales.reshape(-1, 1)
    if offsets is not None:
        groups += offsets.reshape(-1, 1)


@cache
def _pairs(values: tuple[float, ...]) -> Array:
    """For two codes in neighbouring bytes, both values as one 8-byte number."""
    import numpy as np

    table, index = np.array(values, "<f4"), np.arange(1 << 12)
    return np.stack([table[index & 15], table[index >> 8]], axis=1).view("<u8").ravel()


def _look_up(out: Array, values: tuple[float, ...], codes: Array) -> None:
    _pairs(values).take(codes.view("<u2"), out=out.view("<u8"), mode="clip")


def _q8_0(b: Array, out: Array) -> None:
    _scale(out, _gathered(b[:, 2:]).view("i1"), _half(b, 0))


def _q4_0(b: Array, out: Array) -> None:
    _scale(out, _centred(_bits(b[:, 2:], 4, 16), 8), _half(b, 0))


def _q4_1(b: Array, out: Array) -> None:
    _scale(out, _bits(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))


def _q5_0(b: Array, out: Array) -> None:
    _scale(out, _joined(_bits(b[:, 6:], 4, 16), _bits(b[:, 2:6], 1, 1), 4, 16), _half(b, 0))


def _q5_1(b: Array, out: Array) -> None:
    _scale(out, _joined(_bits(b[:, 8:], 4, 16), _bits(b[:, 4:8], 1, 1), 4), _half(b, 0), _half(b, 2))


def _q2_k(b: Array, out: Array) -> None:
    _scale(out, _bits(b[:, 16:80], 2, 32), _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Array, out: Array) -> None:
    scales = _joined(_bits(b[:, 96:104], 4, 8), _bits(b[:, 104:108], 2, 4), 4, 32)
    _scale(out, _joined(_bits(b[:, 32:96], 2, 32), _bits(b[:, :32], 1, 32), 2, 4), _half(b, 108) * scales)


def _six_bit_scales(b: Array) -> tuple[Array, Array]:
    """The eight scales and eight offsets of a Q4_K or Q5_K block."""
    import numpy as np

    # Both at once, scales above offsets, so that each step is one long pass.
    words = np.ascontiguousarray(b[:, 4:16].view("<u4").T)
    own, shared = words[:2], words[2] >> np.array([[0], [4]], "<u4")
    unpacked = np.empty((2, len(b), 2), "<u4")
    unpacked[..., 0] = own & 0x3F3F3F3F
    unpacked[..., 1] = (shared & 0x0F0F0F0F) | ((own >> 2) & 0x30303030)
    both = unpacked.view(np.uint8).astype("<f4")
    both[0] *= _half(b, 0)
    both[1] *= -_half(b, 2)
    return both[0], both[1]


def _q4_k(b: Array, out: Array) -> None:
    _scale(out, _bits(b[:, 16:], 4, 32), *_six_bit_scales(b))


def _q5_k(b: Array, out: Array) -> None:
    _scale(out, _joined(_bits(b[:, 48:], 4, 32), _bits(b[:, 16:48], 1, 32), 4), *_six_bit_scales(b))


def _q6_k(b: Array, out: Array) -> None:
    codes = _joined(_bits(b[:, :128], 4, 64), _bits(b[:, 128:192], 2, 32), 4, 32)
    _scale(out, codes, _half(b, 208) * b[:, 192:208].view("i1"))


def _iq4_nl(b: Array, out: Array) -> None:
    _look_up(out, _NON_LINEAR, _bits(b[:, 2:], 4, 16))
    _scale(out, None, _half(b, 0))


def _iq4_xs(b: Array, out: Array) -> None:
    _look_up(out, _NON_LINEAR, _bits(b[:, 8:], 4, 16))
    _scale(out, None, _half(b, 0) * _joined(_bits(b[:, 4:8], 4, 1), _bits(b[:, 2:4], 2, 1), 4, 32))


def _mxfp4(b: Array, out: Array) -> None:
    _look_up(out, (*FP4[:8], 0.0, *FP4[9:]), _bits(b[:, 1:], 4, 16))  # ggml has no negative zero.
    _scale(out, None, float8_table(DType.FLOAT8_E8M0FNU).take(b[:, 0]))


_DECODERS: dict[DType, Callable[[Any, Any], None]] = {
    DType.Q8_0: _q8_0, DType.Q4_0: _q4_0, DType.Q4_1: _q4_1, DType.Q5_0: _q5_0, DType.Q5_1: _q5_1, DType.Q2_K: _q2_k,
    DType.Q3_K: _q3_k, DType.Q4_K: _q4_k, DType.Q5_K: _q5_k, DType.Q6_K: _q6_k, DType.IQ4_NL: _iq4_nl,
    DType.IQ4_XS: _iq4_xs, DType.MXFP4: _mxfp4,
}  # fmt: skip
