"""The safetensors library checks a very long header in parts."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckpttool
from ckpttool.writers import filling, safetensors


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "TENSORS_AT_ONCE", 2)
    save_file({f"é.{n}": np.arange(n, dtype="f4") for n in range(11)}, tmp_path / "in.safetensors", {"note": "},"})
    return tmp_path / "in.safetensors"


def test_a_sound_one_is_written(source, tmp_path):
    ckpttool.convert(source, tmp_path / "out.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "out.safetensors"), load_file(source))


@pytest.mark.parametrize(
    "old, new", [(b'"format":"pt"', b'"format":1234'), (rb"\[2]", b"[3]"), (rb"\[10]", b"[11]"), (b"^}", b"]")]
)
def test_a_fault_in_any_part_keeps_it_from_its_place(source, tmp_path, monkeypatch, old, new):
    write_at = filling.write_at
    monkeypatch.setattr(filling, "write_at", lambda file, at, data: write_at(file, at, re.sub(old, new, data)))
    with pytest.raises(ckpttool.DamagedError) as caught:
        ckpttool.convert(source, tmp_path / "out.safetensors")
    assert caught.value.cause == "verify_failed" and not (tmp_path / "out.safetensors").exists()
