"""Writes Burn's records as its recorders lay them out, with the msgpack, cbor2 and json packages."""

import base64
import gzip
import json
import struct
import uuid
import zlib
from dataclasses import dataclass

import cbor2
import msgpack
import numpy as np

DTYPES = ["F64", "F32", "Flex32", "F16", "BF16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "Bool"]


@dataclass
class Param:
    number: int
    values: np.ndarray


def param(name, values):
    return Param(zlib.crc32(name.encode()) * 0x9E3779B1, np.asarray(values))


def is_old(version):
    return int(version.split(".")[1]) < 14


def id_text(number, version="0.18.0"):
    if is_old(version):
        return str(uuid.UUID(int=number << 40, version=4))
    return base64.b32hexencode(number.to_bytes(8, "little")).decode().rstrip("=").lower()


def dtype_name(values):
    return "Bool" if values.dtype == bool else f"{values.dtype.kind.upper()}{8 * values.itemsize}"


def metadata(version, half):
    settings = "HalfPrecisionSettings" if half else "FullPrecisionSettings"
    return {
        "float": "half::binary16::f16" if half else "f32",
        "int": "i16" if half else "i32",
        "format": f"burn_core::record::file::FileRecorder<burn_core::record::settings::{settings}>",
        "version": version,
        "settings": settings,
    }


def at_precision(values, half):
    return values.astype("<f2") if half and values.dtype.kind == "f" else values


def named(node, version, half, as_bytes):
    if isinstance(node, Param):
        return {"id": id_text(node.number, version), "param": named(node.values, version, half, as_bytes)}
    if isinstance(node, np.ndarray):
        values = at_precision(node, half)
        if is_old(version):
            flat = values.view("<u2") if values.dtype == "<f2" else values
            return {"value": flat.ravel().tolist(), "shape": list(values.shape)}
        return {"bytes": as_bytes(values.tobytes()), "shape": list(values.shape), "dtype": dtype_name(values)}
    if isinstance(node, dict):
        keys = [id_text(key, version) if isinstance(key, int) else key for key in node]
        return dict(zip(keys, named(list(node.values()), version, half, as_bytes), strict=True))
    return [named(each, version, half, as_bytes) for each in node] if isinstance(node, list) else node


def varint(number):
    if number < 251:
        return bytes([number])
    return struct.pack("<BH", 251, number) if number < 1 << 16 else struct.pack("<BI", 252, number)


def text(string):
    return varint(len(string)) + string.encode()


def bincode(node, version, half):
    if isinstance(node, Param):
        return text(id_text(node.number, version)) + bincode(node.values, version, half)
    if isinstance(node, np.ndarray):
        values = at_precision(node, half)
        shape = b"".join(map(varint, (values.ndim, *values.shape)))
        if is_old(version):
            data = b"".join(map(varint, values.view("<u2").ravel().tolist())) if half else values.tobytes()
            return varint(values.size) + data + shape
        names = [name for name in DTYPES if name != "Flex32" or int(version.split(".")[1]) >= 17]
        return varint(values.nbytes) + values.tobytes() + shape + varint(names.index(dtype_name(values)))
    if isinstance(node, list):
        return varint(len(node)) + b"".join(bincode(each, version, half) for each in node)
    if not isinstance(node, dict):
        return b"" if node is None else varint(node)
    data = varint(len(node)) if any(isinstance(key, int) for key in node) else b""
    for key, value in node.items():
        if isinstance(key, int):
            data += text(id_text(key, version))
        elif key == "V1" or key.startswith("Rank"):
            data += varint(0 if key == "V1" else int(key[4:]) - is_old(version))
        elif key == "bias":  # An Option.
            data += varint(value is not None)
        data += bincode(value, version, half)
    return data


def flat(node, path=()):
    if isinstance(node, (dict, list)):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            if key == "V1":
                ((rank, state),) = child.items()
                yield from flat({"__rank": int(rank[4:]), **state}, path)
            else:
                yield from flat(child, (*path, str(key)))
    elif node is not None:
        yield ".".join(path) or "step", node


def burnpack(item, alignment=256, about=None):
    table, data = {"tensors": {}}, b""
    for name, leaf in sorted(flat(item), key=lambda pair: pair[0]):
        if isinstance(leaf, int):
            table.setdefault("scalars", {})[name] = {"UInt": leaf}
            continue
        values = leaf.values if isinstance(leaf, Param) else leaf
        data += bytes(-len(data) % alignment)
        offsets = [len(data), len(data) + values.nbytes]
        table["tensors"][name] = {"dtype": dtype_name(values), "shape": list(values.shape), "data_offsets": offsets}
        if isinstance(leaf, Param):
            table["tensors"][name]["param_id"] = leaf.number
        data += values.tobytes()
    header = cbor2.dumps({**table, "metadata": about} if about else table)
    header = b"NRUB" + struct.pack("<HI", 1, len(header)) + header
    return header + bytes(-len(header) % alignment) + data


def write(path, item, version="0.18.0", half=False):
    """In the encoding that the path's ending names. Integer keys are parameter ids."""
    ending = path.name.removesuffix(".gz").rpartition(".")[2]
    about = metadata(version, half)
    if ending == "bpk":
        data = burnpack(item)
    elif ending == "bin":
        data = b"".join(map(text, about.values())) + bincode(item, version, half)
    else:
        root = {"metadata": about, "item": named(item, version, half, list if ending == "json" else bytes)}
        if not is_old(version):
            root["_b"] = None if ending == "json" else []
        data = json.dumps(root).encode() if ending == "json" else msgpack.packb(root, use_single_float=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.name.endswith(".gz") else data)
    return path


def adam(parameters, time):
    """An optimizer's item, from each parameter and its two moments."""
    return {
        each.number: {"V1": {f"Rank{first.ndim}": {"momentum": {"time": time, "moment_1": first, "moment_2": second}}}}
        for each, first, second in parameters
    }
