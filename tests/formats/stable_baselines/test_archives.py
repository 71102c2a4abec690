"""Stable-Baselines3's archives."""

import hashlib
import json
import zipfile

from support import FIXTURES, copy_of, flip_bit_in
from support.trainers import listed

import ckpttool
from ckpttool import Policy

BASELINES = FIXTURES / "stable_baselines"


ARCHIVE = BASELINES / "run/rl_model_16_steps.zip"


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
