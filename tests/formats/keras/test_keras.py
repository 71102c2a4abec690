import csv
import hashlib
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import FIXTURES, copy_of, cut_in_half, flip_bit_in

import ckpttool

KERAS = FIXTURES / "keras"
TRUTH = json.loads((KERAS / "truth.json").read_text())
ARCHIVE = min((KERAS / "run").glob("*.keras"))
WEIGHTS = KERAS / "bfloat16.weights.h5"


def described(path):
    tensors = ckpttool.open(path).by_role().values()
    return sorted([t.dtype, list(t.shape), hashlib.sha256(t.read()).hexdigest()] for t in tensors)


def cause_of(cli, path):
    [cause] = {check["cause"] for check in cli("validate", path, "--json").json["checks"] if check["status"] == "fail"}
    return cause


def rows_of(cli, run):
    return cli("ls", run, "--json").json["checkpoints"]


def doomed(cli, run):
    plan = cli("prune", run, "--keep", 1, "--dry-run", "--json").json
    return sorted(Path(file).name for each in plan.get("delete", ()) for file in each["files"])


def rezip(path, without=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(ARCHIVE) as source, zipfile.ZipFile(path, "w", compression) as archive:
        for name in source.namelist():
            if name != without:
                archive.writestr(name, source.read(name))
    return path


def sharded_as(folder, base):
    for file in (KERAS / "sharded").iterdir():
        data = file.read_bytes()
        data = data.replace(b"model_", f"{base}_".encode()) if file.suffix == ".json" else data
        (folder / file.name.replace("model", base)).write_bytes(data)
    return folder / f"{base}.weights.json"


@pytest.mark.parametrize("path", TRUTH)
def test_the_model_is_what_keras_loads(path):
    assert described(KERAS / path) == TRUTH[path]


def test_step_optimizer_and_config():
    for path in (KERAS / "legacy.h5", KERAS / "unzipped", max((KERAS / "run").glob("*.keras"))):
        checkpoint = ckpttool.open(path)
        assert (checkpoint.step, checkpoint.config["class_name"]) == (9, "Sequential")
        assert [(each.kind, each.learning_rates) for each in checkpoint.optimizers] == [("Adam", (0.25,))]


def test_a_loss_scaler_counts_by_its_inner_optimizer():
    checkpoint = ckpttool.open(KERAS / "numbered/cp-0002.weights.h5")
    assert (checkpoint.step, [each.kind for each in checkpoint.optimizers]) == (8, ["SGD"])


def test_variables_are_in_the_order_of_their_numbers():
    assert list(ckpttool.open(ARCHIVE).by_role("optimizer")) == [f"optimizer/vars/{n}" for n in range(14)]


def test_optimizers_and_metrics_under_any_attribute_are_not_weights(tmp_path):
    with h5py.File(tmp_path / "gan.weights.h5", "w") as file:
        for owner, count in (("d_optimizer", 7), ("optimizer", 0), ("layers/sequential/optimizer", 500)):
            file[f"{owner}/vars/0"], file[f"{owner}/vars/1"] = np.int64(count), np.ones(2)
        file["layers/opt_decoder/vars/0"], file["metrics/mean/vars/0"] = np.ones(2), np.float32(1)
    checkpoint = ckpttool.open(tmp_path / "gan.weights.h5")
    assert (list(checkpoint.by_role()), checkpoint.step) == (["layers/opt_decoder/vars/0"], 7)


def test_a_recompressed_and_renamed_archive(tmp_path):
    assert described(rezip(tmp_path / "deflated.keras", compression=zipfile.ZIP_DEFLATED)) == described(ARCHIVE)
    assert described(copy_of(ARCHIVE, tmp_path / "download")) == described(ARCHIVE)


def test_a_sound_archive_without_weights_is_damaged(cli, tmp_path):
    assert cause_of(cli, rezip(tmp_path / "model.keras", without="model.weights.h5")) == "missing_file"


@pytest.mark.parametrize("source", [ARCHIVE, WEIGHTS, KERAS / "legacy.h5"])
def test_a_cut_file_is_truncated(cli, tmp_path, source):
    cut_in_half(file := copy_of(source, tmp_path / source.name))
    assert cause_of(cli, file) == "truncated"


def test_a_changed_bit_in_an_archive_fails_its_crc(cli, tmp_path):
    file = copy_of(ARCHIVE, tmp_path / "model.keras")
    flip_bit_in(file, ckpttool.open(file).by_role()["layers/dense/vars/0"].read())
    assert cause_of(cli, file) == "crc_mismatch"


def test_a_legacy_file_that_lacks_a_listed_weight(cli, tmp_path):
    file = copy_of(KERAS / "legacy.h5", tmp_path / "model.h5")
    with h5py.File(file, "a") as root:
        del root["model_weights/norm/net/norm/beta"]
    assert cause_of(cli, file) == "index_mismatch"


def test_legacy_weights_alone_with_their_lists_in_parts(tmp_path):
    with h5py.File(tmp_path / "weights.hdf5", "w") as root:
        for number, layer in enumerate(("z", "a")):
            root.attrs[f"layer_names{number}"] = [layer.encode()]
            root[f"{layer}/{layer}/kernel:0"] = np.ones(2)
            root[layer].attrs["weight_names"] = [f"{layer}/kernel:0".encode()]
    assert list(ckpttool.open(tmp_path / "weights.hdf5").by_role()) == ["z/z/kernel:0", "a/a/kernel:0"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda index: index["weight_map"].update({"/vars": "gone.weights.h5"}), "missing_shard"),
        (lambda index: index["weight_map"].update({"/vars": ["../x.weights.h5"]}), "external_reference"),
        (lambda index: index["weight_map"].update({"/vars": "model_00000.weights.h5"}), "index_mismatch"),
        (lambda index: index["metadata"].update(total_size=index["metadata"]["total_size"] + 4), "index_mismatch"),
        (lambda index: index.update(weight_map=[]), "corrupt"),
    ],
)
def test_an_index_that_its_shards_do_not_bear_out(cli, tmp_path, change, cause):
    file = sharded_as(tmp_path, "model")
    change(index := json.loads(file.read_text()))
    file.write_text(json.dumps(index))
    assert cause_of(cli, file) == cause


