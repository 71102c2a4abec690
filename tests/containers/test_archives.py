"""Damage that a library would hang on or overlook, and torch's other archives, which are not damaged."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import FIXTURES, copy_of

import ckpttool
from ckpttool.adapters.frameworks import trainer

WEIGHT = torch.arange(1.0, 9.0)


def test_no_zeroed_tail_makes_hdf5_spin(tmp_path):
    with h5py.File(path := tmp_path / "whole.h5", "w") as file:
        file.attrs["layer_names"] = ["dense", "dense_1"]
        file["dense/kernel"] = np.ones((4, 4))
    whole = path.read_bytes()
    heap = whole.index(b"GCOL")
    for cut in range(heap + 16, heap + 72, 8):
        (tmp_path / f"{cut}.h5").write_bytes(whole[:cut].ljust(len(whole), b"\0"))
    command = [sys.executable, "-m", "ckpttool", "validate", "--json", *tmp_path.iterdir()]
    checks = json.loads(subprocess.run(command, capture_output=True, timeout=120).stdout)["checks"]
    assert [check["cause"] for check in checks if check["status"] == "fail"] == ["corrupt"] * 7


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_no_flipped_bit_in_a_zips_directory_passes_unless_torch_loads_the_file(tmp_path, stride):
    torch.save({"a.weight": WEIGHT}, path := tmp_path / "a.pt")
    whole = path.read_bytes()
    for bit in range(8 * whole.index(b"PK\1\2"), 8 * len(whole), stride):
        changed = bytearray(whole)
        changed[bit // 8] ^= 1 << bit % 8
        path.write_bytes(changed)
        if ckpttool.validate(path):
            assert torch.equal(torch.load(path)["a.weight"], WEIGHT)


def export(path):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), path)
    assert "weight" in torch.export.load(path).state_dict


def package(path):
    with torch.package.PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", torch.nn.Linear(2, 2))
    assert torch.package.PackageImporter(path).load_pickle("model", "model.pkl").in_features == 2


def compressed(path):
    from torch.distributed.checkpoint._extension import ZStandard

    dcp.save({"a.weight": WEIGHT}, storage_writer=dcp.FileSystemWriter(path, _extensions=[ZStandard()]))
    dcp.load(loaded := {"a.weight": torch.zeros(8)}, checkpoint_id=path)
    assert torch.equal(loaded["a.weight"], WEIGHT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "write, name, kind",
    [(export, "a.pt2", ".pt2"), (package, "a.pt", "torch.package"), (compressed, "a", "compressed")],
)
def test_torchs_other_archives_are_refused_by_name(cli, tmp_path, write, name, kind):
    write(tmp_path / name)
    error = cli("inspect", tmp_path / name, "--json").json["error"]
    message = error["message"].replace(str(tmp_path / name), "")
    assert error["cause"] == "unsupported" and kind in message and "unpack" not in message


def test_a_trainer_state_over_the_limit_on_text_is_read_and_a_limit_is_no_damage(cli, tmp_path, monkeypatch):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    newest = ckpttool.latest(run).path
    with open(newest / "trainer_state.json", "a") as file:
        file.write(" " * 2_000_000)
    for module in (trainer, sys.modules["ckpttool.containers.text.files"]):
        monkeypatch.setattr(module, "MAX_HEADER_BYTES", 1_000_000)
    assert ckpttool.latest(run).path == newest
    with pytest.raises(ckpttool.UnreadableError, match="max-memory"):
        ckpttool.validate(newest, resources=ckpttool.Resources(max_memory=10_000_000))
