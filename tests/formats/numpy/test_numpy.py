"""Reading what numpy writes, and writing what it reads."""

import zipfile

import numpy as np
import pytest
from support import FIXTURES, cut_in_half, flip_bit_in
from support.recorded_truth import failures, listed
from support.run_folders import aged

import ckpttool

CHANCE = np.random.default_rng(0)
W = CHANCE.normal(size=(4, 3)).astype("f4")


def saved(path, **arrays):
    np.savez(path, **arrays)
    return ckpttool.open(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_type_order_and_byte_order(tmp_path, save):
    codes = [order + code for code in ("f2", "f4", "f8", "c8", "c16", "i1", "i2", "u4", "i8", "?") for order in "<>"]
    arrays = {f"a/{code}": (CHANCE.random((2, 3, 4)) * 100).astype(code) for code in codes}
    arrays |= {f"{key}.T": array.T for key, array in arrays.items()} | {"empty": W[:0], "ü": np.float32(2)}
    save(tmp_path / "a.npz", **arrays)
    found = ckpttool.open(tmp_path / "a.npz").by_role()
    assert list(found) == list(arrays)
    for key, array in arrays.items():
        assert found[key].dtype == array.dtype.name
        np.testing.assert_array_equal(found[key].numpy(), array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_one_array_is_no_model(cli, tmp_path, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, W.T, version)
    checkpoint = ckpttool.open(tmp_path / "a.npy")
    assert (checkpoint.parameters, checkpoint.tensors[0].read()) == (0, W.T.tobytes())
    cut_in_half(tmp_path / "a.npy")
    assert failures(cli, tmp_path / "a.npy") == {"truncated"}


def test_objects_are_inert_and_text_is_a_value(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    others = {"trap": Trap(), "config": {"width": 3}, "classes": np.array([["a", "bé"]]), "when": np.datetime64(0, "s")}
    checkpoint = saved(tmp_path / "a.npz", kernel=W, **others)
    assert not (tmp_path / "opened").exists()
    assert (list(checkpoint.by_role()), checkpoint.config) == (["kernel"], {"width": 3})
    assert checkpoint.state["classes"] == [["a", "bé"]]
    assert [note.code for note in checkpoint.notes] == ["values_not_read"]


def test_a_pickled_tree_of_weights(tmp_path):
    checkpoint = saved(tmp_path / "a.npz", params={"dense": {"kernel": W}}, step=3)
    assert (checkpoint.by_role()["dense/kernel"].read(), checkpoint.step) == (W.tobytes(), 3)


def test_two_raw_bytes_are_said_to_be_taken_as_bfloat16(tmp_path):
    checkpoint = saved(tmp_path / "a.npz", w=np.array([0x3F80, 0xC000], "<u2").view("V2"))
    assert checkpoint.tensors[0].numpy().tolist() == [1, -2]
    assert [note.code for note in checkpoint.notes] == ["dtype_assumed"]


def test_roles_and_progress(tmp_path):
    arrays = {"params/w": W, "ema_params/w": W, "opt/mu/w": W, "extra": W, "step": 9, "val_loss": 0.5}
    checkpoint = saved(tmp_path / "a.npz", **arrays)
    assert [(t.role, t.name) for t in checkpoint.tensors[:4]] == [
        ("model", "w"),
        ("ema", "w"),
        ("optimizer", "opt/mu/w"),
        ("other", "extra"),
    ]
    assert (checkpoint.step, checkpoint.metrics) == (9, {"val_loss": 0.5})
    assert list(saved(tmp_path / "b.npz", w=W, temperature=0.1, epoch=2, loss=0.5).by_role()) == ["w", "temperature"]


@pytest.mark.parametrize(
    ("keys", "is_data"),
    [("W1 b1 W2 b2", False), ("fc.weight", False), ("a b", True), ("arr_0 arr_1", True), ("obs actions weights", True)],
)
def test_signs_of_a_model(tmp_path, keys, is_data):
    assert saved(tmp_path / "a.npz", **dict.fromkeys(keys.split(), W)).loose is is_data


def test_numbered_data_is_never_pruned(cli, tmp_path):
    for step in (10, 20, 30, 40):
        np.savez(tmp_path / f"step_{step}.npz", images=W + step / 100, labels=W)
        np.savez(tmp_path / f"rollout_step_{step}.npz", states=W + step / 100, step=step)
        np.save(tmp_path / f"weights_step_{step}.npy", W + step / 100)
    aged(tmp_path)
    assert not any(name.endswith(".npy") for name, _, _ in listed(cli, tmp_path))
    cli("prune", tmp_path, "--keep", 1, "--yes")
    assert len(list(tmp_path.glob("*.np?"))) == 12


@pytest.mark.parametrize(
    ("harm", "cause"), [(cut_in_half, "truncated"), (lambda f: flip_bit_in(f, W.tobytes()), "crc_mismatch")]
)
def test_damage(cli, tmp_path, harm, cause):
    np.savez(tmp_path / "a.npz", w=W)
    harm(tmp_path / "a.npz")
    assert failures(cli, tmp_path / "a.npz") == {cause}


def test_numpy_loads_what_convert_writes(cli, tmp_path):
    source, out = FIXTURES / "numpy/weights.npz", tmp_path / "out.npz"
    assert cli("convert", source, out, "--rename", "head=tête", "--verify").code == 0
    truth, found = np.load(source), np.load(out)
    assert (list(found), zipfile.ZipFile(out).testzip()) == ([key.replace("head", "tête") for key in truth], None)
    for ours, theirs in zip(found.values(), truth.values(), strict=True):
        assert (ours.dtype.name, ours.shape) == (theirs.dtype.name, theirs.shape)
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["orbax/run/30", "torch/training.pt"])
def test_roles_and_progress_survive_and_the_rest_is_reported(cli, tmp_path, name):
    omitted = cli("convert", FIXTURES / name, tmp_path / "out.npz", "--include", "all", "--json").json["omitted"]
    source, copy = ckpttool.open(FIXTURES / name), ckpttool.open(tmp_path / "out.npz")
    assert (copy.step, copy.epoch, copy.metrics) == (source.step, source.epoch, source.metrics)
    for role in ("model", "ema", "optimizer", "rng"):
        assert [t.read() for t in copy.by_role(role).values()] == [t.read() for t in source.by_role(role).values()]
    assert list(copy.by_role()) == list(source.by_role())
    assert ("scheduler" in {each["name"] for each in omitted}) == (name == "torch/training.pt")


def test_bfloat16_needs_a_cast(cli, tmp_path):
    error = cli("convert", FIXTURES / "hf/llama", tmp_path / "out.npz", "--json").json["error"]
    assert (error["cause"], "--dtype float32" in error["message"]) == ("cannot_hold", True)
