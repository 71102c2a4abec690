import struct
from pathlib import Path

import pytest

from ckpttool.containers import protobuf
from ckpttool.model.errors import DamagedError
from ckpttool.storage.blobs import MemoryBlob

# 1: 150, 2: "testing", 3: {1: -2}, 4: packed [3, 270], 5: float 0.5, 6: double 0.1
MESSAGE = (
    bytes.fromhex("089601 120774657374696e67 1a0b08feffffffffffffffff01 2203038e02")
    + b"\x2d" + struct.pack("<f", 0.5) + b"\x31" + struct.pack("<d", 0.1)
)  # fmt: skip


class CountingBlob(MemoryBlob):
    bytes_read = 0

    def read_into(self, offset, out):
        self.bytes_read += len(out)
        super().read_into(offset, out)


@pytest.mark.parametrize("message", [MESSAGE, MemoryBlob(Path("m"), MESSAGE)], ids=["bytes", "blob"])
def test_every_wire_type(message):
    number, text, nested, packed, single, double = protobuf.fields(message)
    assert number == (1, protobuf.VARINT, 150)
    assert (text[2] if isinstance(message, bytes) else text[2].read()) == b"testing"
    assert [protobuf.signed(value) for _, _, value in protobuf.fields(nested[2])] == [-2]
    assert list(protobuf.varints(packed[2])) == [3, 270]
    assert (protobuf.as_float(*single[1:]), protobuf.as_float(*double[1:])) == (0.5, 0.1)


def test_a_large_value_stays_in_the_file():
    blob = CountingBlob(Path("m"), b"\x0a\x80\x80\x40" + b"x" * (1 << 20) + b"\x10\x07")
    (_, _, large), last = protobuf.fields(blob)
    assert (large.size, last[2]) == (1 << 20, 7)
    assert blob.bytes_read < 10_000
    assert large.blob().read(5, 3) == b"xxx"


@pytest.mark.parametrize("size", [1, 2, 5, len(MESSAGE) - 1])
def test_a_message_that_is_cut_short(size):
    with pytest.raises(ValueError, match="end"):
        list(protobuf.fields(MESSAGE[:size]))
    with pytest.raises(DamagedError) as caught:
        list(protobuf.fields(MemoryBlob(Path("m"), MESSAGE[:size])))
    assert caught.value.cause == "truncated"


@pytest.mark.parametrize(("data", "why"), [(b"\0\0", "number 0"), (b"\x0b", "wire type"), (b"\xff" * 11, "too long")])
def test_what_is_no_protobuf(data, why):
    with pytest.raises(ValueError, match=why):
        list(protobuf.fields(data))
