"""What a save writes, when it is skipped, and what stays."""

import argparse
import dataclasses
import errno
import json
import math
import os
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, copy_of, flip_bit_in, raw_bytes

import ckpttool
from ckpttool import Checkpointer, CheckpointError
from ckpttool.ops.soundness import Soundness
from ckpttool.training import saving

BEST = {"loss": "min"}


def save_scores(folder, state, scores, first=1, **options):
    with Checkpointer(folder, **options) as checkpoints:
        rows = enumerate(scores, start=first)
        return [
            checkpoints.save(step, state, metrics=row if isinstance(row, dict) else {"loss": row}) for step, row in rows
        ]


@pytest.fixture
def gate(monkeypatch):
    """Holds each background write until it is set."""
    event, write = threading.Event(), saving.write
    monkeypatch.setattr(saving, "write", lambda *arguments: (event.wait(60), write(*arguments)))
    yield event
    event.set()


@pytest.fixture
def full_disk(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr(os, "fsync", fail)


@pytest.mark.parametrize("background", [True, False])
def test_the_files_open_with_their_own_libraries(tmp_path, state, frozen, background):
    save_scores(tmp_path, state, [torch.tensor(0.5)], config={"hidden_size": 4}, background=background)
    folder = tmp_path / "step_1"
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors", "training_state.pt"]
    assert os.listdir(tmp_path) == ["step_1"]
    assert frozen(load_file(folder / "model.safetensors"))[1] == frozen(state["model"])[1]
    assert json.loads((folder / "config.json").read_text()) == {"hidden_size": 4}
    saved = torch.load(folder / "training_state.pt", weights_only=True)
    assert (saved["ckpttool_checkpointer"], saved["step"], saved["metrics"]) == (1, 1, {"loss": 0.5})
    for name in ("optimizer", "scheduler"):
        assert frozen(saved["parts"][name]) == frozen(state[name])


def test_every_command_reads_it(tmp_path, state, cli):
    run = tmp_path / "run"
    save_scores(run, state, [{"odd": 1}, {"odd": 2}, {"odd": 9}, {"odd": 1}], best={"odd": "max"}, keep=9, every=2)
    assert cli("inspect", f"{run}@latest", "--json").json["format"] == "checkpointer"
    assert [each["metrics"] for each in cli("ls", run, "--json").json["checkpoints"]] == [{"odd": 2}, {"odd": 1}]
    best = cli("best", run)
    assert best.out.strip() == str(run / "step_2")
    assert "9 at step 3" in best.err  # The history has the steps that were not saved.
    assert cli("validate", run, "--resumable", "--weights-only").code == 0
    assert cli("diff", run / "step_2", run / "step_4").code == 0
    assert cli("average", run, "--last", 2, "-o", tmp_path / "mean.safetensors").code == 0
    for target in ("safetensors", "torch"):
        assert cli("convert", run / "step_2", tmp_path / target, "--to", target, "--include", "all").code == 0
        assert cli("diff", run / "step_2", tmp_path / target, "--include", "all").code == 0
    assert cli("prune", run, "--keep", 1, "--keep-best", 1, "--dry-run", "--json").json["delete"] == []


def test_validate_finds_a_changed_bit_in_the_weights(tmp_path, state):
    save_scores(tmp_path, state, [1])
    flip_bit_in(tmp_path / "step_1/model.safetensors", raw_bytes(state["model"][0].weight))
    assert [check.cause for check in ckpttool.validate(tmp_path).failures] == ["crc_mismatch"]


def test_training_goes_on_while_a_snapshot_is_written(tmp_path, state, make_state, frozen, gate):
    before, other = frozen(state), make_state(1)
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        state["optimizer"].step()
        state["scheduler"].step()
        assert frozen(state) != before
        assert not (tmp_path / "step_1").exists()
        gate.set()
        checkpoints.save(2, state)  # It fills the same buffers.
        for step, expected in ((2, frozen(state)), (1, before)):
            checkpoints.resume(other, source=step)
            assert frozen(other) == expected


def test_a_large_snapshot_is_whole_when_save_returns(tmp_path, gate):
    model = torch.nn.Linear(4099, 2048)
    expected = model.weight.detach().clone()
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": model})
        model.weight.data.zero_()
        gate.set()
    assert torch.equal(load_file(tmp_path / "step_1/model.safetensors")["weight"], expected)


def test_only_a_background_save_copies_the_state(tmp_path):
    model = torch.nn.Linear(4096, 2048)
    model.weight.data = torch.randn(4096, 2048).t()
    peaks = {}
    for background in (True, False):
        tracemalloc.start()  # The snapshot is numpy's memory, which this sees.
        save_scores(tmp_path / str(background), {"model": model}, [1], background=background)
        peaks[background] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert torch.equal(load_file(tmp_path / str(background) / "step_1/model.safetensors")["weight"], model.weight)
    assert peaks[False] < model.weight.nbytes / 2 < peaks[True]


@pytest.mark.parametrize("noticed_by", ["wait", "save", "close", "foreground"])
def test_a_failed_write_is_raised_and_costs_no_checkpoint(tmp_path, state, full_disk, noticed_by):
    save_scores(tmp_path, state, [1])
    checkpoints = Checkpointer(tmp_path, keep=1, on_finish="none", background=noticed_by != "foreground")
    full_disk()
    with pytest.raises(CheckpointError) as raised, checkpoints:
        checkpoints.save(2, state)
        if noticed_by == "wait":
            checkpoints.wait()
        if noticed_by == "save":
            checkpoints.save(3, state)
        assert noticed_by == "close"
    assert raised.value.cause == "no_space"
    assert os.listdir(tmp_path) == ["step_1"]


def test_a_failed_save_is_not_the_one_to_beat(tmp_path, state, full_disk, monkeypatch):
    with Checkpointer(tmp_path, best=BEST, best_only=True) as checkpoints:
        full_disk()
        checkpoints.save(1, state, metrics={"loss": 1})
        with pytest.raises(CheckpointError):
            checkpoints.wait()
        monkeypatch.undo()
        assert checkpoints.save(2, state, metrics={"loss": 2})


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, list(range(1, 12))),
        ({"keep": 2}, [10, 11]),
        ({"keep": 1, "keep_every": 4}, [4, 8, 11]),
        ({"keep": 1, "best": {"loss": "min", "acc": "max"}}, [2, 7, 11]),
        ({"best": BEST, "keep_best": 2}, [1, 2, 11]),
        ({"keep": 0, "best": BEST}, [2]),
    ],
)
def test_retention_is_rebuilt_after_a_restart(tmp_path, state, steps_in, options, left):
    scores = [{"loss": abs(step - 2), "acc": -abs(step - 7)} for step in range(1, 12)]
    save_scores(tmp_path, state, scores[:9], **options)
    save_scores(tmp_path, state, scores[9:], first=10, **options)
    assert steps_in(tmp_path) == left


