"""Files that flax wrote, and the rules for names in a JAX tree."""

import msgpack
import numpy as np
import pytest
from support import FIXTURES, copy_of, cut_in_half
from support.recorded_truth import failures, listed, recorded, weights_in

import ckpttool

FLAX = FIXTURES / "flax"
W, STEP = np.ones((2, 2), "f4"), np.array(5, "i4")


def save(path, tree):
    def array(value):
        return msgpack.ExtType(1, msgpack.packb([value.shape, value.dtype.name, value.tobytes()]))

    path.write_bytes(msgpack.packb(tree, default=array))
    return path


@pytest.mark.parametrize(("name", "truth"), recorded("flax"))
def test_weights_are_those_that_were_saved(name, truth):
    assert weights_in(FLAX / name) == truth


@pytest.mark.parametrize(
    ("tree", "names", "step"),
    [
        (
            {"state": {"params": {"params": {"a": W}, "batch_stats": {"m": W}}, "step": STEP}},
            "model a, model batch_stats.m, other state/step",
            5,
        ),
        (
            {"params": {"a": W}, "opt_state": {"mu": {"params": {"a": W}}}},
            "model a, optimizer opt_state/mu/params/a",
            None,
        ),
        (
            {"s": {"actor": {"params": {"a": W}, "step": 3}, "critic": {"params": {"a": W}, "ema": {"a": W}}}},
            "model actor.a, model critic.a, ema critic.a",
            3,
        ),
        (
            {"params": {"a": W}, "ema_state": {"count": STEP, "ema": {"params": {"a": W}}}},
            "model a, ema a, other ema_state/count",
            None,
        ),
        (
            {"model": {"value": {"k": {"value": W}}, "rngs": {"key": {"value": W}}}},
            "model value.k, rng model/rngs/key/value",
            None,
        ),
        ({"layers": [{"w": W}], "step": STEP, "scale": STEP}, "model layers.0.w, model scale, other step", 5),
        (
            {"optimizer": {"target": {"a": W}, "state": {"step": 8, "param_states": {"a": W}}}},
            "model a, optimizer optimizer/state/param_states/a",
            8,
        ),
        ({"params": {"a.b": W, "a": {"b": W}}}, "model a.b, model a.b#2", None),
    ],
)
def test_roles_names_and_step(tmp_path, tree, names, step):
    checkpoint = ckpttool.open(save(tmp_path / "state", tree))
    assert (", ".join(f"{t.role} {t.name}" for t in checkpoint.tensors), checkpoint.step) == (names, step)


def test_hugging_faces_keys_are_all_layers(tmp_path):
    file = save(tmp_path / "flax_model.msgpack", {"model": {"opt_layer": {"kernel": W}}, "final_logits_bias": W})
    for path in (file, tmp_path):
        assert list(ckpttool.open(path).by_role()) == ["model.opt_layer.kernel", "final_logits_bias"]


def test_torch_weights_stay_a_folders_model(tmp_path):
    folder = copy_of(FIXTURES / "hf/gpt2", tmp_path / "model")
    save(folder / "flax_model.msgpack", {"wte": W})
    assert ckpttool.open(folder).format == "hf"


def test_shards(cli, tmp_path):
    folder = copy_of(FLAX / "hf", tmp_path / "hf")
    index = folder / "flax_model.msgpack.index.json"
    assert weights_in(index) == weights_in(folder)
    assert failures(cli, folder) == set()
    index.write_text(index.read_text().replace("pooler/dense/bias", "pooler/dense/other"))
    assert failures(cli, folder) == {"index_mismatch"}
    (folder / "flax_model-00002-of-00003.msgpack").unlink()
    assert "missing_shard" in failures(cli, folder)


def test_a_run_with_a_save_in_progress(cli, tmp_path):
    run = copy_of(FLAX / "run", tmp_path / "run")
    cut_in_half(copy_of(run / "checkpoint_30", run / "checkpoint_tmp"))
    found = listed(cli, run)
    assert [step for _, status, step in found if status == "complete"] == [5, 10, 30]
    assert ("checkpoint_tmp", "incomplete", None) in found
    assert cli("latest", run).out.strip() == str(run / "checkpoint_30")


def test_arrays_kept_in_another_folder_are_never_taken_as_whole(tmp_path):
    with pytest.raises(ckpttool.UnreadableError, match="checkpoint_1_gda"):
        ckpttool.open(save(tmp_path / "checkpoint_1", {"params": {"a": W, "b": "//GDAPlaceholder:params/b"}}))


def test_data_is_no_model(cli, tmp_path):
    assert ckpttool.open(save(tmp_path / "a", {"observations": W, "actions": W})).loose
    assert cli("inspect", save(tmp_path / "b", {"text": [1]}), "--json").json["error"]["cause"] == "not_a_checkpoint"
