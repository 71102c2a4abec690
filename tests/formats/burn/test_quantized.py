"""Burn's int8, in the layout that its source gives. No file here was written by Burn itself."""

import struct

import msgpack
import pytest
from support.burn_records import metadata

import ckpttool

CODES = [0, 25, -51, 76, 102, 127, -128, 1]


@pytest.mark.parametrize(
    ("scheme", "zero_point"),
    [
        ({"PerTensorAffine": "QInt8"}, -3),
        ({"PerTensorSymmetric": "QInt8"}, None),
        ({"PerTensor": ["Affine", "QInt8"]}, 5),
        ({"level": "Tensor", "mode": "Symmetric", "q_type": "QInt8", "acc_precision": "Full"}, None),
        ({"value": "Q8S", "param": "F32", "store": "U32", "level": "Tensor", "mode": "Symmetric"}, None),
    ],
)
def test_int8_with_one_scale_is_decoded(scheme, zero_point, tmp_path):
    data = struct.pack("<8b", *CODES) + (struct.pack("<i", zero_point) if zero_point else b"") + struct.pack("<f", 0.5)
    item = {"weight": {"id": "a", "param": {"bytes": data, "shape": [2, 4], "dtype": {"QFloat": scheme}}}}
    (tmp_path / "a.mpk").write_bytes(msgpack.packb({"metadata": metadata("0.18.0", False), "item": item}))
    [weight] = ckpttool.open(tmp_path / "a.mpk").logical_tensors
    assert weight.numpy().ravel().tolist() == [(code - (zero_point or 0)) * 0.5 for code in CODES]
