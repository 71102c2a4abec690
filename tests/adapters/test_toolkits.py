"""Toolkits that arrange torch files in their own way. All but Stable-Baselines3's are made after their source."""

import hashlib
import json
import shutil
import zipfile
from argparse import Namespace

import pytest
import torch
from support import FIXTURES, copy_of, flip_bit_in
from support.run_folders import names, save

import ckpttool
from ckpttool import Policy

BASELINES = FIXTURES / "stable_baselines"
ARCHIVE = BASELINES / "run/rl_model_16_steps.zip"


def listed(folder, *fields):
    return [tuple(getattr(entry, field) for field in fields) for entry in ckpttool.ls(folder).checkpoints]


def digests(path):
    return {name: hashlib.sha256(tensor.read()).hexdigest() for name, tensor in ckpttool.open(path).by_role().items()}


def rezip(path, without=(), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(ARCHIVE) as source, zipfile.ZipFile(path, "w", compression) as archive:
        for name in source.namelist():
            if name not in without:
                archive.writestr(name, source.read(name))
    return path


def test_the_policy_is_what_stable_baselines_loads(tmp_path):
    truth = json.loads((BASELINES / "truth.json").read_text())
    assert {file.name: digests(file) for file in (BASELINES / "run").iterdir()} == truth
    assert digests(rezip(tmp_path / "deflated", compression=zipfile.ZIP_DEFLATED)) == truth[ARCHIVE.name]
    checkpoint = ckpttool.open(ARCHIVE)
    assert (checkpoint.config["gamma"], "policy_class" in checkpoint.config) == (0.99, False)
    assert not all(use.loads_weights_only for use in checkpoint.pickles)


def test_stable_baselines_saves_that_failed_or_changed_fill_no_slot(tmp_path):
    run = copy_of(BASELINES / "run", tmp_path / "run")
    rezip(run / "rl_model_24_steps.zip", without={"policy.pth"})
    rezip(run / "rl_model_32_steps.zip", without={"_stable_baselines3_version"})
    assert sorted(listed(run, "status")) == [("complete",), ("complete",), ("damaged",), ("incomplete",)]
    assert [each.entry.step for each in ckpttool.prune(run, Policy(keep=1)).delete] == [8]
    flip_bit_in(run / ARCHIVE.name, ckpttool.open(ARCHIVE).by_role()["critic.qf0.0.weight"].read())
    assert ckpttool.prune(run, Policy(keep=1)).delete == []


def test_fairseq_stores_bleu_as_val_loss_and_the_epoch_to_come(tmp_path):
    settings = {"checkpoint": {"best_checkpoint_metric": "bleu", "maximize_best_checkpoint_metric": True}}
    saves = {"checkpoint_1_10.pt": (10, 1, 10, 20.5), "checkpoint1.pt": (20, 2, 0, 31.0)}
    saves |= {"checkpoint_2_30.pt": (30, 2, 10, 35.5), "checkpoint_2_35.pt": (35, 2, 15, 33.0)}
    for name, (updates, epoch, batches, bleu) in saves.items():
        extra = {"train_iterator": {"epoch": epoch, "iterations_in_epoch": batches}, "val_loss": bleu}
        history = [{"num_updates": 3}, {"num_updates": updates}]
        save(tmp_path / name, updates, cfg=settings, optimizer_history=history, extra_state=extra)
    assert listed(tmp_path, "step", "epoch") == [(10, 1), (20, 1), (30, 2), (35, 2)]
    [pick] = ckpttool.best(tmp_path).checkpoints
    assert (pick.path.name, pick.metric, pick.mode) == ("checkpoint_2_30.pt", "val_bleu", "max")
    assert [each.entry.step for each in ckpttool.prune(tmp_path, Policy(keep=1, keep_best=1)).delete] == [10]


def test_composer_counts_batches(tmp_path):
    for epoch, batch in ((0, 90), (0, 100), (1, 200)):
        clock = {"Timestamp": {"iteration": 0, "epoch": epoch, "batch": batch}}
        state = {"model": {"fc.weight": torch.full((2,), float(batch))}, "timestamp": clock}
        torch.save({"state": state, "rng": []}, tmp_path / f"ep{epoch}-ba{batch}-rank0.pt")
    assert [each.entry.step for each in ckpttool.prune(tmp_path, Policy(keep=1)).delete] == [90, 100]
    renamed = ckpttool.open(shutil.copy(tmp_path / "ep1-ba200-rank0.pt", tmp_path / "copy.pt"))
    assert (renamed.step, renamed.epoch) == (200, 1)


def megatron(folder, steps, ranks, tracked):
    arguments = Namespace(tensor_model_parallel_size=ranks, pipeline_model_parallel_size=1)
    for step in steps:
        for rank in range(ranks):
            save(folder / f"iter_{step:07}/mp_rank_{rank:02}/model_optim_rng.pt", step, iteration=step, args=arguments)
    (folder / "latest_checkpointed_iteration.txt").write_text(str(tracked))


@pytest.mark.parametrize(("ranks", "first"), [(1, "fc.weight"), (2, "mp_rank_00.model.fc.weight")])
def test_a_megatron_save_is_all_of_its_ranks(tmp_path, ranks, first):
    megatron(tmp_path, (10, 20, 30), ranks, tracked=20)
    assert listed(tmp_path, "step", "status") == [(10, "complete"), (20, "complete"), (30, "incomplete")]
    newest = ckpttool.open(f"{tmp_path}@latest")
    assert (newest.step, next(iter(newest.by_role())), newest.parameters) == (20, first, 64 * ranks)
    ckpttool.prune(tmp_path, Policy(keep=0, delete_broken=True), apply=True)
    assert names(tmp_path) == ["iter_0000020", "iter_0000030", "latest_checkpointed_iteration.txt"]


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda rank: (rank / "model_optim_rng.pt").unlink()])
def test_a_megatron_save_that_lacks_a_rank(tmp_path, lose):
    megatron(tmp_path, (10, 20), 2, tracked=20)
    lose(tmp_path / "iter_0000020/mp_rank_01")
    assert listed(tmp_path, "status") == [("complete",), ("damaged",)]
    assert ckpttool.prune(tmp_path, Policy(keep=1)).delete == []


def test_the_save_that_last_checkpoint_names_stays(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"iter_{step}.pth", step)
    (tmp_path / "last_checkpoint").write_text("/elsewhere/work/iter_1.pth\n")
    assert [each.entry.name for each in ckpttool.prune(tmp_path, Policy(keep=1)).delete] == ["iter_2.pth"]
