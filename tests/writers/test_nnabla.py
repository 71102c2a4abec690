"""The nnabla target, against files that nnabla wrote and, where it is installed, nnabla itself."""

import json
import os
import subprocess
from pathlib import Path

import h5py
import pytest
import torch
from support import FIXTURES
from support.trees import refusal, saved, snapshot

ALL = ("--include", "all")


def contents(path):
    found = {}

    def note(name, node):
        values = (node.dtype, node.shape, node[()].tobytes()) if isinstance(node, h5py.Dataset) else None
        found[name] = {key: (value.dtype, value) for key, value in node.attrs.items()}, values

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def nnabla(*arguments):
    python = os.environ.get("CKPTTOOL_NNABLA_PYTHON")
    if not python:
        pytest.skip("set CKPTTOOL_NNABLA_PYTHON to a Python 3.10 that has nnabla")
    command = [python, "-I", Path(__file__).with_name("nnabla_referee.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("middle", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("index", ["adam/checkpoint_10.json", "split/checkpoint_9.json"])
def test_a_checkpoint_comes_back_as_nnabla_wrote_it(cli, tmp_path, index, middle):
    source = FIXTURES / "nnabla" / index
    assert cli("convert", source, tmp_path / middle, *ALL).code == 0
    assert cli("convert", tmp_path / middle, tmp_path / "out", "--to", "nnabla", *ALL, "--verify").code == 0
    assert json.loads((tmp_path / "out" / source.name).read_text()) == json.loads(source.read_text())
    for name in snapshot(tmp_path / "out").keys() - {source.name}:
        assert contents(tmp_path / "out" / name) == contents(source.parent / name), name


@pytest.mark.parametrize("middle", ["a.pt", "a.safetensors"])
def test_parameters_alone_keep_need_grad_and_order(cli, tmp_path, middle):
    source = FIXTURES / "nnabla/adam/params_10.h5"
    cli("convert", source, tmp_path / middle)
    cli("convert", tmp_path / middle, tmp_path / "b.h5")
    assert contents(tmp_path / "b.h5") == contents(source)


@pytest.mark.parametrize(
    ("source", "name", "flags", "cause"),
    [
        ("torch/training.pt", "out.hdf5", (), "usage"),
        ("torch/training.pt", "out", ALL, "cannot_hold"),
        ("nnabla/adam/checkpoint_10.json", "out.h5", ALL, "usage"),
        ("nnabla/adam/checkpoint_10.json", "out", (*ALL, "--rename", "fc1=first"), "cannot_hold"),
    ],
)
def test_what_nnabla_would_not_load_is_refused(cli, tmp_path, source, name, flags, cause):
    assert refusal(cli("convert", FIXTURES / source, tmp_path / name, "--to", "nnabla", *flags, "--json"))[0] == cause


@pytest.mark.slow
def test_nnabla_resumes_bit_for_bit(cli, tmp_path):
    wanted = nnabla("train", tmp_path)
    cli("convert", tmp_path / "checkpoint_3.json", tmp_path / "a.pt", *ALL)
    cli("convert", tmp_path / "a.pt", tmp_path / "b.safetensors", *ALL)
    cli("convert", tmp_path / "b.safetensors", tmp_path / "out", "--to", "nnabla", *ALL)
    assert nnabla("resume", tmp_path / "out/checkpoint_3.json") == wanted


@pytest.mark.slow
def test_nnabla_loads_every_dtype_that_is_written(cli, tmp_path):
    names = [
        "float64",
        "float32",
        "float16",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint64",
        "uint32",
        "uint16",
        "uint8",
        "bool",
    ]
    tree = {f"é/{name}.weight": torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in names}
    tree["count"] = torch.tensor(3)
    assert cli("convert", saved(tmp_path / "a.pt", tree), tmp_path / "b.h5").code == 0
    found = {name: rest for name, *rest in nnabla("load", tmp_path / "b.h5")}
    assert found == {name: [t.is_floating_point(), str(t.dtype)[6:], t.tolist()] for name, t in tree.items()}