@pytest.mark.parametrize(("drop", "left"), [(False, [1, 3, 4]), (True, [3, 4])])
def test_no_score_is_not_the_worst_but_nan_is(tmp_path, state, steps_in, drop, left):
    save_scores(tmp_path, state, [{"other": 1}, math.nan, 1, 2], keep=1, best=BEST, drop_unscored=drop)
    assert steps_in(tmp_path) == left


def test_nan_weights_do_not_push_out_the_last_good_checkpoint(tmp_path, state, steps_in):
    save_scores(tmp_path, state, [1])
    state["model"][0].weight.data.fill_(math.nan)
    with pytest.warns(UserWarning, match="NaN in 0.weight"):
        save_scores(tmp_path, state, [1, 1], first=2, keep=1)
    assert steps_in(tmp_path) == [1, 3]


def test_only_its_own_checkpoints_are_deleted(tmp_path, state, steps_in):
    copy_of(FIXTURES / "graphcore/run/step_8", tmp_path / "step_8")
    for epoch in (1, 2):
        torch.save(state["model"].state_dict(), tmp_path / f"epoch_{epoch}.pt")
    save_scores(tmp_path / "inner", state, [1, 2])
    save_scores(tmp_path, state, [1, 2], first=9, keep=1, on_finish="none")
    assert sorted(os.listdir(tmp_path)) == ["epoch_1.pt", "epoch_2.pt", "inner", "step_8"]
    assert steps_in(tmp_path / "inner") == [1, 2]


def test_skipping_and_forcing(tmp_path, state, steps_in):
    with Checkpointer(tmp_path, keep=9, every=2, min_step=3, best=BEST, best_only=True) as checkpoints:
        assert checkpoints.save(1, state, metrics={"loss": 5}, force=True)
        losses = {2: 1, 4: 4, 5: 1, 6: 4, 8: math.nan, 10: None, 12: 3}
        assert [step for step, loss in losses.items() if checkpoints.save(step, state, metrics={"loss": loss})] == [
            4,
            12,
        ]
        assert checkpoints.history[5] == {"loss": 1}
    assert steps_in(tmp_path) == [1, 4, 12]
    assert save_scores(tmp_path, state, [3.5, 2], first=13, best=BEST, best_only=True) == [False, True]


@pytest.mark.parametrize(("on_finish", "left"), [("keep", [1, 2, 3]), ("best", [2]), ("none", [])])
@pytest.mark.parametrize("ending", ["cleanly", "exception", "stop", "stop reset"])
def test_on_finish(tmp_path, state, steps_in, on_finish, left, ending):
    try:
        with Checkpointer(tmp_path, keep=3, best=BEST, on_finish=on_finish) as checkpoints:
            for step, loss in enumerate([2, 1, 3], start=1):
                checkpoints.save(step, state, metrics={"loss": loss})
            if ending == "exception":
                raise ZeroDivisionError
            if ending != "cleanly":
                checkpoints.request_stop("time is up")
            if ending == "stop reset":
                checkpoints.reset_stop()
    except ZeroDivisionError:
        pass
    assert steps_in(tmp_path) == ([1, 2, 3] if ending in ("exception", "stop") else left)


