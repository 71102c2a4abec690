"""Folders that Orbax wrote, whole and damaged."""

import json
import shutil

import pytest
from support import FIXTURES, copy_of, cut_in_half
from support.recorded_truth import failures, listed, recorded, weights_in
from support.run_folders import aged

import ckpttool

ORBAX = FIXTURES / "orbax"


@pytest.fixture
def run(tmp_path):
    return copy_of(ORBAX / "run", tmp_path / "run")


def largest(files):
    return max(files, key=lambda file: file.stat().st_size)


@pytest.mark.parametrize(("name", "truth"), recorded("orbax"))
def test_weights_are_those_that_were_saved(name, truth):
    assert weights_in(ORBAX / name) == truth


def test_values_beside_the_arrays():
    state = ckpttool.open(ORBAX / "plain").state
    assert (state["name"], state["step"], state["config"], state["nothing"]) == ("toy", 7, {"width": 80}, None)
    assert ckpttool.open(ORBAX / "items/toy_3").config == {"width": 30}
    assert ckpttool.open(ORBAX / "run/5").config == {"width": 24}


def test_a_chunk_that_an_old_release_left_out_is_zeros():
    assert ckpttool.open(ORBAX / "old/128").by_role()["adapter.kernel"].read() == bytes(48)


def test_a_release_with_no_metadata_files(tmp_path):
    old = copy_of(ORBAX / "old/128", tmp_path / "128")
    (old / "_CHECKPOINT_METADATA").unlink()
    (old / "default/_METADATA").unlink()
    assert weights_in(old) == weights_in(ORBAX / "old/128")


def test_run_commands(cli, run, tmp_path):
    assert listed(cli, run) == [("5", "complete", 5), ("10", "complete", 10), ("30", "complete", 30)]
    assert cli("latest", run).out.strip() == str(run / "30")
    assert cli("best", run, "--metric", "val_loss").out.strip() == str(run / "10")
    assert cli("diff", run / "30", FIXTURES / "flax/run/checkpoint_30", "--include", "model,ema").code == 0
    assert cli("average", run, "--last", 2, "-o", tmp_path / "mean.safetensors").code == 0
    kernels = [ckpttool.open(path).by_role()["head.kernel"].numpy() for path in (run / "10", run / "30")]
    mean = ckpttool.open(tmp_path / "mean.safetensors").by_role()["head.kernel"].numpy()
    assert mean == pytest.approx((kernels[0] + kernels[1]) / 2)


def test_prune_deletes_whole_steps_and_leaves_the_runs_metadata(cli, run):
    aged(run)
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert sorted(path.name for path in run.iterdir()) == ["30", "metadata"]


def test_a_temporary_name_is_unfinished_even_with_all_its_data(cli, run):
    (run / "30").rename(run / "30.orbax-checkpoint-tmp-17")
    assert listed(cli, run)[-1] == ("30.orbax-checkpoint-tmp-17", "incomplete", 30)
    assert cli("latest", run).out.strip() == str(run / "10")


@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_save_under_its_final_name_is_unfinished_until_it_is_committed(cli, run, has_metadata):
    (run / "30/commit_success.txt").unlink()
    about = run / "30/_CHECKPOINT_METADATA"
    about.write_text(json.dumps({**json.loads(about.read_text()), "commit_timestamp_nsecs": None}))
    if not has_metadata:
        about.unlink()
    assert listed(cli, run)[-1] == ("30", "incomplete", 30)


def test_seeds_are_not_steps(cli, tmp_path):
    for seed in (1, 2, 3):
        copy_of(ORBAX / "items/toy_3", tmp_path / f"seed_{seed}")
    assert {step for _, _, step in listed(cli, tmp_path)} == {None}
    assert cli("prune", tmp_path, "--keep", 1, "--dry-run", "--json").json.get("delete", []) == []


def test_a_changed_node_fails_its_crc(cli, run):
    node = largest((run / "30/default/d").iterdir())
    data = bytearray(node.read_bytes())
    data[len(data) // 2] ^= 1
    node.write_bytes(data)
    assert failures(cli, run / "30") == {"crc_mismatch"}


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (cut_in_half, "truncated"),
        (lambda file: file.unlink(), "missing_shard"),
        (
            lambda file: file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{0:064}\nsize 9\n"),
            "git_lfs_pointer",
        ),
    ],
)
@pytest.mark.parametrize(("name", "data"), [("run/30", "default/ocdbt.process_0/d"), ("plain", "params.blocks")])
def test_harm_to_a_data_file(cli, tmp_path, name, data, harm, cause):
    copy = copy_of(ORBAX / name, tmp_path / "copy")
    harm(largest((copy / data).iterdir()))
    assert failures(cli, copy) == {cause}


def test_a_lost_optimizer_item_leaves_the_weights_readable(cli, tmp_path):
    copy = copy_of(ORBAX / "items/toy_3", tmp_path / "toy_3")
    shutil.rmtree(copy / "optimizer")
    assert failures(cli, copy) == {"missing_file"}
    assert cli("diff", copy, ORBAX / "items/toy_3").code == 0


def test_an_array_named_outside_the_folder_is_refused(cli, tmp_path):
    copy = copy_of(ORBAX / "plain", tmp_path / "plain")
    (copy / "_METADATA").write_text((copy / "_METADATA").read_text().replace('"key": "step"', '"key": "../step"'))
    assert cli("inspect", copy, "--json").json["error"]["cause"] == "external_reference"