def test_one_shard_says_so_and_its_number_is_no_epoch():
    shard = ckpttool.open(KERAS / "sharded/model_00001.weights.h5")
    assert shard.epoch is None
    assert "model.weights.json" in shard.notes[0]


def test_shards_are_never_pruned_as_a_series(cli, tmp_path):
    index = sharded_as(tmp_path, "checkpoint")
    assert ([row["path"] for row in rows_of(cli, tmp_path)], doomed(cli, tmp_path)) == ([str(index)], [])
    index.unlink()
    assert doomed(cli, tmp_path) == []


def test_a_sharded_checkpoint_is_pruned_whole(cli, tmp_path):
    sharded_as(tmp_path, "epoch01")
    older = sorted(file.name for file in tmp_path.iterdir())
    sharded_as(tmp_path, "epoch02")
    assert doomed(cli, tmp_path) == older


@pytest.mark.parametrize(
    ("name", "epoch"),
    [
        ("epoch07-0.810.keras", 7), ("weights.12-0.45.hdf5", 12), ("model.02.0.45.h5", 2), ("cp-0005.weights.h5", 5),
        ("003.keras", 3), ("ckpt4.keras", 4), ("model-08-nan.keras", 8), ("resnet50_06.keras", 6),
        ("2024-05-17_09.keras", 9), ("model_3_val_loss_0.25.keras", 3), ("fold_2_epoch_5.keras", 5),
        ("resnet50.keras", None), ("model_v2.keras", None), ("fold_3.keras", None), ("model-0.81.keras", None),
        ("model_20240517.keras", None), ("step_500.keras", None), ("gemma_2b.keras", None), ("unet_256_03.keras", None),
    ],
)  # fmt: skip
def test_the_epoch_in_a_name(tmp_path, name, epoch):
    assert ckpttool.open(copy_of(WEIGHTS, tmp_path / name)).epoch == epoch


