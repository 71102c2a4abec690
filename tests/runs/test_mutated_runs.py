"""A log, index, config or mark with a byte or a value changed gives a result or one of our errors, and no crash."""

import json
import random
from contextlib import suppress

import pytest
from support import FIXTURES, copy_of
from support.log_files import events, mlflow_run, wandb_run
from support.run_folders import loop

import ckpttool

TRIES = 12
ODD_VALUES = [None, [], {}, "x", -1, 1e308, True, [None], 10**30]
SCORES = {"val_loss": {100: 0.5, 200: 0.25}}
LOGS = {
    "tensorboard": lambda run: events(run, SCORES),
    "mlflow": lambda run: mlflow_run(run / "mlruns/0/abc", SCORES) / "metrics/val_loss",
    "wandb": lambda run: wandb_run(run / "wandb/run-20260105-abc", [{"global_step": 100, "val_loss": 0.5}]),
}
SIDE_FILES = [
    ("hf/trainer", "checkpoint-18/trainer_state.json"),
    ("hf/llama", "model.safetensors.index.json"),
    ("quantized/gptq_4bit/data", "config.json"),
    ("dcp/run", "step_10/.metadata"),
    ("nnabla/adam", "checkpoint_5.json"),
    ("nnabla/adam", "params_5.h5"),
    ("keras/run", "training.log"),
    ("trainers/ray", "result.json"),
    ("trainers/nemo", "checkpoints/Conformer.nemo"),
    ("trainers/speechbrain", "save/CKPT+2026-01-05+11-05-00+00/CKPT.yaml"),
    ("stored/stripped-v1/folders", "step_1/.ckpttool-stripped"),
]


def places_in(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places_in(tree[key])


def mutated(original, chance):
    """Changed bytes seldom leave valid JSON, so there one value is changed instead."""
    with suppress(ValueError):
        tree = json.loads(original)
        container, key = chance.choice(list(places_in(tree)))
        container[key] = chance.choice(ODD_VALUES)
        return json.dumps(tree).encode()
    data, at = bytearray(original), chance.randrange(min(len(original), 3000))
    data[at : at + chance.choice([0, 1, 4])] = chance.randbytes(1)
    return bytes(data)


def try_mutations_of(file, run):
    original, chance = file.read_bytes(), random.Random(0)
    policy = ckpttool.Policy(keep=1, keep_best=1)
    for _ in range(TRIES):
        file.write_bytes(mutated(original, chance))
        with suppress(ckpttool.CheckpointError):
            assert ckpttool.prune(run, policy, recursive=True, quick=True).keep
        with suppress(ckpttool.CheckpointError):
            assert ckpttool.validate(run, quick=True).checks


@pytest.mark.parametrize("log", LOGS)
def test_a_tracker_s_log(tmp_path, log):
    run = loop(tmp_path / "run", [None, None])
    file = LOGS[log](run)
    assert ckpttool.ls(run).checkpoints[0].metrics == {"val_loss": 0.5}
    try_mutations_of(file, run)


@pytest.mark.parametrize(("run", "name"), SIDE_FILES)
def test_a_file_beside_the_weights(tmp_path, run, name):
    copy = copy_of(FIXTURES / run, tmp_path / "run")
    for spare in [*copy.glob("*_100.*"), *copy.glob("model.03-*")]:  # HDF5 is slow to read, and two saves are a run.
        spare.unlink()
    try_mutations_of(copy / name, copy)
