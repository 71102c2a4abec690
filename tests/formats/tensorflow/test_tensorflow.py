"""Bundles that TensorFlow wrote, whole and damaged."""

import os
import shutil

import pytest
from support import FIXTURES, copy_of, cut_in_half, flip_bit_in
from support.recorded_truth import failures, listed, recorded, weights_in
from support.run_folders import aged

import ckpttool
from ckpttool.adapters.frameworks.tensorflow.adapter import ADAPTER
from ckpttool.containers.cursor import Budget
from ckpttool.containers.tensorflow.table import unsnappy
from ckpttool.model.crc_kinds import CRC32C, crc32c

TENSORFLOW = FIXTURES / "tensorflow"
DATA = "ckpt-3.data-00000-of-00001"


@pytest.fixture
def run(tmp_path):
    return copy_of(TENSORFLOW / "run", tmp_path / "run")


@pytest.mark.parametrize(("name", "truth"), recorded("tensorflow"))
def test_weights_are_those_that_were_saved(cli, name, truth):
    assert weights_in(TENSORFLOW / name) == truth
    checks = cli("validate", TENSORFLOW / name, "--json").json["checks"]
    assert {check["status"] for check in checks if check["check"] in ("structure", "crc")} == {"pass"}


def test_strings_are_values():
    assert ckpttool.open(TENSORFLOW / "saved").state["strings"] == {"labels": ["cat", "dög", ""]}


@pytest.mark.parametrize("name", ["ckpt-3", DATA])
def test_the_prefix_and_any_of_its_files_stand_for_the_index(name):
    assert ckpttool.open(TENSORFLOW / "run" / name).path == TENSORFLOW / "run/ckpt-3.index"


def test_every_byte_of_a_data_file_is_under_a_checksum(run):
    whole = (run / DATA).read_bytes()
    for at in range(0, len(whole), 61):
        (run / DATA).write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert not ckpttool.validate([run / "ckpt-3.index"]).ok, at


def test_a_changed_weight_is_not_converted(cli, run, tmp_path):
    flip_bit_in(run / DATA, ckpttool.open(run / "ckpt-3.index").tensors[0].read(9, 12))
    error = cli("convert", run / "ckpt-3.index", tmp_path / "out.safetensors", "--json").json["error"]
    assert (error["cause"], "CRC-32C" in error["message"]) == ("crc_mismatch", True)


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        (DATA, os.remove, "missing_shard"),
        (DATA, cut_in_half, "truncated"),
        ("ckpt-3.index", cut_in_half, "truncated"),
        ("ckpt-3.index", lambda file: flip_bit_in(file, b"optimizer"), "crc_mismatch"),
    ],
)
def test_damage(cli, run, name, harm, cause):
    harm(run / name)
    assert failures(cli, run / "ckpt-3.index") == {cause}


def test_a_saved_model_needs_its_graph(cli, tmp_path):
    folder = copy_of(TENSORFLOW / "saved", tmp_path / "saved")
    (folder / "saved_model.pb").unlink()
    assert failures(cli, folder) == {"incomplete"}


def test_steps_and_scores_come_from_variables_though_names_count_saves(cli, run):
    assert listed(cli, run) == [(f"ckpt-{number}.index", "complete", 8 * number) for number in (1, 2, 3)]
    assert cli("best", run, "--metric", "val_loss").out.strip() == str(run / "ckpt-2.index")


@pytest.mark.parametrize(("prefix", "left"), [("toy", 1), ("fold", 3)])
def test_any_prefix_is_a_series_unless_its_number_is_a_label(cli, run, prefix, left):
    for file in run.glob("ckpt-*"):
        file.rename(run / file.name.replace("ckpt", prefix))
    aged(run)
    cli("prune", run, "--keep", 1, "--yes")
    assert len(list(run.glob("*.index"))) == left


@pytest.mark.parametrize("stage", ["in its folder", "without its index"])
def test_an_unfinished_save_is_the_newest_and_stays(cli, run, stage):
    (run / "ckpt-4_temp").mkdir()
    for ending in ("index", "data-00000-of-00001"):
        shutil.copy(run / f"ckpt-3.{ending}", run / f"ckpt-4_temp/part-00000-of-00001.{ending}")
    if stage == "without its index":
        shutil.rmtree(run / "ckpt-4_temp")
        shutil.copy(run / DATA, run / DATA.replace("-3", "-4"))
    aged(run)
    assert [status for _, status, _ in listed(cli, run)] == ["complete"] * 3 + ["incomplete"]
    assert cli("latest", run).out.strip() == str(run / "ckpt-3.index")
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert {path.name[:6] for path in run.glob("ckpt-*")} == {"ckpt-3", "ckpt-4"}


def test_prune_keeps_what_the_checkpoint_file_names(cli, run):
    pointer = 'model_checkpoint_path: "/elsewhere/run/ckpt-1"\nall_model_checkpoint_paths: "ckpt-2"\n'
    (run / "checkpoint").write_text(pointer)
    aged(run)
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert sorted(path.name[:6] for path in run.glob("ckpt-*")) == ["ckpt-1", "ckpt-1", "ckpt-3", "ckpt-3"]
    assert (run / "checkpoint").read_text() == pointer


@pytest.mark.parametrize(
    ("value", "prefix"),
    [
        (r'"C:\\runs\\new\\ckpt-9"', "ckpt-9"),
        (r'"a/mod\303\250le-1"', "modèle-1"),
        ('"modèle-1"', "modèle-1"),
        (r"'it\'s'", "it's"),
    ],
)
def test_escapes_in_the_checkpoint_file(value, prefix):
    assert list(ADAPTER.pointers[0].names(f"model_checkpoint_path: {value}\n")) == [f"{prefix}.index"]


def test_another_programs_index_is_not_a_bundle(cli, tmp_path):
    (tmp_path / "faiss.index").write_bytes(b"IxF2" + bytes(99))
    assert cli("inspect", tmp_path / "faiss.index", "--json").json["error"]["cause"] == "not_a_checkpoint"


@pytest.mark.parametrize("size", [0, 1, 3, 4, 1000, 65_537])
def test_crcs_of_pieces_combine(size):
    first, second = b"123456789", os.urandom(size)
    assert crc32c(first) == 0xE3069283
    assert CRC32C.combine(crc32c(first), crc32c(second), size) == crc32c(first + second)


def test_snappy(tmp_path):
    text = b"layer_0/kernel " * 9 + b"layer_1/bias layer_1/kernel, and then a run of more than sixty bytes "
    text += b"that repeats nothing: 0123456789 QWERTY"
    packed = bytes.fromhex(  # By cramjam.
        "f301386c617965725f302f6b65726e656c20fe0f00f60f0014312f626961730d8500310d94f0502c20616e64207468656e20"
        "612072756e206f66206d6f7265207468616e20736978747920627974657320746861742072657065617473206e6f7468696e"
        "673a203031323334353637383920515745525459"
    )
    assert unsnappy(packed, Budget(tmp_path, 1000)) == text
