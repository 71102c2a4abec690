"""Puts an input inside the folder and the checksums that its parser lies behind, which a changed byte never passes.

Each function takes the input and a path of its own, and gives the path to open.
"""

import shutil
import struct

import zstandard

from ckpttool.containers.cursor import Budget
from ckpttool.containers.tensorflow.bundle import Bundle
from ckpttool.containers.tensorflow.table import MAGIC, read_table
from ckpttool.model.crc_kinds import crc32c
from ckpttool.storage.files import open_file
from support import FIXTURES, copy_of

_TREES = ("orbax/zarr3", "orbax/old/128/default")
_BUNDLES = ("sliced/weights", "run/ckpt-3", "tf1/toy-4")
_GRAPH_KEY = b"_CHECKPOINTABLE_OBJECT_GRAPH"


def _varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _chosen(data, names):
    """The first byte of an input says which fixture it goes into."""
    return names[data[0] % len(names) if data else 0], data[1:]


def _copy(name, path):
    folder = path.with_name(name.replace("/", "-"))
    return folder if folder.exists() else copy_of(FIXTURES / name, folder)


def _ocdbt_file(magic, body):
    data = bytes.fromhex(magic) + struct.pack("<Q", len(body) + 18) + b"\0\0" + body
    return data + struct.pack("<I", crc32c(data))


def _ocdbt_body(file):
    return zstandard.ZstdDecompressor().decompressobj().decompress(file.read_bytes()[14:-4])


def node_seeds():
    files = [(at, file) for at, name in enumerate(_TREES) for file in sorted((FIXTURES / name / "d").iterdir())]
    return [bytes([at]) + _ocdbt_body(file) for at, file in files if file.read_bytes().startswith(b"\x0c\xdb\x20\xde")]


def as_node(data, path):
    name, body = _chosen(data, _TREES)
    folder, node = _copy(name, path), _ocdbt_file("0cdb20de", body)
    (folder / "node").write_bytes(node)
    settings, files = bytes(21), b"\x01\x04\x00node"
    version = b"\x01\x01" + body[:1] + b"\x00\x00" + _varint(len(node))
    (folder / "manifest.ocdbt").write_bytes(_ocdbt_file("0cdb3a2a", settings + files + version))
    return folder


def manifest_seeds():
    return [bytes([at]) + _ocdbt_body(FIXTURES / name / "manifest.ocdbt") for at, name in enumerate(_TREES)]


def as_manifest(data, path):
    name, body = _chosen(data, _TREES)
    (_copy(name, path) / "manifest.ocdbt").write_bytes(_ocdbt_file("0cdb3a2a", body))
    return _copy(name, path)


_PLAIN_FILES = ("_METADATA", "_CHECKPOINT_METADATA", "params.eight/.zarray", "params.eight/0.0")


def plain_tree_seeds():
    return [bytes([at]) + (FIXTURES / "orbax/plain" / name).read_bytes() for at, name in enumerate(_PLAIN_FILES)]


def in_plain_tree(data, path):
    (chosen, contents), folder = _chosen(data, _PLAIN_FILES), _copy("orbax/plain", path)
    for name in _PLAIN_FILES:
        shutil.copyfile(FIXTURES / "orbax/plain" / name, folder / name)
    (folder / chosen).write_bytes(contents)
    return folder


def _masked(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _block(entries):
    return b"".join(b"\0" + _varint(len(k)) + _varint(len(v)) + k + v for k, v in entries.items()) + bytes(4)


def _table(block_and_compression):
    first = block_and_compression + _masked(block_and_compression)
    index = _block({b"z": b"\0" + _varint(max(len(block_and_compression) - 1, 0))}) + b"\0"
    footer = b"\0\0" + _varint(len(first)) + _varint(len(index) - 1)
    return first + index + _masked(index) + footer.ljust(40, b"\0") + MAGIC


def _index(prefix):
    return open_file(FIXTURES / f"tensorflow/{prefix}.index")


def index_seeds():
    blocks = [_block(read_table(_index(prefix), Budget(FIXTURES, 1 << 30))) for prefix in _BUNDLES]
    as_snappy = _varint(len(blocks[0])) + b"\xf4" + struct.pack("<H", len(blocks[0]) - 1) + blocks[0] + b"\x01"
    return [b"\0" + as_snappy, *(bytes([at]) + block + b"\0" for at, block in enumerate(blocks))]


def as_index(data, path):
    prefix, block = _chosen(data, _BUNDLES)
    folder, name = prefix.split("/")
    index = _copy(f"tensorflow/{folder}", path) / f"{name}.index"
    index.write_bytes(_table(block))
    return index


def object_graph_seeds():
    return [Bundle(_index(prefix), 1 << 30).read_message(_GRAPH_KEY.decode()) for prefix in _BUNDLES[:2]]


def as_object_graph(graph, path):
    """Appended to the data file of a bundle, in place of its own."""
    folder, data_name = _copy("tensorflow/run", path), "ckpt-3.data-00000-of-00001"
    before, length = (FIXTURES / "tensorflow/run" / data_name).read_bytes(), struct.pack("<I", len(graph))
    stored = _varint(len(graph)) + _masked(length) + graph
    (folder / data_name).write_bytes(before + stored)
    checksum = _masked(length + _masked(length) + graph)
    entry = b"\x08\x07\x20" + _varint(len(before)) + b"\x28" + _varint(len(stored)) + b"\x35" + checksum
    entries = {**read_table(_index("run/ckpt-3"), Budget(FIXTURES, 1 << 30)), _GRAPH_KEY: entry}
    (folder / "ckpt-3.index").write_bytes(_table(_block(entries) + b"\0"))
    return folder / "ckpt-3.index"
