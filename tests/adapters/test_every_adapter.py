"""The suite that every adapter passes, on the samples that fixtures/*/samples.json describe."""

import pickle

import pytest
from support import FIXTURES, copy_of, cut_in_half, samples

import ckpttool
from ckpttool.adapters.registry import all_adapters


@pytest.fixture(params=samples(), ids=lambda sample: str(sample["path"].relative_to(FIXTURES)))
def sample(request):
    return request.param


@pytest.fixture
def moved(sample, tmp_path):
    """The sample's path in a writable copy of the folder around it."""
    family, *rest = sample["path"].relative_to(FIXTURES).parts
    top = FIXTURES.joinpath(family, *rest[:-1][:1])
    return copy_of(top, tmp_path / "moved") / sample["path"].relative_to(top)


def digests(path):
    return [(t["role"], t["name"], t["sha256"]) for t in ckpttool.inspect(path, hash=True).to_json()["tensors"]]


def test_every_adapter_has_a_sample():
    read_by = {ckpttool.open(sample["path"]).adapter for sample in samples()}
    assert read_by == {adapter.name for adapter in all_adapters()}


def test_facts(sample):
    checkpoint = ckpttool.open(sample["path"])
    assert sample == {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "parameters": checkpoint.parameters,
        "model_tensors": len(checkpoint.by_role("model")),
        "resumable": checkpoint.resume_obstacle is None,
    }
    assert all(file.is_file() for file in checkpoint.files)
    assert len({(tensor.role, tensor.name) for tensor in checkpoint.tensors}) == len(checkpoint.tensors)


def test_tensors_read_by_range_and_survive_pickling(sample):
    for tensor in ckpttool.open(sample["path"]).tensors:
        if tensor.has_data:
            whole, middle = tensor.read(), tensor.numel // 3
            assert len(whole) == tensor.nbytes
            assert tensor.read(0, middle) + pickle.loads(pickle.dumps(tensor)).read(middle) == whole


def test_a_moved_copy_reads_the_same_from_a_relative_path(sample, moved, monkeypatch):
    monkeypatch.chdir(moved if moved.is_dir() else moved.parent)
    assert digests("." if moved.is_dir() else moved.name) == digests(sample["path"])


def test_cutting_its_largest_file_is_noticed(moved):
    cut_in_half(max(ckpttool.open(moved).files, key=lambda file: file.stat().st_size))
    with pytest.raises(ckpttool.DamagedError):
        ckpttool.open(moved).require_whole()  # A damaged companion does not stop the opening itself.


def test_inspect_fits_a_screen_and_gives_strict_json(sample, cli):
    assert len(cli("inspect", sample["path"]).out.splitlines()) <= 45
    assert cli("inspect", sample["path"], "--all", "--stats", "--hash").code == 0
    assert cli("inspect", sample["path"], "--all", "--stats", "--json").json["parameters"] == sample["parameters"]
