"""safetensors and HDF5, against their own libraries."""

import json
import struct
import zipfile

import h5py
import numpy as np
import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from support import FIXTURES, raw_bytes

import ckpttool


def test_every_safetensors_dtype(tmp_path):
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    state = {n: torch.randint(0, 2, (3, 16), dtype=torch.uint8).view(getattr(torch, n)) for n in names.split()}
    save_file(state | {"scalar": torch.tensor(1.0), "empty": torch.zeros(0, 2)}, tmp_path / "any.name", {"k": "v"})
    checkpoint = ckpttool.open(tmp_path / "any.name")
    assert (checkpoint.format, checkpoint.metadata, len(checkpoint.tensors)) == ("safetensors", {"k": "v"}, 22)
    for name, expected in state.items():
        tensor = checkpoint.by_role()[name]
        assert (tensor.dtype, tensor.shape, tensor.read()) == (name, expected.shape, raw_bytes(expected))


def entry(begin, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "data_size", "cause"),
    [
        ({"a": entry(0, 4)}, 3, "truncated"),
        ({"a": entry(0, 4)}, 5, "corrupt"),
        ({"a": entry(0, 4), "b": entry(2, 6)}, 6, "corrupt"),
        ({"a": entry(0, 4), "b": entry(5, 6)}, 6, "corrupt"),
        ({"a": entry(0, 4, [5])}, 4, "corrupt"),
        ({"a": entry(0, 4, [-2, -2])}, 4, "corrupt"),
        ({"a": entry(0, 2**60)}, 4, "truncated"),
        ({"a": entry(0, 4, dtype="Q9")}, 4, "unsupported"),
        ({"a": 3}, 0, "corrupt"),
        ({"__metadata__": {"step": 3}}, 0, "corrupt"),
    ],
)
def test_headers_that_the_reference_parser_refuses(tmp_path, header, data_size, cause):
    text, path = json.dumps(header).encode(), tmp_path / "bad.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(data_size))
    with pytest.raises(SafetensorError):
        safe_open(path, "np")
    with pytest.raises(ckpttool.CheckpointError) as refused:
        ckpttool.open(path)
    assert refused.value.cause == cause


def test_hdf5_layouts(tmp_path):
    values = np.arange(210, dtype="f4").reshape(5, 6, 7)
    datasets = {
        "plain": {"data": values},
        "group/gzip": {"data": values, "compression": "gzip", "chunks": (2, 4, 3), "shuffle": True},
        "big": {"data": values.astype(">f8")},
        "big chunks": {"data": values.astype(">i2"), "chunks": True},
        "flags": {"data": values > 9},
        "unwritten": {"shape": (3, 4), "dtype": "f2", "fillvalue": 2},
        "scalar": {"data": np.int64(7)},
        "empty": {"shape": (0, 2), "dtype": "f4"},
    }
    with h5py.File(tmp_path / "p.h5", "w") as file:
        for index, (name, options) in enumerate(datasets.items()):
            file.create_dataset(name, **options).attrs.update(index=index, need_grad=True)
        file["group/loop"] = file["group"]
    tensors = ckpttool.open(tmp_path / "p.h5").by_role()
    assert list(tensors) == list(datasets)
    with h5py.File(tmp_path / "p.h5") as file:
        for name, tensor in tensors.items():
            expected = np.asarray(file[name][()]).astype(file[name].dtype.newbyteorder("<")).ravel()
            start = tensor.numel // 3
            assert tensor.read(0, start) + tensor.read(start) == expected.tobytes(), name


def test_a_protobuf_holds_the_float32_values_of_the_same_model_in_hdf5(tmp_path):
    with zipfile.ZipFile(tmp_path / "packed.nnp", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("nnp_version.txt", "0.1\n")
        archive.write(FIXTURES / "nnabla/model.protobuf", "parameter.protobuf")
    with zipfile.ZipFile(FIXTURES / "nnabla/model.nnp") as archive, h5py.File(archive.open("parameter.h5")) as file:
        for path in (FIXTURES / "nnabla/model.protobuf", tmp_path / "packed.nnp", FIXTURES / "nnabla/model.nnp"):
            tensors = ckpttool.open(path).tensors
            assert len(tensors) == 8
            for tensor in tensors:
                assert tensor.dtype == (file[tensor.name].dtype.name if path.name == "model.nnp" else "float32")
                assert tensor.read() == file[tensor.name][()].astype(tensor.dtype.numpy).tobytes()
                assert tensor.attributes["need_grad"] == file[tensor.name].attrs["need_grad"]
