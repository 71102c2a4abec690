import bz2
import gzip
import lzma
import pickle
import random

import pytest

import ckpttool
from ckpttool.containers.compressed import unpacked, unpacked_head
from ckpttool.storage.files import open_file

each_codec = pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress], ids=["gz", "bz2", "xz"])


def blob_of(path, data):
    path.write_bytes(data)
    return open_file(path)


def cause_of(file, max_memory=1 << 30):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        unpacked(file, max_memory)
    return caught.value.cause


@pytest.mark.parametrize("size", [8 << 20, (9 << 20) + 7])
def test_gzip_reads_any_range_in_any_order(tmp_path, size):
    chance = random.Random(0)
    data = (chance.randbytes(1 << 20) + chance.randbytes(1009) * 9000)[:size]
    blob = unpacked(blob_of(tmp_path / "a", gzip.compress(data, 1)), 1 << 30)
    assert blob.size == len(data)
    for reader in (blob, pickle.loads(pickle.dumps(blob))):
        for start in (size - 5, (4 << 20) - 3, 0, *(chance.randrange(size) for _ in range(8))):
            assert reader.read(start, 5 << 20) == data[start : start + (5 << 20)]


@each_codec
def test_joined_members(tmp_path, compress):
    file = blob_of(tmp_path / "a", compress(b"one") + compress(b"two"))
    assert unpacked(file, 100).read() == b"onetwo"
    assert unpacked_head(file, file.read()).startswith(b"one")


@each_codec
def test_inflation_is_capped(tmp_path, compress):
    assert cause_of(blob_of(tmp_path / "a", compress(bytes(3 << 20))), 2 << 20) == "memory_limit"


@each_codec
def test_damage(tmp_path, compress):
    data = compress(random.Random(0).randbytes(2000))
    assert cause_of(blob_of(tmp_path / "cut", data[:-1])) == "truncated"
    assert cause_of(blob_of(tmp_path / "longer", data + b"more bytes than a header has")) == "corrupt"
    flipped = blob_of(tmp_path / "flipped", data[:999] + bytes([data[999] ^ 1]) + data[1000:])
    assert cause_of(flipped) == ("crc_mismatch" if compress is gzip.compress else "corrupt")


def test_a_rewritten_file_is_not_read_from_kept_blocks(tmp_path):
    blob = unpacked(blob_of(tmp_path / "a", gzip.compress(b"first")), 100)
    assert blob.read() == b"first"
    (tmp_path / "a").write_bytes(gzip.compress(b"the second"))
    with pytest.raises(ckpttool.CheckpointError, match="changed"):
        blob.read()