def test_of_two_numbers_the_one_that_changes_is_the_epoch(cli, tmp_path):
    for name in ("unet_256_09", "unet_256_10", "fold_1", "fold_2"):
        copy_of(WEIGHTS, tmp_path / f"{name}.weights.h5")
    assert ckpttool.open(tmp_path / "unet_256_09.weights.h5").epoch == 9
    assert [row["epoch"] for row in rows_of(cli, tmp_path) if "unet" in row["path"]] == [9, 10]


def test_scores_come_from_the_log_row_of_the_epoch_before(cli, tmp_path):
    with (KERAS / "run/training.log").open() as log:
        wanted = {int(row["epoch"]) + 1: float(row["val_loss"]) for row in csv.DictReader(log, delimiter=";")}
    nested = copy_of(KERAS / "run", tmp_path / "checkpoints")
    (nested / "training.log").rename(tmp_path / "history.csv")
    for run in (KERAS / "run", nested):
        rows = rows_of(cli, run)
        assert {row["epoch"]: row["metrics"]["val_loss"] for row in rows} == wanted
        assert all(f"{row['metrics']['val_loss']:.2f}" in row["path"] for row in rows)


def test_logs_that_disagree_are_not_chosen_between(cli, tmp_path):
    for epoch in (1, 2):
        copy_of(WEIGHTS, tmp_path / f"epoch{epoch}.weights.h5")
    (tmp_path / "training.log").write_text("epoch,val_loss\n0,0.5\n1,0.4\n")
    (tmp_path / "other.csv").write_text("epoch,val_loss\n0,9.0\n1,9.5\n")
    assert not any(row["metrics"] for row in rows_of(cli, tmp_path))
    outcome = cli("ls", tmp_path)
    assert "different scores" in outcome.out + outcome.err


def test_the_scores_in_the_names_choose_between_logs(cli, tmp_path):
    run = copy_of(KERAS / "run", tmp_path / "run")
    (run / "other.csv").write_text("epoch,val_loss\n0,9.0\n")
    assert all(f"{row['metrics']['val_loss']:.2f}" in row["path"] for row in rows_of(cli, run))


def weights_file(path, value, step=None, width=2):
    with h5py.File(path, "w") as file:
        file["layers/dense/vars/0"] = np.full(width, float(value))
        if step is not None:
            file["optimizer/vars/0"] = np.int64(step)


@pytest.mark.parametrize(
    ("files", "are_epochs"),
    [
        ({256: {}, 512: {}}, False),
        ({256: {"step": 900}, 512: {"step": 1300}}, False),
        ({10: {"step": 900}, 20: {"step": 900}}, False),
        ({10: {"step": 900}, 20: {"step": 700}}, False),
        ({1: {"width": 1}, 2: {"width": 2}}, False),
        ({256: {"step": 768}, 512: {"step": 1536}}, True),
        ({10: {}, 20: {}}, False),
        ({7: {"step": 700}, 8: {"step": 100}}, False),
    ],
)
def test_a_bare_number_is_pruned_as_an_epoch_only_if_the_files_show_it(cli, tmp_path, files, are_epochs):
    for number, facts in files.items():
        weights_file(tmp_path / f"unet_{number}.weights.h5", number, **facts)
    first = f"unet_{min(files)}.weights.h5"
    assert doomed(cli, tmp_path) == ([first] if are_epochs else [])
    told = ckpttool.prune(tmp_path, ckpttool.Policy(keep=1), patterns=["unet_{epoch}.weights.h5"])
    assert [each.entry.name for each in told.delete] == [first]
