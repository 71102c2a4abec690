"""Nothing that a file names is imported or called."""

import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from support import FIXTURES

import ckpttool


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("form", ["pickle", "zip", "legacy"])
def test_a_marker_call_runs_under_plain_pickle_and_not_under_ours(tmp_path, cli, form):
    marker, path = tmp_path / "marker", tmp_path / "model.pt"
    state = {"fc.weight": torch.ones(2), "extra": MakesFolder(marker)}
    if form == "pickle":
        path.write_bytes(pickle.dumps(state))
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")

    shown = cli("inspect", path, "--all", "--hash", "--stats")
    assert shown.code == 0
    assert ".mkdir (!)" in " ".join(shown.out.split())
    assert ckpttool.open(path).state["extra"].args == (str(marker),)
    assert not marker.exists()

    pickle.loads(path.read_bytes()) if form == "pickle" else torch.load(path, weights_only=False)
    assert marker.exists()


def test_a_named_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "marker_module.py").write_text("class Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model.pkl").write_bytes(b"\x80\x02cmarker_module\nThing\n)\x81.")
    assert ckpttool.open(tmp_path / "model.pkl").state.class_name == "marker_module.Thing"
    assert "marker_module" not in sys.modules


def test_listing_imports_no_framework_and_nothing_heavy():
    script = (
        "import sys; from ckpttool.cli.main import run\n"
        "for path in sys.argv[1:]: assert run(['inspect', path, '--json']) == 0\n"
        "sys.exit(str({'torch', 'numpy', 'h5py', 'rich', 'yaml'} & set(sys.modules)))"
    )
    paths = [FIXTURES / name for name in ("torch/training.pt", "hf/llama", "hf/trainer/checkpoint-6")]
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert done.stderr.strip() == "set()"


def test_hdf5_loads_no_filter_plugin(tmp_path, cli):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("w", (4,), "f4", compression=32015, allow_unknown_filter=True)
    error = cli("inspect", tmp_path / "model.h5", "--hash", "--json").json["error"]
    assert error["cause"] == "unsupported" and "plugin filter 32015" in error["message"]


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_hdf5_never_reads_another_file(tmp_path, cli, kind):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "other.bin"
    raw.write_bytes(bytes(16))
    with h5py.File(other, "w") as file:
        file["w"] = np.ones(4, "f4")
    with h5py.File(tmp_path / "model.h5", "w") as file:
        if kind == "link":
            file["w"] = h5py.ExternalLink(other, "w")
        elif kind == "storage":
            file.create_dataset("w", (4,), "f4", external=[(str(raw), 0, 16)])
        else:
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource(other, "w", (4,))
            file.create_virtual_dataset("w", layout)
    refused = cli("inspect", tmp_path / "model.h5", "--hash", "--json")
    assert (refused.code, refused.json["error"]["cause"]) == (2, "external_reference")