def test_a_misspelt_metric_deletes_nothing(tmp_path, state, steps_in):
    with pytest.warns(UserWarning) as warned:
        save_scores(tmp_path, state, [1, 2], keep=1, best={"los": "min"}, on_finish="best")
    assert ["never given" in str(each.message) for each in warned] == [True, False]
    assert {each.filename for each in warned} == {__file__}
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize("step", [9, 10])
def test_saving_at_or_below_an_existing_step_raises(tmp_path, state, steps_in, step):
    with pytest.raises(CheckpointError) as raised, Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(10, state)
        checkpoints.save(step, state, force=True)
    assert raised.value.cause == "step_exists"
    assert steps_in(tmp_path) == [10]


def test_a_change_of_directory_does_not_move_the_run(tmp_path, state, steps_in, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Checkpointer("runs/a", keep=1) as checkpoints:
        checkpoints.save(1, state)
        monkeypatch.chdir(tmp_path / "runs")
        checkpoints.save(2, state)
    assert steps_in(tmp_path / "runs/a") == [2]


@dataclasses.dataclass
class Settings:
    out: Path = Path("runs")
    sizes: tuple = (1, 2)
    dtype: torch.dtype = torch.bfloat16
    loss: object = torch.nn.functional.mse_loss


@pytest.mark.parametrize("config", [Settings(), argparse.Namespace(**vars(Settings())), vars(Settings())])
def test_kinds_of_config(tmp_path, state, config):
    save_scores(tmp_path, state, [1], config=config)
    expected = {"out": "runs", "sizes": [1, 2], "dtype": "torch.bfloat16", "loss": "mse_loss"}
    assert ckpttool.open(tmp_path / "step_1").config == expected


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": -1},
        {"keep": 1.5},
        {"every": 0},
        {"best": "loss"},
        {"best": {"loss": "low"}},
        {"best_only": True},
        {"on_finish": "best"},
        {"on_finish": "all"},
        {"config": 3},
        {"require": ["lr"]},
    ],
)
def test_arguments_that_make_no_sense(tmp_path, options):
    with pytest.raises(ckpttool.RefusedError):
        Checkpointer(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_calls_that_make_no_sense(tmp_path, state, holder):
    with Checkpointer(tmp_path) as checkpoints:
        for step, given, metrics, said in [
            (-1, state, None, "the step cannot be -1"),
            (1, {"model": state["model"].state_dict()}, None, "with no state_dict"),
            (1, state, {"loss": torch.ones(2)}, "'loss' is not one number"),
            (1, {**state, "extra": holder({"a": [object()]})}, None, "extra/a/0 is a builtins.object"),
            (1, {"model": torch.nn.Linear(1, 1, device="meta")}, None, "model/weight has no values"),
        ]:
            with pytest.raises(ckpttool.RefusedError, match=said):
                checkpoints.save(step, given, metrics=metrics)
    with pytest.raises(ckpttool.RefusedError, match="closed"):
        checkpoints.save(1, state)
    assert not os.listdir(tmp_path)


def test_a_prune_from_outside_spares_the_best_of_each_metric(tmp_path, state, steps_in):
    with Checkpointer(tmp_path, keep=9, best={"loss": "min", "acc": "max"}) as checkpoints:
        for step, (loss, acc) in enumerate([(float("nan"), 0), (1, 0), (1, 0), (2, 5), (3, 0)], start=1):
            checkpoints.save(step, state, metrics={"loss": loss, "acc": acc})
    ckpttool.prune(tmp_path, ckpttool.Policy(keep=1), apply=True)
    assert steps_in(tmp_path) == [2, 4, 5]


def test_a_file_in_the_way_of_a_save_is_named(tmp_path):
    (tmp_path / "step_5").write_text("notes")
    with Checkpointer(tmp_path) as checkpoints, pytest.raises(CheckpointError, match="a file has its name"):
        checkpoints.save(5, {"model": torch.nn.Linear(1, 1)})
    assert (tmp_path / "step_5").read_text() == "notes"


@pytest.mark.parametrize("keep", [0, 1])
def test_an_unchanged_best_is_read_back_once(tmp_path, state, monkeypatch, keep):
    read, read_in_full = [], Soundness.read
    monkeypatch.setattr(Soundness, "read", lambda self, save: read.append(save.step) or read_in_full(self, save))
    save_scores(tmp_path, state, [1, 2, 3, 4, 5, 6], keep=keep, best=BEST)
    assert read.count(1) == 1


@pytest.mark.parametrize("unseen", [False, True])
def test_a_best_that_is_damaged_after_its_reading_does_not_cost_the_next_best(tmp_path, state, steps_in, unseen):
    weights = tmp_path / "step_1/model.safetensors"
    options = {"keep": 1, "best": BEST, "on_finish": "best", "background": False}
    with pytest.warns(UserWarning, match="step_1 does not pass"), Checkpointer(tmp_path, **options) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, state, metrics={"loss": step})
        then = weights.stat().st_mtime_ns
        flip_bit_in(weights, raw_bytes(state["model"][0].weight))
        os.utime(weights, ns=(then, then if unseen else then + 10**9))
        if not unseen:
            checkpoints.save(4, state, metrics={"loss": 4})
    assert steps_in(tmp_path) == [1, 3]
