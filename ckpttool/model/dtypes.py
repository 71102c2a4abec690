"""Element types, in torch's spelling."""

from __future__ import annotations

from enum import Enum
from typing import Literal

Category = Literal["float", "complex", "int", "bool", "quantized", "bits"]


class DType(str, Enum):
    """An element type. It is a string, so `tensor.dtype == "float32"` works."""

    itemsize: int
    category: Category
    numpy: str | None  # The little-endian numpy type with the same bits, where there is one.
    block: int  # How many values share `itemsize` bytes. Only the block types of GGUF have more than one.

    def __new__(
        cls, name: str, itemsize: int = 1, category: Category = "bits", numpy: str | None = None, block: int = 1
    ) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        member.itemsize, member.category, member.numpy, member.block = itemsize, category, numpy, block
        return member

    def __str__(self) -> str:
        return str.__str__(self)

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    FLOAT64 = "float64", 8, "float", "<f8"
    FLOAT32 = "float32", 4, "float", "<f4"
    FLOAT16 = "float16", 2, "float", "<f2"
    BFLOAT16 = "bfloat16", 2, "float"
    FLOAT8_E4M3FN = "float8_e4m3fn", 1, "float"
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz", 1, "float"
    FLOAT8_E5M2 = "float8_e5m2", 1, "float"
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz", 1, "float"
    FLOAT8_E8M0FNU = "float8_e8m0fnu", 1, "float"
    COMPLEX128 = "complex128", 16, "complex", "<c16"
    COMPLEX64 = "complex64", 8, "complex", "<c8"
    COMPLEX32 = "complex32", 4, "complex"
    INT64 = "int64", 8, "int", "<i8"
    INT32 = "int32", 4, "int", "<i4"
    INT16 = "int16", 2, "int", "<i2"
    INT8 = "int8", 1, "int", "|i1"
    UINT64 = "uint64", 8, "int", "<u8"
    UINT32 = "uint32", 4, "int", "<u4"
    UINT16 = "uint16", 2, "int", "<u2"
    UINT8 = "uint8", 1, "int", "|u1"
    BOOL = "bool", 1, "bool", "|b1"
    QINT32 = "qint32", 4, "quantized", "<i4"
    QINT8 = "qint8", 1, "quantized", "|i1"
    QUINT8 = "quint8", 1, "quantized", "|u1"
    # These two are read unpacked, one value a byte.
    QUINT4X2 = "quint4x2", 1, "quantized", "|u1"
    QUINT2X4 = "quint2x4", 1, "quantized", "|u1"
    # The rest are carried and compared as bits. An element holds several values where the name says so.
    FLOAT4_E2M1FN_X2 = "float4_e2m1fn_x2"
    FLOAT4_E2M1FN = "float4_e2m1fn"
    FLOAT6_E2M3FN_X4 = "float6_e2m3fn_x4", 3
    FLOAT6_E3M2FN_X4 = "float6_e3m2fn_x4", 3
    BITS16 = "bits16", 2
    BITS8 = "bits8"
    BITS4X2 = "bits4x2"
    BITS2X4 = "bits2x4"
    BITS1X8 = "bits1x8"
    UINT1 = "uint1"
    UINT2 = "uint2"
    UINT3 = "uint3"
    UINT4 = "uint4"
    UINT5 = "uint5"
    UINT6 = "uint6"
    UINT7 = "uint7"
    INT1 = "int1"
    INT2 = "int2"
    INT3 = "int3"
    INT4 = "int4"
    INT5 = "int5"
    INT6 = "int6"
    INT7 = "int7"
    # Blocks of codes with their scales. A shape counts the values, and a row is a whole number of blocks.
    Q4_0 = "q4_0", 18, "bits", None, 32
    Q4_1 = "q4_1", 20, "bits", None, 32
    Q5_0 = "q5_0", 22, "bits", None, 32
    Q5_1 = "q5_1", 24, "bits", None, 32
    Q8_0 = "q8_0", 34, "bits", None, 32
    Q2_K = "q2_k", 84, "bits", None, 256
    Q3_K = "q3_k", 110, "bits", None, 256
    Q4_K = "q4_k", 144, "bits", None, 256
    Q5_K = "q5_k", 176, "bits", None, 256
    Q6_K = "q6_k", 210, "bits", None, 256
    IQ1_S = "iq1_s", 50, "bits", None, 256
    IQ1_M = "iq1_m", 56, "bits", None, 256
    IQ2_XXS = "iq2_xxs", 66, "bits", None, 256
    IQ2_XS = "iq2_xs", 74, "bits", None, 256
    IQ2_S = "iq2_s", 82, "bits", None, 256
    IQ3_XXS = "iq3_xxs", 98, "bits", None, 256
    IQ3_S = "iq3_s", 110, "bits", None, 256
    IQ4_NL = "iq4_nl", 18, "bits", None, 32
    IQ4_XS = "iq4_xs", 136, "bits", None, 256
    TQ1_0 = "tq1_0", 54, "bits", None, 256
    TQ2_0 = "tq2_0", 66, "bits", None, 256
    MXFP4 = "mxfp4", 17, "bits", None, 32
    NVFP4 = "nvfp4", 36, "bits", None, 64
    Q1_0 = "q1_0", 18, "bits", None, 128


BY_NAME: dict[str, DType] = {str(dtype): dtype for dtype in DType}
# Keyed by numpy's kind and size, such as "f4".
BY_NUMPY_CODE: dict[str, DType] = {d.numpy[1:]: d for d in DType if d.numpy and d.category != "quantized"}


def word_size(dtype: DType) -> int:
    """The bytes that one byte-order swap or one sign bit covers: each half of a complex number has its own."""
    return dtype.itemsize // 2 if dtype.category == "complex" else dtype.itemsize
