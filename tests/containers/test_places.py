"""Where a directory or a header says that the data lies."""

import json
import struct

import pytest
import torch

import ckpttool


@pytest.mark.parametrize("record", [0, 1])
def test_a_record_placed_outside_a_whole_zip_is_not_called_cut_short(tmp_path, record):
    torch.save({"weight": torch.ones(2)}, path := tmp_path / "a.pt")
    data = bytearray(path.read_bytes())
    entries = [at for at in range(len(data)) if data.startswith(b"PK\x01\x02", at)]
    data[entries[record] + 45] ^= 1  # The highest byte of its offset.
    path.write_bytes(data)
    with pytest.raises(ckpttool.DamagedError) as raised:
        ckpttool.open(path)
    assert raised.value.cause == "corrupt"


def test_empty_tensors_at_one_place_keep_the_order_of_the_header(tmp_path):
    shapes = {"z": [0, 3], "y": [0], "x": [0, 3]}
    header = json.dumps({key: {"dtype": "F32", "shape": each, "data_offsets": [0, 0]} for key, each in shapes.items()})
    (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    assert [tensor.name for tensor in ckpttool.open(path).tensors] == list(shapes)
