"""A stripped file holds all else that the original did. torch and h5py are the referees."""

import argparse
import collections
import io
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES

import ckpttool
from ckpttool.adapters.common.strip_files import Request, without_optimizer
from ckpttool.adapters.probe import Probe
from ckpttool.containers.stripping.pickles import cut
from ckpttool.containers.stripping.trees import are_same
from ckpttool.model.errors import RefusedError
from ckpttool.storage.blobs import MemoryBlob

MEMORY = 1 << 30


def stripped(path):
    return without_optimizer(Probe(path, MEMORY), (), Request("{}", checksums=True)).read()


def trained():
    model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Linear(40, 40))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    return model, optimizer


SAVERS = {
    "zip": torch.save,
    "protocol 4": lambda tree, path: torch.save(tree, path, pickle_protocol=4),
    "legacy": lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
    "plain": lambda tree, path: path.write_bytes(pickle.dumps(tree)),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_objects_that_share_with_the_optimizer_stay_as_they_were(tmp_path, saver):
    model, optimizer = trained()
    state = optimizer.state_dict()
    shared = state["param_groups"][0]["params"]
    args = argparse.Namespace(order=shared, again=shared, betas=state["param_groups"][0]["betas"], out=Path("a/b"))
    array = np.arange(30_000.0)
    SAVERS[saver]({"opt": [state], "model": model.state_dict(), "args": args, "array": array}, tmp_path / "a.pt")

    data = stripped(tmp_path / "a.pt")
    tree = pickle.loads(data) if saver == "plain" else torch.load(io.BytesIO(data), weights_only=False)

    assert len(data) < (tmp_path / "a.pt").stat().st_size - 2 * 40 * 40 * 4
    assert list(tree) == ["model", "args", "array"] and (tree["array"] == array).all()
    assert tree["args"] == args and tree["args"].order is tree["args"].again
    torch.testing.assert_close(tree["model"], model.state_dict(), rtol=0, atol=0)
    assert tree["model"]._metadata == model.state_dict()._metadata
    assert saver == "plain" or tree["model"]["0.weight"].data_ptr() == tree["model"]["1.weight"].data_ptr()


def test_a_pickled_optimizer_leaves_its_parameters_to_the_model(tmp_path):
    model, optimizer = trained()
    torch.save((optimizer, model, 7), tmp_path / "a.pt")
    gone, loaded, epoch = torch.load(io.BytesIO(stripped(tmp_path / "a.pt")), weights_only=False)
    assert (gone, epoch) == (None, 7) and loaded[0].weight is loaded[1].weight
    assert torch.equal(loaded(torch.ones(40)), model(torch.ones(40)))


def test_torch_maps_it_with_weights_only_even_when_told_to_work_out_offsets(tmp_path):
    from torch.utils.serialization import config

    model, optimizer = trained()
    torch.save({"optimizer": optimizer.state_dict(), "model": model.state_dict()}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(stripped(tmp_path / "a.pt"))
    with config.patch({"load.calculate_storage_offsets": True}):  # After a monkeypatch, torch loads nothing more.
        loaded = torch.load(tmp_path / "b.pt", mmap=True, weights_only=True)
    torch.testing.assert_close(loaded, {"model": model.state_dict()}, rtol=0, atol=0)


def test_a_second_pickle_in_the_file_is_not_dropped(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"optimizer": trained()[1].state_dict(), "a": 1}) + pickle.dumps(2))
    with pytest.raises(RefusedError, match="more after"):
        stripped(tmp_path / "a.pkl")


@st.composite
def trees_that_share(draw):
    made = [draw(st.text(max_size=3)), 1.5, b"x" * 5000, Path, None]
    kinds = [list, tuple, lambda v: dict(enumerate(v)), lambda v: collections.OrderedDict(zip("abc", v, strict=False))]
    for _ in range(draw(st.integers(1, 10))):
        members = [made[index] for index in draw(st.lists(st.integers(0, len(made) - 1), max_size=3))]
        made.append(draw(st.sampled_from([*kinds, lambda v: argparse.Namespace(v=v)]))(members))
    return {key: made[draw(st.integers(0, len(made) - 1))] for key in "abcd"}


@given(trees_that_share(), st.sets(st.sampled_from("abcd"), min_size=1), st.integers(0, 5))
def test_any_keys_can_be_cut_from_any_pickle(tree, keys, protocol):
    blob = cut(MemoryBlob(Path("a"), pickle.dumps(tree, protocol)), [(key,) for key in keys], MEMORY).blob
    assert pickle.loads(blob.read()) == {key: value for key, value in tree.items() if key not in keys}


def test_the_comparison_sees_a_lost_sharing_and_a_changed_sign():
    shared = [0.0]
    assert are_same([shared, shared], [*[[0.0]] * 2])
    assert not are_same([shared, shared], [[0.0], [0.0]])
    assert not are_same([0.0], [-0.0])


def described(file):
    found = {"": {key: repr(value) for key, value in file.attrs.items() if "ckpttool" not in key}}

    def describe(name, node):
        if not name.startswith("optimizer"):
            values = (node.dtype, node.shape, node[()].tobytes()) if isinstance(node, h5py.Dataset) else None
            found[name] = values, repr(dict(node.attrs))

    file.visititems(describe)
    return found


@pytest.mark.parametrize("name", ["legacy.h5", "unzipped/model.weights.h5", "bfloat16.weights.h5"])
def test_hdf5_keeps_every_other_dataset_and_attribute(name):
    path = FIXTURES / "keras" / name
    with h5py.File(path) as old, h5py.File(io.BytesIO(stripped(path))) as new:
        assert described(new) == described(old)
        assert not any(key.startswith("optimizer") for key in new)


def test_flat_optimizer_names_are_no_weights_unless_they_are_a_module_s(tmp_path):
    names = ["fc.weight", "optimizer.state.0.exp_avg", "optimizer.fc.weight"]
    torch.save({name: torch.ones(2, 2) for name in names}, tmp_path / "a.pt")
    assert list(ckpttool.open(tmp_path / "a.pt").by_role("optimizer")) == ["optimizer.state.0.exp_avg"]
